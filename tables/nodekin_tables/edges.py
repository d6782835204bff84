"""Matches the columns and the rows of an edge table to relations."""

import logging
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow.compute as pc

from nodekin_graph.arrays import Array, BoolArray, FloatArray, IndexArray
from nodekin_graph.errors import InputError, quote_value
from nodekin_graph.graph import Edges
from nodekin_graph.parsing import is_text, nullify_missing_words
from nodekin_graph.schema import DEFAULT_RELATION, Relation, RelationKey, Schema
from nodekin_tables.column_names import END_NAMES
from nodekin_tables.config import EdgeTable, Tables
from nodekin_tables.edge_attributes import (
    RowSelector,
    is_empty_in_rows,
    read_event_features,
    read_times,
    read_weights,
)
from nodekin_tables.end_columns import OptionalNames, find_end_columns
from nodekin_tables.relation_column import (
    find_relation_column,
    group_rows_by_relation,
    reject_unknown_values,
    warn_of_similar_values,
)
from nodekin_tables.relations import apply_weight_options, find_table_relations, get_relations_between
from nodekin_tables.table_file import TableFile

MISSING_END_HINT = ", or skip such rows with --skip-incomplete"


class RelationRows(NamedTuple):
    """The rows of one table that belong to one relation."""

    edges: Edges  # from the relation's source to its target, with duplicates
    times: Array | None
    features: FloatArray  # [rows, event columns]


@dataclass(eq=False)
class EdgeFile:
    """An edge table whose rows have been matched to relations between two node types."""

    spec: EdgeTable
    file: TableFile  # without the skipped rows
    end_types: tuple[str, str]
    end_columns: list[str]  # the columns for those two types
    weight_column: str | None
    time_column: str | None
    relation_column: str | None
    skipped_row_count: int  # rows without a source, a target or a relation
    rows_by_relation: dict[RelationKey, RowSelector] = field(default_factory=dict)

    @classmethod
    def from_file(
        cls,
        spec: EdgeTable,
        file: TableFile,
        tables: Tables,
        relations: list[Relation],
        known_schema: Schema | None,
    ) -> EdgeFile:
        """Matches `file` to some of `relations`, and updates those in place with the table's options.

        A new relation is appended to `relations`. With `known_schema`, it raises InputError.
        """
        is_known_schema = bool(known_schema)
        candidates = get_relations_between(relations, spec, tables.directed)
        relation_column = find_relation_column(spec, file, tables, candidates if is_known_schema else [])
        requested_relation = _get_requested_relation(spec, file, tables, relation_column)
        saved_relations = find_table_relations(relations, requested_relation, candidates, is_known_schema)
        first_relation = saved_relations[0] if saved_relations else requested_relation
        weight_column = next(
            filter(None, (relation.weight_column for relation in (requested_relation, *saved_relations))),
            None,
        )
        saved_time_columns = (
            file.find_column(relation.time_column) for relation in saved_relations if relation.time_column
        )
        time_column = requested_relation.time_column or next(filter(None, saved_time_columns), None)
        feature_columns = known_schema.event_columns if known_schema else tables.event_features
        is_reversed = first_relation.source != spec.source
        reserved_names = [weight_column, time_column, relation_column, *feature_columns]
        end_columns = _choose_end_columns(
            file, first_relation, is_reversed, requested_relation.end_columns, reserved_names
        )
        skip_settings = (spec.skip_incomplete, tables.skip_incomplete, first_relation.skip_incomplete)
        skip_incomplete = next(value for value in skip_settings if value is not None)
        row_count = file.table.num_rows
        if skip_incomplete:
            missing_masks = [
                _find_missing_ids(file, name) for name in filter(None, [*end_columns, relation_column])
            ]
            file = file.filter_rows(~np.logical_or.reduce(missing_masks))
        end_types = (first_relation.source, first_relation.target)
        edge_file = cls(
            spec,
            file,
            end_types,
            end_columns,
            weight_column,
            time_column,
            relation_column,
            row_count - file.table.num_rows,
        )
        for name, rows in edge_file._group_rows(
            saved_relations or [requested_relation], candidates, is_known_schema
        ).items():
            relation = edge_file._find_or_add_relation(
                relations, candidates, requested_relation, name, rows, is_known_schema
            )
            relations[relations.index(relation)] = edge_file._apply_options(relation, tables, skip_incomplete)
            edge_file.rows_by_relation[relation.key] = rows
        return edge_file

    def resolve_spec(self) -> EdgeTable:
        """Returns `spec` with the relation and the columns that were chosen, for writing a config file."""
        return msgspec.structs.replace(
            self.spec,
            source=self.end_types[0],
            relation=DEFAULT_RELATION if self.relation_column else next(iter(self.rows_by_relation))[1],
            relation_column=self.relation_column,
            target=self.end_types[1],
            source_column=self.end_columns[0],
            target_column=self.end_columns[1],
            weight=self.weight_column,
            time=self.time_column,
        )

    def count_relation_rows(self) -> dict[RelationKey, int]:
        """Returns the number of rows of each of the table's relations."""
        return {
            key: self.file.table.num_rows if isinstance(rows, slice) else len(rows)
            for key, rows in self.rows_by_relation.items()
        }

    def read_rows(
        self, sources: IndexArray, targets: IndexArray, schema: Schema, with_times: bool = True
    ) -> dict[int, RelationRows]:
        """Returns the rows by relation index. `sources` and `targets` are the nodes of the end columns.

        Each column is parsed whole, because the rows of one relation may leave its format ambiguous.
        """
        selections = [
            (index, relation, self.rows_by_relation[relation.key])
            for index, relation in enumerate(schema.relations)
            if relation.key in self.rows_by_relation
        ]
        weights = read_weights(self.file, self.weight_column, [selection[1:] for selection in selections])
        times = read_times(self.file, self.time_column) if self.time_column and with_times else None
        features = read_event_features(self.file, schema.event_columns)
        rows_by_index = {}
        for index, relation, rows in selections:
            endpoints = (sources, targets) if relation.source == self.end_types[0] else (targets, sources)
            edges = Edges(*endpoints, weights).select(rows)
            rows_by_index[index] = RelationRows(edges, None if times is None else times[rows], features[rows])
        return rows_by_index

    def _group_rows(
        self, saved_relations: list[Relation], candidates: list[Relation], is_known_schema: bool
    ) -> dict[str, RowSelector]:
        """Returns the rows by relation name. In a known schema, each of `saved_relations` has an entry."""
        if not self.relation_column:
            return {saved_relations[0].name: slice(None)}
        rows_by_name = group_rows_by_relation(self.file, self.relation_column)
        if not is_known_schema:
            warn_of_similar_values(self.file, self.relation_column, rows_by_name)
            return {**rows_by_name}
        reject_unknown_values(self.file, self.relation_column, rows_by_name, candidates)
        return {**{relation.name: np.empty(0, np.int64) for relation in saved_relations}, **rows_by_name}

    def _find_or_add_relation(
        self,
        relations: list[Relation],
        candidates: list[Relation],
        requested_relation: Relation,
        name: str,
        rows: RowSelector,
        is_known_schema: bool,
    ) -> Relation:
        """Returns the relation `name` of `candidates`, or appends it to `relations`."""
        weight_column = self.weight_column
        if weight_column and self.relation_column and is_empty_in_rows(self.file, weight_column, rows):
            weight_column = None  # as for the views in a log that has a quantity only for purchases
        relation = next((candidate for candidate in candidates if candidate.name == name), None)
        if relation is None:
            source, target = self.end_types
            relation = msgspec.structs.replace(
                requested_relation,
                source=source,
                name=name,
                target=target,
                weight_column=weight_column,
                end_columns=requested_relation.end_columns
                if source == requested_relation.source
                else (None, None),
            )
            relations.append(relation)
        elif weight_column and requested_relation.weight_column and not relation.weight_column:
            cause = "the model was trained without" if is_known_schema else "its first table has no"
            raise InputError(
                f"{self.file.path}: the weight column is {quote_value(weight_column)}, but relation "
                f"{quote_value(relation)} takes no weights, because {cause} weights"
            )
        return relation

    def _apply_options(self, relation: Relation, tables: Tables, skip_incomplete: bool) -> Relation:
        if relation.weight_column or not self.weight_column:
            relation = apply_weight_options(relation, self.spec, tables, self.file.path)
        headers = self.end_columns if relation.source == self.end_types[0] else self.end_columns[::-1]
        return msgspec.structs.replace(
            relation,
            time_column=relation.time_column or self.time_column,
            relation_column=relation.relation_column or self.relation_column,
            headers=relation.headers or tuple(headers),
            skip_incomplete=relation.skip_incomplete or skip_incomplete,
        )


def log_skipped_rows(path: str, row_count: int) -> None:
    """Logs a warning if any rows of the table `path` were skipped as incomplete."""
    if row_count:
        logging.getLogger(__name__).warning(
            f"{path}: skipped {row_count:,} rows with no source, target or relation"
        )


def _get_requested_relation(
    spec: EdgeTable, file: TableFile, tables: Tables, relation_column: str | None
) -> Relation:
    """Returns the relation that the options describe. Those of `tables` apply if `file` has their columns."""
    weight_column = spec.weight or (tables.weight and file.find_column(tables.weight))
    time_column = spec.time or (tables.time and file.find_column(tables.time))
    source_column, target_column = tables.source_column, tables.target_column
    if not all(file.find_column(name) for name in (source_column, target_column) if name):
        source_column = target_column = None
    end_columns = (spec.source_column or source_column, spec.target_column or target_column)
    return Relation(
        spec.source,
        spec.relation,
        spec.target,
        weight_column,
        time_column=time_column,
        end_columns=end_columns,
        aggregate=None,
        relation_column=relation_column,
    )


def _choose_end_columns(
    file: TableFile,
    relation: Relation,
    is_reversed: bool,
    requested_names: OptionalNames,
    reserved_names: OptionalNames,
) -> list[str]:
    """Returns the columns of the relation's source and target. `requested_names` is in the table's order."""
    saved_names: OptionalNames = relation.headers or relation.end_columns
    if not is_reversed:
        return find_end_columns(
            file, (relation.source, relation.target), requested_names, saved_names, reserved_names
        )
    # A name such as `source` or `1` identifies a position and not a type, so it cannot be reversed.
    saved_names = [
        None if not name or name.casefold() in END_NAMES or name.isdecimal() else name for name in saved_names
    ]
    return find_end_columns(
        file, (relation.target, relation.source), requested_names, saved_names[::-1], reserved_names
    )[::-1]


def _find_missing_ids(file: TableFile, column_name: str) -> BoolArray:
    """Returns a mask of the empty cells. If all other ids are numbers, it includes words such as `NA`."""
    ids = file.read_column(column_name)
    if not is_text(ids.type):
        return np.asarray(ids.is_null(nan_is_null=True))
    distinct_ids = ids.unique()
    texts = nullify_missing_words(pc.replace_substring_regex(distinct_ids, r"(?i)^\s*nan\s*$", ""))
    if not pc.all(pc.match_substring_regex(texts, r"^-?[\d.]+$")).as_py():
        texts = pc.if_else(pc.equal(pc.utf8_trim_whitespace(distinct_ids), ""), None, distinct_ids)
    return np.asarray(pc.is_in(ids, distinct_ids.filter(texts.is_null())))
