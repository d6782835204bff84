"""Infers the role of a column from its name."""

import re

from nodekin_protos.column_names import END_NAME_PAIRS

END_NAMES = {name for pair in END_NAME_PAIRS for name in pair}
VECTOR_COLUMN = "x"  # the name of a vector column that has no name in its file
_COMMON_NAMES = {*END_NAMES, "user", "item", "node", "name", "word"}
_ID_NAME = re.compile(
    r"(?i:(^|[\W_]|user|item|movie|product|node|customer)(id|uuid|guid)([\W_]?\d)?$"
    r"|^id[\W_]|^(index|unnamed: 0)$)|[a-z](Id|ID)$"
)
_LABEL_OR_SPLIT_NAME = re.compile(
    r"(graph_)?labels?|graph_indicator|target|class|y|split|(train|val|valid|test)[\W_]?mask", re.IGNORECASE
)


def is_id_name(name: str) -> bool:
    """Returns whether `name` suggests an id column, as `id`, `movieId` and `user_uuid` do."""
    return bool(_ID_NAME.search(name))


def is_row_id_name(name: str) -> bool:
    """Returns whether, in an edge table, the column `name` may identify the row and not one of its ends."""
    return name.casefold() in ("", "id", "index", "unnamed: 0", "#", "row", "edge_id")


def is_common_name(name: str) -> bool:
    """Returns whether `name` is so common in headers that it is unlikely to be data."""
    return name.casefold() in _COMMON_NAMES or is_id_name(name)


def is_label_or_split_name(name: str) -> bool:
    """Returns whether `name` suggests a training label, a split or a graph indicator."""
    return bool(_LABEL_OR_SPLIT_NAME.fullmatch(name))
