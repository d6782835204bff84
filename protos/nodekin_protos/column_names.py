"""The naming rules for id columns that the client's DataFrame writes share with the table reader."""

import re

# These name an edge's source and target, whatever their node types.
END_NAME_PAIRS = (("source", "target"), ("from", "to"), ("src", "dst"))
ROW_NUMBER_COLUMNS = ("index", "level_0", "Unnamed: 0", "row_nr")  # the defaults of pandas and Polars


def is_id_column_of_type(column_name: str, type_name: str, suffix_pattern: str = r"\W?id") -> bool:
    """Returns whether `column_name` is like `movie`, `movieid` or `idmovie`, for the type `movie(s)`.

    Both names must be normalized. `suffix_pattern` is a regular expression for what may follow the type.
    """
    stem = re.escape(type_name.removesuffix("s"))
    return bool(re.fullmatch(rf"{stem}s?({suffix_pattern})?|id\W?{stem}s?", column_name))
