"""Converts the data of a checkpoint with an earlier store format to the current format.

Format 2 added the events of temporal models. Format 3 added the events of other models, tombstones, the
fields of `StreamState`, edges below `min_weight`, cosine indexes and 64-bit text offsets.
Nothing is converted on disk: the store's next checkpoint is written in the current format.
`nodekin_server.log_migrations` converts the logs.
"""

import pyarrow as pa
from msgspec.structs import replace

from nodekin_graph.adjacency import Adjacency
from nodekin_graph.graph import Graph
from nodekin_graph.ids import IdTable
from nodekin_graph.parsing import TEXT_TYPE
from nodekin_server.checkpoint.metadata import CheckpointMetadata
from nodekin_server.mutable_graph.edge_lists import build_directions

_WIDENED_TYPES = {pa.string(): TEXT_TYPE, pa.list_(pa.string()): pa.list_(TEXT_TYPE)}


def migrate_metadata(metadata: CheckpointMetadata) -> CheckpointMetadata:
    """Marks cosine search as exact in formats 1 and 2. `format` and the checksums stay as they were read."""
    if metadata.format >= 3:
        return metadata
    return replace(metadata, cosine_indexes=[None] * len(metadata.indexes))


def migrate_columns(table: pa.Table) -> pa.Table:
    """Widens the 32-bit text offsets of formats 1 and 2, which limit an array to 2 GiB."""
    for index, field in enumerate(table.schema):
        if field.type in _WIDENED_TYPES:
            table = table.set_column(index, field.name, table.column(index).cast(_WIDENED_TYPES[field.type]))
    return table


def build_missing_excluded_edges(metadata: CheckpointMetadata, ids: IdTable) -> list[Adjacency] | None:
    """Returns empty lists for formats 1 and 2, which discarded the edges below `min_weight`; else None."""
    if metadata.format >= 3:
        return None
    return build_directions(Graph(metadata.schema, ids, metadata.bounds, [], []).to_excluded_graph())


def lacks_events(metadata: CheckpointMetadata) -> bool:
    """Returns whether the checkpoint has format 1 or 2, which kept events only for a temporal model."""
    return metadata.format < 3 and not metadata.schema.temporal
