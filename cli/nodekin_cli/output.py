"""Prints the API's status messages, and formats its scores."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nodekin_models.evaluation.result import EvaluationResult, ScenarioScores, Score

_METRIC_NAMES = {
    "accuracy": "accuracy",
    "micro_f1": "micro-F1",
    "macro_f1": "macro-F1",
    "average_precision": "average precision",
}
_METRIC_TITLES = {
    "average_precision": "Average precision on the last 15% of the events",
    "recall": "Recall@{k}",
    "ndcg": "NDCG@{k}",
    "coverage": "Coverage: the fraction of the candidates that are among any query's hits",
    "new_shown": "The fraction of the hits that are new items",
}
_UNLIMITED_WIDTH = 100_000  # rich would truncate the cells to fit the terminal


def print_to_stdout(text: str) -> None:
    """Prints and flushes `text`, because a redirected stdout is block-buffered."""
    print(text, flush=True)


def print_to_stderr(text: str) -> None:
    """Prints `text` to stderr, so that stdout contains only the command's result."""
    print(text, file=sys.stderr)


class _StatusHandler(logging.Handler):
    """Prints log records. Unlike StreamHandler, it propagates errors such as a broken pipe."""

    def __init__(self, print_status: Callable[[str], None]) -> None:
        super().__init__()
        self._print_status = print_status

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            print_to_stderr(record.getMessage())
        else:
            self._print_status(record.getMessage())


@contextmanager
def print_status_messages(print_status: Callable[[str], None] = print_to_stdout) -> Iterator[None]:
    """Passes each INFO message of `nodekin_api` to `print_status`, and prints its warnings to stderr."""
    logger = logging.getLogger("nodekin_api")
    previous_level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler := _StatusHandler(print_status))
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


def format_metrics(metrics: Mapping[str, float]) -> str:
    """Returns the classification metrics among `metrics` on one line."""
    return ", ".join(f"{name} {metrics[key]:.3f}" for key, name in _METRIC_NAMES.items() if key in metrics)


def format_evaluation(result: EvaluationResult, metrics: Iterable[str] = tuple(_METRIC_TITLES)) -> str:
    """Returns the protocol, the tables of `metrics` and the verdict of each section, and then the notes."""
    paragraphs = []
    for protocol, k, scenarios in result.list_sections():
        tables = {
            metric: f"{_METRIC_TITLES[metric].format(k=k)}\n{table}"
            for metric in metrics
            if (table := format_score_table(scenarios, metric, with_std=result.seed_count > 1))
        }
        verdict = f"\n{format_baseline_verdict(scenarios, k)}" if "recall" in tables else ""
        paragraphs.append(f"Protocol: {protocol}.\n" + "\n\n".join(tables.values()) + verdict)
    return "\n".join(["\n\n".join(paragraphs), *result.notes])


def format_score_table(scenarios: ScenarioScores, metric: str, with_std: bool) -> str:
    """Returns a table of `metric` with a row per scenario and a column per method, or "" if none has it."""
    from nodekin_models.evaluation.result import ScoreTable

    def format_score(score: Score | None) -> str:
        if score is None:
            return "-"
        return f"{score.mean:.3f} ±{score.std:.3f}" if with_std else f"{score.mean:.3f}"

    table = ScoreTable.from_scenarios(scenarios, metric)
    rows = [[scenario, *map(format_score, scores)] for scenario, scores in table.rows.items()]
    return _format_table([["", *table.columns], *rows]) if rows else ""


def _format_table(rows: list[list[str]]) -> str:
    from rich.console import Console
    from rich.table import Table

    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*row)
    console = Console(
        width=_UNLIMITED_WIDTH, color_system=None, markup=False, emoji=False, force_jupyter=False
    )
    with console.capture() as capture:
        console.print(table)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())


def format_baseline_verdict(scenarios: ScenarioScores, k: int | None) -> str:
    """Returns a sentence for each scenario in which a baseline has a higher recall than the model."""
    from nodekin_models.evaluation.result import select_baseline_recalls

    sentences = []
    for scenario, scores_by_method in scenarios.items():
        recalls = select_baseline_recalls(scores_by_method)
        model_recall = next(iter(scores_by_method.values()))["recall"].mean
        best_method = max(recalls, key=recalls.__getitem__, default=None)
        if best_method and recalls[best_method] > model_recall:
            sentences.append(
                f"The model loses to {best_method} for {scenario}: "
                f"Recall@{k} {model_recall:.3f} against {recalls[best_method]:.3f}."
            )
    return "\n".join(sentences) or "The model matches or exceeds every baseline."
