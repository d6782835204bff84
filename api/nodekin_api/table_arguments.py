"""Merges a `Tables` value, a config file and keyword arguments into one TableSet.

Until it is validated, each source is a dict of settings with the structure of the config file.
"""

import os
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from nodekin_api.arguments import convert_settings, to_builtin, to_list, to_path
from nodekin_api.table_set import TableSet
from nodekin_graph.errors import InputError, format_list, quote_value
from nodekin_graph.read_options import ReadOptions
from nodekin_tables.config import EdgeTable, NodeTable, Tables, is_uri

TABLE_KEYWORDS = (*Tables.__struct_fields__, "config")
_END_COLUMN_OPTIONS = ("source_column", "target_column")
PER_FILE_OPTIONS = (*ReadOptions.__struct_fields__, *_END_COLUMN_OPTIONS)
_COLUMN_LIST_OPTIONS = ("id", "ignore", "keep", "event_features")
_TABLE_CLASSES = {"nodes": NodeTable, "edges": EdgeTable}


def resolve_tables(tables: Tables | None = None, /, **options: Any) -> TableSet:
    """Returns the merge of `tables`, the file `options["config"]` and the other `options`, in that order.

    A later source appends to the lists of an earlier one, and overrides its other values. An option that
    is None is ignored. An option in PER_FILE_OPTIONS may be a dict by file, where None means every file.
    """
    if not isinstance(tables, Tables | None):
        raise InputError(
            f"tables must be a Tables, got {type(tables).__name__}; pass other tables as nodes= and edges="
        )
    config_path = None if (config := options.pop("config", None)) is None else to_path(config)
    config_settings, train_settings = _read_config(config_path) if config_path else ({}, {})
    per_file_options = {
        name: options.pop(name) for name in PER_FILE_OPTIONS if isinstance(options.get(name), Mapping)
    }
    frames: dict[str, object] = {}
    settings = _to_settings(msgspec.structs.asdict(tables or Tables()), frames)
    settings = _merge_settings(settings, config_settings)
    settings = _merge_settings(settings, _to_settings(options, frames))
    for name, value_by_file in per_file_options.items():
        for file, value in value_by_file.items():
            for target_settings in (
                [settings] if file is None else _find_table_settings(settings, name, Path(file))
            ):
                target_settings[name] = to_builtin(value)
    merged_tables = convert_settings(settings, Tables, "the table options")
    return TableSet(merged_tables, frames, config_path, train_settings)


def _read_config(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the table settings, with paths resolved against the file's directory, and the [train] table."""
    try:
        settings = tomllib.loads(path.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"the config file {path} is not valid TOML in UTF-8: {error}") from None
    train_settings = settings.pop("train", {})
    if not isinstance(train_settings, dict):
        raise InputError(f"{path}: `train` must be a TOML table, [train], got {quote_value(train_settings)}")
    convert_settings(settings, Tables, str(path))
    for table in (*settings.get("nodes", ()), *settings.get("edges", ())):
        if not is_uri(table["file"]):
            table["file"] = str(path.parent / table["file"])
    if settings.get("graphs"):
        settings["graphs"] = str(path.parent / settings["graphs"])
    return settings, train_settings


def _merge_settings(base_settings: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    merged_settings = base_settings | overrides
    for name in (*_TABLE_CLASSES, *_COLUMN_LIST_OPTIONS):
        merged_settings[name] = [*base_settings.get(name, ()), *overrides.get(name, ())]
    if isinstance(kinds := overrides.get("kinds"), Mapping):
        merged_settings["kinds"] = {**base_settings["kinds"], **kinds}
    return merged_settings


def _to_settings(options: Mapping[str, Any], frames: dict[str, object]) -> dict[str, Any]:
    """Converts keyword arguments to settings, and adds their in-memory tables to `frames`."""
    settings: dict[str, Any] = {}
    for name, value in options.items():
        if value is None:
            continue
        if name in _TABLE_CLASSES:
            settings[name] = list(_iterate_table_settings(name, value, frames))
        elif name == "graphs":
            settings[name] = _register_table(value, name, frames)
        elif name in _COLUMN_LIST_OPTIONS:
            settings[name] = to_list(to_builtin(value))
        else:
            settings[name] = to_builtin(value)
    return settings


def _iterate_table_settings(
    keyword: str, argument: Any, frames: dict[str, object]
) -> Iterator[dict[str, Any]]:
    """Yields the settings of each table in the argument `nodes` or `edges`."""
    if isinstance(argument, Mapping):
        table_groups = [(_parse_table_key(keyword, key), tables) for key, tables in argument.items()]
    else:
        table_groups = [({}, argument)]
    for type_settings, tables in table_groups:
        frame_name = f"{keyword}[{':'.join(type_settings.values())}]" if type_settings else keyword
        for table in to_list(tables):
            has_options = isinstance(table, _TABLE_CLASSES[keyword])
            settings = msgspec.structs.asdict(table) if has_options else {"file": table}
            yield settings | type_settings | {"file": _register_table(settings["file"], frame_name, frames)}


def _parse_table_key(keyword: str, key: object) -> dict[str, str]:
    """Returns the node type, or the end types and the relation, that a key of `nodes` or `edges` names."""
    match keyword, key:
        case "nodes", str(type_name) if type_name:
            return {"type": type_name}
        case "edges", (str(source), str(target)) if source and target:
            return {"source": source, "target": target}
        case "edges", (str(source), str(relation), str(target)) if source and relation and target:
            return {"source": source, "relation": relation, "target": target}
    expected_format = (
        "a type name" if keyword == "nodes" else "(source, target) or (source, relation, target)"
    )
    raise InputError(f"each key of {keyword} must be {expected_format}, got {key!r}")


def _register_table(table: object, frame_name: str, frames: dict[str, object]) -> str:
    """Returns the `file` setting for `table`: its path, or the key under which it is added to `frames`."""
    if isinstance(table, str | os.PathLike):
        path = os.fspath(table)
        return str(to_path(path)) if path.startswith("~") else path
    if not hasattr(table, "__arrow_c_stream__"):
        raise InputError(
            f"{frame_name} must be a path, a pandas or Polars DataFrame or an Arrow table, "
            f"got {type(table).__name__}"
        )
    key = f"{frame_name}#{len(frames) + 1}" if frame_name in frames else frame_name
    frames[key] = table
    return key


def _find_table_settings(settings: dict[str, Any], option: str, file: Path) -> list[dict[str, Any]]:
    """Returns the settings of the tables that accept `option` and whose path or file name is `file`."""
    tables = settings["edges"] if option in _END_COLUMN_OPTIONS else settings["nodes"] + settings["edges"]
    matching_tables = [
        table for table in tables if file in (Path(table["file"]), Path(Path(table["file"]).name))
    ]
    if not matching_tables:
        raise InputError(
            f"--{option.replace('_', '-')} names the file {quote_value(file)}, which is not one of the "
            f"tables; expected one of {format_list(Path(table['file']).name for table in tables)}"
        )
    return matching_tables
