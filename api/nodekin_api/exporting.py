"""Exports embeddings from a store, a model with tables, or a server, to a file, pgvector or Parquet parts."""

from __future__ import annotations  # so that inspect.signature needs none of the deferred imports

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from nodekin_api.arguments import (
    DATABASE_SCHEMES,
    AnyPath,
    to_path,
    validate_database_url,
    validate_keywords,
    validate_minimum,
)
from nodekin_api.devices import BackendName, DeviceName, create_device, open_embedder
from nodekin_api.errors import add_keyword_notes, wrap_client_errors
from nodekin_api.table_arguments import TABLE_KEYWORDS, resolve_tables
from nodekin_api.table_set import TableSet
from nodekin_graph.errors import InputError
from nodekin_tables.config import Tables

if TYPE_CHECKING:
    from nodekin import Client
    from nodekin_graph.device import Device
    from nodekin_server.export.batches import EmbeddingBatch, ModelInfo


@dataclass(frozen=True)
class ExportResult:
    """The row count and the destination of an `export_embeddings` call.

    Attributes:
        destination: The path, or the name of the PostgreSQL table. It never contains credentials.
        part_counts_by_device: With `ray`, the number of parts that each kind of device embedded.
    """

    embedding_count: int
    destination: str
    part_counts_by_device: Mapping[str, int] = field(default_factory=dict)


class _Sink(NamedTuple):
    description: str
    scratch_path: Path  # intermediate files are created next to this path
    write: Callable[[ModelInfo, Iterable[EmbeddingBatch]], int]  # returns the row count


@add_keyword_notes()
def export_embeddings(
    source: AnyPath | Client,
    tables: Tables | None = None,
    *,
    output: AnyPath,
    type: str | None = None,
    table: str | None = None,
    ray: str | None = None,
    parts: int | None = None,
    new_graph: bool = False,
    device: DeviceName = "auto",
    backend: BackendName = "onnx",
    **table_options: Any,
) -> ExportResult:
    """Writes the embedding of every node to a file or to pgvector.

        export_embeddings("store", output="embeddings.parquet")
        pandas.read_parquet("embeddings.parquet")  # the columns are type, id and embedding

    Args:
        source: A store directory; a model directory, which needs tables; or a Client of a running server.
        tables, **table_options: The graph for a model, such as `nodes=` and `edges=`. See `help(train)`.
        output: FILE.parquet; FILE.npy or FILE.faiss, with the ids in FILE.ids.parquet; a postgresql:// URL;
            or, with `ray`, a directory. An earlier export is replaced.
        type: The only node type to export. By default, all are exported.
        table: The PostgreSQL table. Default: "embeddings".
        ray: The address of a Ray cluster that embeds a model's tables, or "local" to start one.
        parts: With `ray`, the number of Parquet parts. By default, it depends on the size of the tables.
        new_graph: Whether to treat every node as unseen, even if its id was in the training graph.
        device: "auto" uses a GPU if one passes a self-test.
        backend: The library that runs the model.
    """
    validate_keywords("export_embeddings", table_options, TABLE_KEYWORDS)
    table_set = resolve_tables(tables, **table_options)
    output, type_name = os.fspath(output), type or ""
    source_path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    if table is not None or "password=" in output:  # a libpq keyword string must not become a file name
        validate_database_url("the output of an export to a PostgreSQL table", output)
    _validate_ray_options(ray, parts, source_path, table_set, output)
    if not isinstance(source, str | os.PathLike):
        return _export_from_server(source, table_set, _open_sink(output, table, type_name), type_name)
    requested_device = create_device(device, backend)
    if ray is not None:
        return _export_on_ray(
            ray, os.fspath(source), table_set, output, type_name, parts, new_graph, requested_device
        )
    sink = _open_sink(output, table, type_name)
    return _export_from_directory(to_path(source), table_set, sink, type_name, new_graph, requested_device)


def _validate_ray_options(
    ray: str | None, part_count: int | None, source_path: str | None, table_set: TableSet, output: str
) -> None:
    is_database = output.startswith(DATABASE_SCHEMES)
    if ray is None:
        if part_count or "://" in (source_path or "") or ("://" in output and not is_database):
            raise InputError(
                "--parts and remote paths such as s3://... need --ray, which was not given; "
                "`--ray local` needs no cluster"
            )
        return
    if source_path is None or table_set.is_empty:
        actual_source = "a server" if source_path is None else "no tables"
        raise InputError(f"--ray needs a model directory and tables, but got {actual_source}")
    if table_set.tables.is_dump:
        raise InputError("--ray cannot read the tables of a dump; omit --ray, or export from the store")
    if is_database:
        raise InputError("--ray writes a directory of Parquet parts, but the output is a PostgreSQL URL")
    table_set.require_files("--ray")
    if part_count is not None:
        validate_minimum("parts", part_count, 1)


def _open_sink(output: str, table: str | None, type_name: str) -> _Sink:
    """Returns the sink for `output`, which must not exist, or must be an earlier export."""
    if output.startswith(DATABASE_SCHEMES):
        from nodekin_server.export import pgvector

        table_name = "embeddings" if table is None else table
        pgvector.require_table_target(output, table_name)
        return _Sink(
            f"the table {table_name}",
            Path(tempfile.gettempdir(), "nodekin"),
            lambda model_info, batches: pgvector.write_table(
                output, table_name, model_info, type_name, batches
            ),
        )
    from nodekin_server.export import files

    files.require_export_target(path := to_path(output))
    return _Sink(output, path, partial(files.write_export, path))


def _export_from_server(client: Client, table_set: TableSet, sink: _Sink, type_name: str) -> ExportResult:
    from nodekin_server.export.batches import EmbeddingBatch, ModelInfo

    if not table_set.is_empty:
        raise InputError("table options need a model directory as the source, but the source is a server")
    with wrap_client_errors():
        while True:  # repeats if a rollout happens between the two calls
            batch_stream = client.export(type_name)
            server_info = client.info()
            first_batches = list(islice(batch_stream, 1))
            if not first_batches or first_batches[0].model == server_info.model:
                break
        batches = (EmbeddingBatch(*batch[:3]) for batch in chain(first_batches, batch_stream))
        return ExportResult(
            sink.write(ModelInfo(server_info.model, server_info.dim, server_info.metric), batches),
            sink.description,
        )


def _export_from_directory(
    directory: Path, table_set: TableSet, sink: _Sink, type_name: str, new_graph: bool, device: Device
) -> ExportResult:
    from nodekin_graph.model.directory import is_model
    from nodekin_server.export.batches import ModelInfo, iterate_graph_batches, iterate_store_batches
    from nodekin_server.export.dump import restore_dump_state

    if is_model(directory):
        if table_set.is_empty:
            raise InputError(
                f"{directory} is a model, so the export needs tables, but got none; pass --nodes and --edges"
            )
        model, graph = table_set.load_model_and_graph(directory, new_graph)
        restore_dump_state(table_set.tables, model, graph)
        batches = iterate_graph_batches(open_embedder(device, model), graph, sink.scratch_path, type_name)
    elif table_set.is_empty:
        from nodekin_server.store.maintenance import load_snapshot

        state = load_snapshot(directory, partial(open_embedder, device))
        model = state.model
        batches = iterate_store_batches(state, type_name)
    else:
        raise InputError(
            f"table options need a model directory as the source, but {directory} is not a model"
        )
    return ExportResult(sink.write(ModelInfo.from_model(model), batches), sink.description)


def _export_on_ray(
    address: str,
    model_uri: str,
    table_set: TableSet,
    output_uri: str,
    type_name: str,
    part_count: int | None,
    new_graph: bool,
    device: Device,
) -> ExportResult:
    from nodekin_server.export.ray.driver import export_on_ray
    from nodekin_server.export.ray.storage import StorageLocation

    location = StorageLocation.from_uri(output_uri)
    with tempfile.TemporaryDirectory() as scratch_directory:
        model_directory = StorageLocation.from_uri(model_uri).download(Path(scratch_directory))
        model = table_set.open_model(model_directory, new_graph)
        row_count, part_counts = export_on_ray(
            address, model, table_set.tables, location, type_name, part_count, device
        )
    return ExportResult(row_count, str(location), dict(part_counts))
