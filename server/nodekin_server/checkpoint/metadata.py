"""The layout of a checkpoint directory, and the contents of its checkpoint.json.

The model and the .arrow files are the primary data. The .npy and .faiss files are derived from them.
"""

from msgspec import Struct

from nodekin_graph.schema import Schema
from nodekin_graph.similarity import Metric
from nodekin_server.index.list_bounds import DEFAULT_CONFIDENCE

STORE_FORMAT = 3  # The module `migrations` describes the earlier formats.
METADATA_FILE = "checkpoint.json"
MODEL_DIRECTORY = "model"
PREVIOUS_MODEL_DIRECTORY = "previous-model"
PRIMARY_SUFFIXES = (".arrow",)
DERIVED_SUFFIXES = (".npy", ".faiss")
DIRECTION_NAMES = ("neighbors", "readers")  # The file prefixes of the neighbor lists and their transpose.
EXCLUDED_PREFIX = "excluded-"  # The file prefix of the edges below `min_weight`.


class IndexMetadata(Struct, frozen=True):
    """The search parameters of one inverted file."""

    probes: int
    recall: float
    always: list[int]  # The pinned nodes, which are candidates for every query.
    mean: list[float]
    confidence: float = DEFAULT_CONFIDENCE


class ItemTableMetadata(Struct, frozen=True):
    """The size of item-table.arrow, and the other fields of its `StoredItemTable`."""

    item_count: int
    channel: int
    changed_edge_count: int
    is_logged: bool


class CheckpointMetadata(Struct, frozen=True, kw_only=True):
    """The contents of checkpoint.json."""

    format: int
    position: int  # The log position of the last write that the checkpoint holds.
    model: str
    previous_model: str | None
    schema: Schema
    bounds: list[int]  # The nodes of type i have the indexes `bounds[i] : bounds[i + 1]`.
    edge_counts: list[int]
    indexes: list[IndexMetadata | None]  # One for each node type. None means exact search.
    cosine_indexes: list[IndexMetadata | None] = []  # Likewise, but empty unless the model's metric is `dot`.
    cut_time: float | None = None  # The retention cut: earlier events have expired.
    max_clock: float | None = None  # The high-water mark of the clock, the default deletion time.
    item_table: ItemTableMetadata | None = None  # None if no model of the store has had a ranker.
    tombstone_offset: int = 0  # See `StreamState`.
    truth: dict[str, str]  # The checksums of the primary files, by file name.
    derived: dict[str, str]  # The checksums of the derived files, by file name.


def get_padded_length(length: int) -> int:
    """Returns the length on disk of an array, including spare capacity for appends while it is mapped."""
    return length + length // 8 + 2


def get_index_file_name(type_index: int, metric: Metric, model_metric: Metric) -> str:
    """Returns the name of a node type's FAISS file for `metric`."""
    return f"index-{type_index}.faiss" if metric == model_metric else f"index-{type_index}-{metric}.faiss"
