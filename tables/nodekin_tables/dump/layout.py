"""The files and the columns of a dump, which its writer and its reader share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import pyarrow as pa

from nodekin_graph.errors import InputError, quote_value
from nodekin_graph.parsing import CellError
from nodekin_graph.schema import NodeType, Schema
from nodekin_tables.config import Tables
from nodekin_tables.formats.parquet import read_parquet

DUMP_FORMAT = 1
CONFIG_FILE = "graph.toml"
MANIFEST_FILE = "dump.json"
TOMBSTONES_FILE = "tombstones.parquet"
EVENT_FEATURE_PREFIX = "feature_"  # so that no event feature has the name of another column


class DumpManifest(msgspec.Struct, frozen=True, kw_only=True):
    """The contents of dump.json."""

    format: int
    model: str  # the id of the store's model
    position: int  # the number of writes that the dump includes
    schema: Schema
    cut_time: float | None  # the retention cut
    max_clock: float | None  # the high-water mark of the store's clock
    item_table_channel: int  # -1 if the store has no item-item table
    item_table_changed_edge_count: int


def get_id_column_name(node_type: NodeType) -> str:
    """Returns "id", with as many leading underscores as make it differ from the type's columns."""
    name = "id"
    while any(column.name == name for column in node_type.columns):
        name = f"_{name}"
    return name


def get_dump_directory(tables: Tables) -> Path:
    """Returns the directory of the dump that `tables` describe."""
    return next(Path(table.file).parent for table in tables.nodes if table.dump)


def read_manifest(directory: Path) -> DumpManifest:
    """Returns the manifest of the dump in `directory`, or raises InputError."""
    with wrap_table_errors(path := directory / MANIFEST_FILE):
        fields = msgspec.json.decode(path.read_bytes())
        if fields["format"] != DUMP_FORMAT:
            raise InputError(
                f"{path} has the format {quote_value(fields['format'])}; "
                f"expected {DUMP_FORMAT}, upgrade nodekin"
            )
        return msgspec.convert(fields, DumpManifest)


def read_dump_table(path: Path) -> pa.Table:
    """Reads one Parquet file of a dump."""
    return read_parquet(str(path))


@contextmanager
def wrap_table_errors(path: Path) -> Iterator[None]:
    """Converts the errors of a missing, corrupt or wrongly edited file of a dump to InputError."""
    try:
        yield
    except CellError as error:
        raise InputError(f"{path}, row {error.row + 1}: {error}") from None
    except (pa.ArrowException, msgspec.MsgspecError, OSError, LookupError, ValueError, TypeError) as error:
        raise InputError(f"{path} is not a valid file of a dump: {error}; run `nodekin dump` again") from None
