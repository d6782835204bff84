"""The validated tables of one call, and the graph that is loaded from them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nodekin_graph.errors import InputError, format_list
from nodekin_tables.config import Tables

if TYPE_CHECKING:
    from nodekin_graph.model.directory import Model
    from nodekin_graph.schema import Schema
    from nodekin_tables.loader import LoadedGraph


@dataclass(frozen=True)
class TableSet:
    """Tables with their options. A table whose `file` is a key of `frames` is read from memory."""

    tables: Tables
    frames: Mapping[str, object]
    config_path: Path | None
    train_settings: Mapping[str, Any]  # the config file's [train] table, not yet validated

    @property
    def is_empty(self) -> bool:
        """Whether no table and no table option was given."""
        return self.tables == Tables()

    def require_tables(self, operation: str) -> None:
        """Raises InputError unless there is a node table or an edge table."""
        if not self.tables.nodes and not self.tables.edges:
            raise InputError(
                f"{operation} needs at least one table, but got none; give --nodes, --edges or --config"
            )

    def require_files(self, option: str) -> None:
        """Raises InputError if a table is in memory, which `option` does not support."""
        if self.frames:
            raise InputError(
                f"{option} needs every table in a file, but got the in-memory tables "
                f"{format_list(self.frames)}; write them as Parquet and pass the paths"
            )

    def load_graph(self, schema: Schema | None = None, **load_options: Any) -> LoadedGraph:
        """Reads the tables. The arguments are those of `nodekin_tables.loader.load_graph`."""
        from nodekin_tables.frames import with_frames
        from nodekin_tables.loader import load_graph

        with with_frames(self.frames):
            return load_graph(self.tables, schema, **load_options)

    def open_model(self, model_directory: Path, new_graph: bool) -> Model:
        """Opens a model with the tables' edge options, and without its node vectors for a `new_graph`."""
        from nodekin_graph.model.directory import Model

        model = Model.open(model_directory).with_edge_options(self.tables.directed, self.tables.weight_column)
        return model.without_node_vectors() if new_graph else model

    def load_model_and_graph(
        self, model_directory: Path, new_graph: bool = False, with_labels: bool = False
    ) -> tuple[Model, LoadedGraph]:
        """Opens a model, and reads the tables with the schema that it was trained with."""
        from nodekin_tables.float_ids import get_known_ids

        model = self.open_model(model_directory, new_graph)
        graph = self.load_graph(
            model.manifest.schema,
            with_labels=with_labels and bool(model.manifest.labels),
            known_ids=get_known_ids(model),
        )
        model.require_same_graph(graph)
        return model, graph
