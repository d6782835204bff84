"""Options that describe the format of a table file. An option that is None is detected from the file."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct

NonNegativeInt = Annotated[int, Meta(ge=0)]
DateOrder = Literal["dmy", "mdy", "ymd"]


class ReadOptions(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """The format of one file. Each field is also a config key and a command-line option."""

    delimiter: str | None = None  # "tab", "space", or the delimiter's characters
    quote: Annotated[str, Meta(pattern=r"^(none|[!-~])$")] | None = None
    escape: Annotated[str, Meta(pattern=r"^[!-~]$")] | None = None
    charset: str | None = None
    header: bool | None = None
    skip_rows: NonNegativeInt | None = None
    skip_last: NonNegativeInt | None = None
    sheet: str | None = None
    decimal: Literal[".", ","] | None = None
    date_order: DateOrder | None = None
    first_id: NonNegativeInt | None = None  # the file has no id column, and its ids count up from this value


def merge_read_options(*candidates: ReadOptions) -> ReadOptions:
    """Returns options in which each field comes from the first of `candidates` that sets it."""
    return ReadOptions(
        **{
            name: value
            for options in reversed(candidates)
            for name in ReadOptions.__struct_fields__
            if (value := getattr(options, name)) is not None
        }
    )


def format_option(path: str, name: str, value: object) -> str:
    """Returns the command-line option that sets `name` to `value` for the file `path`, for use in errors."""
    return f"--{name} {Path(path).name}={value}"
