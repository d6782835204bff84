"""Evaluates a model against the baselines."""

import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from nodekin_api.arguments import AnyPath, to_path, validate_keywords, validate_minimum
from nodekin_api.errors import add_keyword_notes
from nodekin_api.table_arguments import TABLE_KEYWORDS, resolve_tables
from nodekin_api.table_set import TableSet
from nodekin_graph.errors import InputError
from nodekin_models.evaluation.result import EvaluationResult
from nodekin_tables.config import Tables

if TYPE_CHECKING:
    from nodekin_graph.graph import Graph
    from nodekin_graph.model.directory import Model

DEFAULT_WINDOW_COUNT = 12

logger = logging.getLogger(__name__)


@add_keyword_notes()
def evaluate(
    model: AnyPath,
    tables: Tables | None = None,
    *,
    seeds: int = 3,
    windows: int = DEFAULT_WINDOW_COUNT,
    new_graph: bool = False,
    **table_options: Any,
) -> EvaluationResult:
    """Scores a model and the baselines on unseen nodes and new items, and in a replay of a timed log.

        result = evaluate("model", nodes={"movie": movies}, edges={("user", "movie"): ratings}, seeds=1)
        pandas.DataFrame(result.to_records())

    With the table option `label`, a model that predicts labels is scored on those of the test nodes.

    Args:
        model: A directory that `train` wrote.
        tables, **table_options: The graph, such as `nodes=` and `edges=`. See `help(train)`.
        seeds: The number of splits. If the model was trained on these nodes, each split trains a new one.
        windows: The number of windows in which the end of a timed log is replayed; 0 omits the replay.
        new_graph: Whether to treat every node as unseen, even if its id was in the training graph.
    """
    validate_keywords("evaluate", table_options, TABLE_KEYWORDS)
    validate_minimum("seeds", seeds, 1)
    validate_minimum("windows", windows, 0)
    table_set = resolve_tables(tables, **table_options)
    opened_model, graph = table_set.load_model_and_graph(to_path(model), new_graph, with_labels=True)
    return evaluate_graph(opened_model, graph, table_set, seeds, windows)


def evaluate_graph(
    model: Model, graph: Graph, table_set: TableSet, seed_count: int, window_count: int = DEFAULT_WINDOW_COUNT
) -> EvaluationResult:
    """Evaluates `model` on a graph that was already loaded from `table_set`."""
    from nodekin_api.temporary_store import open_serving
    from nodekin_models.evaluation.runner import run_evaluation
    from nodekin_tables.event_weights import load_event_weights
    from nodekin_tables.float_ids import get_known_ids
    from nodekin_tables.frames import with_frames

    event_weights = None
    if window_count and graph.events is not None and graph.schema.weighted:
        with with_frames(table_set.frames):
            event_weights = load_event_weights(table_set.tables, graph, get_known_ids(model))
    with open_serving() as serving:
        return run_evaluation(
            model, graph, int(seed_count), int(window_count), event_weights, serving, logger.info
        )


def read_evaluation(path: Path) -> EvaluationResult:
    """Reads a file with the output of `nodekin evaluate --json`."""
    message_prefix = f"{path} is not the output of `nodekin evaluate --json`"
    try:
        result = msgspec.convert(json.loads(path.read_bytes()), EvaluationResult)
    except ValueError as error:
        raise InputError(f"{message_prefix}: {error}") from None
    if not result.labels and not result.seed_count:
        raise InputError(f"{message_prefix}: expected the key `labels`, or the keys `seeds` and `trials`")
    return result
