"""The options that name tables and describe their columns, and their conversion to the API's keywords."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

from typer import Argument, Option

from nodekin_cli.options.groups import expand_option_group
from nodekin_graph.errors import InputError, quote_value

if TYPE_CHECKING:
    from nodekin_tables.config import EdgeTable, NodeTable

Repeated = list[str] | None
ModelArgument = Annotated[Path, Argument(help="A directory that `nodekin train` wrote.")]
NewGraphOption = Annotated[
    bool, Option("--new-graph", help="Treat every node as unseen, even if its id was in the training graph.")
]
_BOOLEANS = {"yes": True, "no": False, "true": True, "false": False}
_INTEGER_OPTIONS = ("skip_rows", "skip_last", "first_id")


def _declare_per_file_option(metavar: str, help_text: str) -> Any:
    return Option(metavar=f"[FILE=]{metavar}", help=help_text)


def _declare_column_option(help_text: str) -> Any:
    return Option(metavar="COLUMN", help=help_text)


@dataclass(frozen=True)
class TableOptions:
    """The unparsed table options of a command line."""

    nodes: Annotated[Repeated, Option(metavar="[TYPE=]FILE", help="A node table. Repeatable.")] = None
    edges: Annotated[
        Repeated, Option(metavar="[SOURCE:[RELATION:]TARGET=]FILE", help="An edge table. Repeatable.")
    ] = None
    config: Annotated[Path | None, Option(metavar="FILE", help="A TOML file with these options.")] = None
    directed: Annotated[
        bool, Option("--directed", help="An edge's target aggregates from its source, but not the reverse.")
    ] = False
    source_column: Annotated[
        Repeated,
        _declare_per_file_option("COLUMN", "The source ids. Default: by name, else the first column."),
    ] = None
    target_column: Annotated[
        Repeated,
        _declare_per_file_option("COLUMN", "The target ids. Default: by name, else the second column."),
    ] = None
    relation_column: Annotated[
        str | None, _declare_column_option("The event types. Each value becomes a relation.")
    ] = None
    skip_incomplete: Annotated[
        bool, Option("--skip-incomplete", help="Skip and count edge rows with no source, target or relation.")
    ] = False
    weight: Annotated[str | None, _declare_column_option("The edge weights.")] = None
    min_weight: Annotated[
        float | None, Option(metavar="NUMBER", help="Edges below this weight only exclude hits.")
    ] = None
    aggregate: Annotated[
        str | None,
        Option(metavar="sum|max|last", help="Combines the weights of a pair's rows. Default: sum."),
    ] = None
    time: Annotated[str | None, _declare_column_option("The time of each row, which makes it an event.")] = (
        None
    )
    event_feature: Annotated[Repeated, _declare_column_option("A numeric feature of events. Repeatable.")] = (
        None
    )
    id: Annotated[Repeated, _declare_column_option("The node ids. Default: `id`, else the first column.")] = (
        None
    )
    column: Annotated[
        Repeated,
        Option(metavar="NAME=KIND", help="Read a column as number, category, tags, text, date or vector."),
    ] = None
    ignore: Annotated[Repeated, _declare_column_option("Do not read this column.")] = None
    keep: Annotated[Repeated, _declare_column_option("Store this column, but not as a feature.")] = None
    label: Annotated[
        str | None, _declare_column_option("The labels, for `--task label`. Never a feature.")
    ] = None
    split: Annotated[str | None, _declare_column_option("Training excludes the rows marked `test`.")] = None
    graph: Annotated[str | None, _declare_column_option("With many small graphs, each node's graph.")] = None
    graphs: Annotated[
        str | None, Option(metavar="FILE", help="A table with the --label and --split of each small graph.")
    ] = None
    delimiter: Annotated[
        Repeated, _declare_per_file_option("TEXT", "The delimiter, such as tab, space or ::.")
    ] = None
    quote: Annotated[
        Repeated, _declare_per_file_option("CHARACTER|none", 'The quote character. Default: ".')
    ] = None
    escape: Annotated[
        Repeated, _declare_per_file_option("CHARACTER", "The escape character, such as a backslash.")
    ] = None
    charset: Annotated[
        Repeated, _declare_per_file_option("NAME", "The text encoding, such as windows-1252. Default: UTF-8.")
    ] = None
    header: Annotated[
        Repeated, _declare_per_file_option("yes|no", "Whether the first row names the columns.")
    ] = None
    skip_rows: Annotated[Repeated, _declare_per_file_option("N", "Skip N lines above the table.")] = None
    skip_last: Annotated[
        Repeated, _declare_per_file_option("N", "Skip the last N lines, such as a total.")
    ] = None
    sheet: Annotated[Repeated, _declare_per_file_option("NAME", "The sheet of a workbook.")] = None
    decimal: Annotated[Repeated, _declare_per_file_option(".|,", "The decimal separator.")] = None
    date_order: Annotated[
        Repeated, _declare_per_file_option("dmy|mdy|ymd", "The field order of dates such as 01/02/2024.")
    ] = None
    first_id: Annotated[
        Repeated, _declare_per_file_option("N", "For a node table without ids, number its rows from N.")
    ] = None

    def to_keywords(self) -> dict[str, Any]:
        """Returns the options that were given, as the keyword arguments that `nodekin_api` takes."""
        from nodekin_api.table_arguments import PER_FILE_OPTIONS

        keywords = {name: value for name, value in vars(self).items() if value}
        keywords["nodes"] = [_parse_node_table(text) for text in self.nodes or ()]
        keywords["edges"] = [_parse_edge_table(text) for text in self.edges or ()]
        keywords["kinds"] = dict(map(_parse_column_kind, keywords.pop("column", ())))
        keywords["event_features"] = keywords.pop("event_feature", [])
        for name in PER_FILE_OPTIONS:
            keywords[name] = dict(_parse_per_file_option(name, text) for text in keywords.get(name, ()))
        return keywords


add_table_options = expand_option_group("tables", TableOptions)


def _parse_per_file_option(name: str, text: str) -> tuple[str | None, object]:
    """Parses [FILE=]VALUE. The file is None if the value applies to every table."""
    separator_index = text.rfind("=", 0, -1)  # a final `=` is the value itself, as in `--delimiter a.csv==`
    file = text[:separator_index] if separator_index > 0 else None
    value = text[separator_index + 1 :]
    if name == "header":
        return file, _BOOLEANS.get(value.lower(), value)
    if name in _INTEGER_OPTIONS and value.isdecimal():
        return file, int(value)
    return file, value


def _split_type_prefix(text: str) -> tuple[list[str], str]:
    """Returns the names before the `=`, and the file. A path such as data/day=1/part.csv has no names."""
    match = re.fullmatch(r"([^=/\\]*)=(.*)", text)
    if match and not Path(text).exists():
        return match[1].split(":"), match[2]
    return [], text


def _parse_node_table(text: str) -> NodeTable:
    from nodekin_tables.config import NodeTable

    type_names, file = _split_type_prefix(text)
    if len(type_names) > 1 or not all(type_names):
        raise InputError(f"--nodes must have the form FILE or TYPE=FILE, got {quote_value(text)}")
    return NodeTable(file, type_names[0]) if type_names else NodeTable(file)


def _parse_edge_table(text: str) -> EdgeTable:
    from nodekin_tables.config import EdgeTable

    match _split_type_prefix(text):
        case [], file:
            return EdgeTable(file)
        case [source, target], file if source and target:
            return EdgeTable(file, source, target)
        case [source, *relation_parts, target], file if source and any(relation_parts) and target:
            return EdgeTable(file, source, target, ":".join(relation_parts))
    raise InputError(
        f"--edges must have the form FILE or SOURCE:[RELATION:]TARGET=FILE, got {quote_value(text)}"
    )


def _parse_column_kind(text: str) -> tuple[str, str]:
    from nodekin_graph.schema import Kind

    name, _, kind = text.rpartition("=")
    if not name or kind not in get_args(Kind):
        raise InputError(
            f"--column must have the form NAME=KIND, where KIND is one of {', '.join(get_args(Kind))}; "
            f"got {quote_value(text)}"
        )
    return name, kind
