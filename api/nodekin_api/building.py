"""Builds a store from a model and tables."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nodekin_api.arguments import AnyPath, to_path, validate_keywords
from nodekin_api.devices import BackendName, DeviceName, create_device, open_embedder
from nodekin_api.errors import add_keyword_notes
from nodekin_api.inspection import log_graph_summary
from nodekin_api.table_arguments import TABLE_KEYWORDS, resolve_tables
from nodekin_tables.config import Tables


@dataclass(frozen=True)
class BuildResult:
    """The store that `build_store` wrote.

    Attributes:
        index_recalls: For each node type, the measured recall@10 of its approximate index, or None if
            its search is exact.
    """

    store_directory: Path
    model_id: str
    node_count: int
    index_recalls: Mapping[str, float | None]


@add_keyword_notes()
def build_store(
    model: AnyPath,
    tables: Tables | None = None,
    *,
    output_directory: AnyPath,
    new_graph: bool = False,
    device: DeviceName = "auto",
    backend: BackendName = "onnx",
    **table_options: Any,
) -> BuildResult:
    """Embeds and indexes every node of the tables, and writes the store that `serve` opens.

        tables = {"nodes": {"movie": movies}, "edges": {("user", "movie"): ratings}}
        build_store("model", **tables, output_directory="store")

    Args:
        model: A directory that `train` wrote.
        tables, **table_options: The graph, such as `nodes=` and `edges=`. See `help(train)`. The model
            records how its columns were read. Without tables, the store is empty.
        output_directory: A new or empty directory, or a store that has had no writes, which is replaced.
        new_graph: Whether to treat every node as unseen, even if its id was in the training graph.
        device: "auto" uses a GPU if one passes a self-test.
        backend: The library that runs the model.
    """
    validate_keywords("build_store", table_options, TABLE_KEYWORDS)
    from nodekin_server.export.dump import restore_dump_state
    from nodekin_server.store import maintenance

    maintenance.require_store_target(store_directory := to_path(output_directory))
    table_set = resolve_tables(tables, **table_options)
    requested_device = create_device(device, backend)
    opened_model, graph = table_set.load_model_and_graph(to_path(model), new_graph)
    log_graph_summary(graph)
    stream_state = restore_dump_state(table_set.tables, opened_model, graph)
    embedder = open_embedder(requested_device, opened_model)
    metadata = maintenance.build_store(store_directory, opened_model, graph, embedder, stream_state)
    index_recalls = {
        type_name: index.recall if index else None
        for type_name, index in zip(graph.schema.type_names, metadata.indexes)
    }
    return BuildResult(store_directory, opened_model.id, graph.count, index_recalls)
