"""Writes the HTML report of a model."""

import logging
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nodekin_api.arguments import AnyPath, to_path, validate_keywords, validate_minimum
from nodekin_api.errors import add_keyword_notes
from nodekin_api.evaluation import evaluate_graph, read_evaluation
from nodekin_api.table_arguments import TABLE_KEYWORDS, resolve_tables
from nodekin_api.table_set import TableSet
from nodekin_graph.errors import InputError, StateError
from nodekin_graph.files import atomic
from nodekin_models.evaluation.result import EvaluationResult
from nodekin_tables.config import Tables

if TYPE_CHECKING:
    from nodekin_graph.graph import Graph
    from nodekin_graph.model.directory import Model

_GENERATOR_TAG = b'<meta name="generator" content="nodekin report">'

logger = logging.getLogger(__name__)


@add_keyword_notes()
def write_report(
    model: AnyPath,
    tables: Tables | None = None,
    *,
    output: AnyPath = "report.html",
    evaluation: EvaluationResult | AnyPath | None = None,
    seeds: int = 1,
    new_graph: bool = False,
    **table_options: Any,
) -> Path:
    """Writes a self-contained HTML page with a model's training curves, scores and sample recommendations.

        write_report("model", nodes={"movie": movies}, edges={("user", "movie"): ratings})

    Returns the path of the page. It needs the extra `plot`.

    Args:
        model: A directory that `train` wrote.
        tables, **table_options: The graph, such as `nodes=` and `edges=`. See `help(train)`.
        output: A new file, or an earlier report, which is replaced.
        evaluation: The result of `evaluate` for this model, or a file with its JSON.
        seeds: Without `evaluation`, the number of splits to evaluate on; 0 omits the evaluation.
        new_graph: Whether to treat every node as unseen, even if its id was in the training graph.
    """
    validate_keywords("write_report", table_options, TABLE_KEYWORDS)
    validate_minimum("seeds", seeds, 0)
    if missing_packages := [name for name in ("matplotlib", "jinja2") if not find_spec(name)]:
        raise StateError(
            f"a report needs {' and '.join(missing_packages)}; install the extra: pip install '.[plot]'"
        )
    from nodekin_api.report.render import render_page
    from nodekin_api.report.samples import collect_samples

    _validate_output_path(output_path := to_path(output))
    table_set = resolve_tables(tables, **table_options)
    table_set.require_tables("a report")
    opened_model, graph = table_set.load_model_and_graph(to_path(model), new_graph, with_labels=True)
    if evaluation is None:
        evaluation = _evaluate_if_possible(opened_model, graph, table_set, seeds)
    elif not isinstance(evaluation, EvaluationResult):
        evaluation = read_evaluation(to_path(evaluation))
    if evaluation.model_id != opened_model.id:
        raise InputError(
            f"--evaluation is for another model: expected the model id {opened_model.id}, "
            f"got {evaluation.model_id}"
        )
    html = render_page(opened_model, graph, evaluation, collect_samples(opened_model, graph))
    with atomic.write_atomically(output_path) as temporary_path:
        temporary_path.write_text(html, "utf-8")
    return output_path


def _validate_output_path(path: Path) -> None:
    atomic.require_outside_stores(path)
    if path.is_dir() or (path.exists() and path.stat().st_size and not _is_report(path)):
        raise StateError(f"{path} exists and is not an earlier report; choose another path, or remove it")


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return _GENERATOR_TAG in file.read(500)


def _evaluate_if_possible(
    model: Model, graph: Graph, table_set: TableSet, seed_count: int
) -> EvaluationResult:
    """Returns the evaluation. If it is skipped or raises InputError, `protocol` has the reason."""
    if seed_count == 0:
        return EvaluationResult(model.id, protocol="the number of seeds is 0")
    try:
        return evaluate_graph(model, graph, table_set, seed_count)
    except InputError as error:
        logger.warning("the report has no evaluation: %s", error)
        return EvaluationResult(model.id, protocol=str(error))
