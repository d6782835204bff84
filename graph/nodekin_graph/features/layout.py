"""Concatenates the encoded columns of every node type into a model's input row."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from nodekin_graph.adjacency import NO_HASHES
from nodekin_graph.arrays import Array, BoolArray, FloatArray, HashArray, IndexArray
from nodekin_graph.errors import InputError, quote_value
from nodekin_graph.features.encoders import ENCODERS, Encoder, SentenceEncoder, VectorEncoder
from nodekin_graph.features.node_vectors import BASIS_FILES, KNOWN_FILES, SUPERSEDED_FILE, NodeVectors
from nodekin_graph.features.text_bound import TextBound
from nodekin_graph.features.text_model import TextModel
from nodekin_graph.graph import Graph
from nodekin_graph.parsing import Values, to_vector_array
from nodekin_graph.schema import Column

MAX_FIT_SENTENCES = 1000
MAX_FIT_ROWS = 200_000  # more rows hardly change a median or a vocabulary
# An imported model has no training range. Far above this, a node would overflow its neighbors' embeddings.
MAX_VECTOR_VALUE = 1e9

Encoders = tuple[tuple[Encoder, ...], ...]  # by node type


class ColumnValues(NamedTuple):
    """The parsed values of one column, for some nodes of one type."""

    type: int
    column: str
    rows: IndexArray | slice  # indexes into the nodes being encoded
    values: Values


class RangeCheck(NamedTuple):
    """A limit on the encoded values that a write may store in a column."""

    compute_magnitudes: Callable[[FloatArray], Array]  # takes [nodes, encoder width] encoded values
    max_magnitude: float


class Assets(NamedTuple):
    """The data for encoding a model's input that is too large for its manifest."""

    known: NodeVectors | None = None  # the learned vectors of the training nodes
    text: TextModel | None = None
    basis: NodeVectors | None = None  # the eigenvectors of the Laplacian encoding
    # The sorted keys of a store's tombstones whose nodes were created again before training.
    # Their vectors were learned from the new nodes, so those tombstones do not erase them.
    superseded: HashArray = NO_HASHES

    def write(self, directory: Path) -> None:
        """Writes the files of each asset that is present to `directory`."""
        for node_vectors, file_names in ((self.known, KNOWN_FILES), (self.basis, BASIS_FILES)):
            if node_vectors:
                node_vectors.write(directory, file_names)
        if len(self.superseded):
            np.save(directory / SUPERSEDED_FILE, self.superseded)
        if self.text:
            self.text.write(directory)

    @property
    def identifying_vectors(self) -> NodeVectors | None:
        """The vectors that can distinguish the training graph from another graph with the same ids."""
        return self.known if self.known and self.known.vectors.size else self.basis or self.known


def fit_encoders(
    graph: Graph, visible: BoolArray, text: TextModel | None = None, scaled: bool = True
) -> Encoders:
    """Fits an encoder for each feature column, on the `visible` nodes only.

    With `text`, that sentence model encodes the text columns. Unless `scaled`, vectors are only clipped.
    """

    def fit_encoder(column: Column, values: pa.ChunkedArray, rows: IndexArray) -> Encoder:
        if text and column.kind == "text":
            texts = values.take(rows[:MAX_FIT_SENTENCES]).combine_chunks()
            return SentenceEncoder.fit(column.name, _embed_texts(text, texts))
        sample = values.take(np.sort(rows[:MAX_FIT_ROWS])).combine_chunks()
        if column.kind == "vector":
            return VectorEncoder.fit(column.name, sample, standardize=scaled)
        return ENCODERS[column.kind].fit(column.name, sample)

    encoders = []
    for node_type, table, first_node in zip(graph.schema.node_types, graph.columns, graph.bounds):
        rows = np.flatnonzero(visible[first_node : first_node + table.num_rows])
        rows = rows[np.argsort(graph.ids.hashes[first_node + rows])]  # makes any prefix an unbiased sample
        columns = [column for column in node_type.columns if column.feature]
        encoders.append(tuple(fit_encoder(column, table[column.name], rows) for column in columns))
    return tuple(encoders)


def _embed_texts(text_model: TextModel, texts: pa.Array) -> pa.Array:
    """Returns a vector for each text, or null for a null. Each distinct text is embedded once."""
    dictionary_array = texts.dictionary_encode()
    return to_vector_array(text_model.embed_texts(dictionary_array.dictionary.to_pylist())).take(
        dictionary_array.indices
    )


class InputLayout:
    """Encodes nodes as input rows.

    A row has, in order: the node's type, one-hot, if `marks_type`; the columns of all types, where those of
    other types are zero; the node's known vector of `rank` dimensions; and a flag that is 1 if it has no
    known vector. If `rank` is 0, the last two are omitted.

    `get_range_check` may return a check for an encoder, which replaces the default limit on vectors.
    """

    def __init__(
        self,
        encoders: Sequence[Sequence[Encoder]],
        rank: int,
        assets: Assets,
        marks_type: bool = True,
        text_bounds: Sequence[TextBound] = (),
        get_range_check: Callable[[Encoder], RangeCheck | None] = lambda _: None,
    ) -> None:
        self.type_width = len(encoders) if marks_type else 0
        # By (type index, column name): the encoder, and its dimensions in the row.
        self._columns: dict[tuple[int, str], tuple[Encoder, slice]] = {}
        self._range_checks: dict[tuple[int, str], RangeCheck] = {}
        offset = self.type_width
        for type_index, type_encoders in enumerate(encoders):
            for encoder in type_encoders:
                key = type_index, encoder.column
                self._columns[key] = encoder, slice(offset, offset + encoder.width)
                offset += encoder.width
                if range_check := get_range_check(encoder):
                    self._range_checks[key] = range_check
                elif isinstance(encoder, VectorEncoder):
                    self._range_checks[key] = RangeCheck(np.abs, MAX_VECTOR_VALUE)
        self.feature_width = offset
        self.width = offset + rank + 1 if rank else offset
        self.basis = assets.basis
        self._rank = rank
        self._known_vectors = assets.known if rank else None
        self._training_nodes = assets.known
        self._text_model = assets.text
        self._text_bounds = {(bound.type, bound.column): bound for bound in text_bounds}
        # By type: the row of a node with no features and no known vector.
        self._empty_rows = np.zeros((len(encoders), self.width), np.float32)
        np.fill_diagonal(self._empty_rows[:, : self.type_width], 1)
        self._empty_rows[:, self.feature_width + rank :] = 1

    def encode_features(
        self, types: Array, features: Iterable[ColumnValues], hashes: HashArray | None = None
    ) -> FloatArray:
        """Returns the [len(types), width] input rows. Columns that are not features are ignored.

        Without `hashes`, every node is encoded as an unseen node.
        """
        x: FloatArray = self._empty_rows.take(types, axis=0)
        for type_index, column, rows, values in features:
            if column_entry := self._columns.get((type_index, column)):
                encoder, dimensions = column_entry
                if self._text_model and isinstance(encoder, SentenceEncoder):
                    values = _embed_texts(self._text_model, values)
                encoded_values = x[rows, dimensions]
                encoder.encode(values, encoded_values)
                if text_bound := self._text_bounds.get((type_index, column)):
                    text_bound.apply_bound(
                        encoded_values, partial(self._get_new_mask, None if hashes is None else hashes[rows])
                    )
                if not isinstance(rows, slice):  # indexing with an array made a copy
                    x[rows, dimensions] = encoded_values
        if hashes is not None and self._known_vectors:
            x[:, -1] = ~self._known_vectors.copy_vectors(hashes, x, self.feature_width)
        return x

    def _get_new_mask(self, hashes: HashArray | None, rows: IndexArray) -> BoolArray:
        if hashes is None or not self._training_nodes:
            return np.ones(len(rows), np.bool_)
        return self._training_nodes.are_new(hashes[rows])

    def get_span(self, type_index: int, column: str) -> slice:
        """Returns the input dimensions that encode a column."""
        return self._columns[type_index, column][1]

    def get_known_vectors(self, hashes: HashArray) -> FloatArray:
        """Returns the [len(hashes), rank] known vectors, with zeros for a node that has none."""
        vectors = np.zeros((len(hashes), self._rank), np.float32)
        if self._known_vectors:
            self._known_vectors.copy_vectors(hashes, vectors)
        return vectors

    def validate_range(self, features: Iterable[ColumnValues]) -> None:
        """Raises InputError if a value in `features` fails the `RangeCheck` of its column."""
        for type_index, column, _, values in features:
            if not (range_check := self._range_checks.get((type_index, column))):
                continue
            encoder = self._columns[type_index, column][0]
            encoded_values = np.zeros((len(values), encoder.width), np.float32)
            encoder.encode(values, encoded_values)
            magnitude = np.nan_to_num(
                range_check.compute_magnitudes(encoded_values).max(initial=0), nan=np.inf
            )
            if magnitude > range_check.max_magnitude:
                raise InputError(
                    f"a value of feature {quote_value(column)} is too large for this model: its encoded "
                    f"magnitude is {magnitude:.3g}, expected at most {range_check.max_magnitude:g}; "
                    "check its unit"
                )

    def encode_unseen(self, graph: Graph, nodes: IndexArray) -> FloatArray:
        """Returns the input rows of a small set of `nodes` of `graph`, encoded as unseen nodes."""
        # One node at a time, because Arrow's `take` would first concatenate the chunks of each column.
        return np.concatenate(
            [self.encode_span(graph, node, node + 1, unseen=True) for node in nodes.tolist()]
        )

    def encode_span(self, graph: Graph, start: int, stop: int, unseen: bool = False) -> FloatArray:
        """Returns the input rows of the nodes of `graph` in range(start, stop)."""
        features = []
        for type_index, table in enumerate(graph.columns):
            first_node = graph.bounds[type_index]
            type_start, type_stop = max(start, first_node), min(stop, first_node + table.num_rows)
            if type_start >= type_stop:
                continue
            for name in table.column_names:
                values = table[name][type_start - first_node : type_stop - first_node]
                values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
                features.append(
                    ColumnValues(type_index, name, slice(type_start - start, type_stop - start), values)
                )
        return self.encode_features(
            graph.ids.types[start:stop], features, None if unseen else graph.ids.hashes[start:stop]
        )
