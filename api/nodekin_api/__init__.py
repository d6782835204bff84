"""Trains, evaluates, builds, exports and serves in this process. `help(train)` has an example."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nodekin_api.building import BuildResult as BuildResult
    from nodekin_api.building import build_store as build_store
    from nodekin_api.dumping import dump_store as dump_store
    from nodekin_api.evaluation import evaluate as evaluate
    from nodekin_api.exporting import ExportResult as ExportResult
    from nodekin_api.exporting import export_embeddings as export_embeddings
    from nodekin_api.ingestion import IngestResult as IngestResult
    from nodekin_api.ingestion import ingest as ingest
    from nodekin_api.inspection import InspectionResult as InspectionResult
    from nodekin_api.inspection import inspect_tables as inspect_tables
    from nodekin_api.local_client import LocalClient as LocalClient
    from nodekin_api.recommendation_export import RecommendationExportResult as RecommendationExportResult
    from nodekin_api.recommendation_export import export_recommendations as export_recommendations
    from nodekin_api.report.writer import write_report as write_report
    from nodekin_api.serving import Server as Server
    from nodekin_api.serving import serve as serve
    from nodekin_api.training import TrainingProgress as TrainingProgress
    from nodekin_api.training import TrainingResult as TrainingResult
    from nodekin_api.training import train as train
    from nodekin_graph.errors import InputError as InputError
    from nodekin_graph.errors import StateError as StateError
    from nodekin_graph.errors import UserError as UserError
    from nodekin_models.evaluation.result import EvaluationResult as EvaluationResult
    from nodekin_models.recipe import Recipe as Recipe
    from nodekin_server.rpc.server import Settings as Settings
    from nodekin_tables.config import EdgeTable as EdgeTable
    from nodekin_tables.config import NodeTable as NodeTable
    from nodekin_tables.config import Tables as Tables
    from nodekin_tables.loader import load_graph as load_graph

# Each module is imported when one of its names is first used. A new name also needs an import above.
_NAMES_BY_MODULE = {
    "nodekin_api.building": ("BuildResult", "build_store"),
    "nodekin_api.dumping": ("dump_store",),
    "nodekin_api.evaluation": ("evaluate",),
    "nodekin_api.exporting": ("ExportResult", "export_embeddings"),
    "nodekin_api.ingestion": ("IngestResult", "ingest"),
    "nodekin_api.inspection": ("InspectionResult", "inspect_tables"),
    "nodekin_api.local_client": ("LocalClient",),
    "nodekin_api.recommendation_export": ("RecommendationExportResult", "export_recommendations"),
    "nodekin_api.report.writer": ("write_report",),
    "nodekin_api.serving": ("Server", "serve"),
    "nodekin_api.training": ("TrainingProgress", "TrainingResult", "train"),
    "nodekin_graph.errors": ("InputError", "StateError", "UserError"),
    "nodekin_models.evaluation.result": ("EvaluationResult",),
    "nodekin_models.recipe": ("Recipe",),
    "nodekin_server.rpc.server": ("Settings",),
    "nodekin_tables.config": ("EdgeTable", "NodeTable", "Tables"),
    "nodekin_tables.loader": ("load_graph",),
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

if not TYPE_CHECKING:  # a type checker would otherwise accept every misspelled name
    __all__ = sorted(_MODULE_BY_NAME)

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULE_BY_NAME[name]), name)

    def __dir__() -> list[str]:
        return [*__all__, *(name for name in globals() if name.startswith("__"))]
