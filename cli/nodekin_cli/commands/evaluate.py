"""The `evaluate` command."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from nodekin_cli.options.tables import ModelArgument, NewGraphOption, TableOptions, add_table_options
from nodekin_cli.options.threads import add_threads_option
from nodekin_cli.output import (
    format_evaluation,
    format_metrics,
    print_status_messages,
    print_to_stderr,
)

if TYPE_CHECKING:
    from nodekin_models.evaluation.result import EvaluationResult


@add_threads_option
@add_table_options
def evaluate_model(
    tables: TableOptions,
    model: ModelArgument,
    seeds: Annotated[int, Option(min=1, help="The number of splits. Each may need a training run.")] = 3,
    windows: Annotated[
        int, Option(min=0, help="The number of windows in the replay of a timed log; 0 omits the replay.")
    ] = 12,
    new_graph: NewGraphOption = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Score a model and the baselines on unseen nodes and new items, and in a replay of a timed log.

    With --label, a model that predicts labels is scored on those of the test nodes.
    """
    from nodekin_api.evaluation import evaluate

    with print_status_messages(print_to_stderr):
        result = evaluate(model, seeds=seeds, windows=windows, new_graph=new_graph, **tables.to_keywords())
    print(result.to_json() if as_json else _format_result(result))


def _format_result(result: EvaluationResult) -> str:
    if result.labels:
        unit = "graphs" if "graphs" in result.labels else "nodes"
        return f"{result.labels[unit]:,} test {unit}: {format_metrics(result.labels)}"
    return format_evaluation(result)
