"""Selects the evaluations that apply to a model, and runs them."""

from collections.abc import Callable, Iterator

import msgspec
import numpy as np

from nodekin_graph.arrays import FloatArray
from nodekin_graph.errors import InputError
from nodekin_graph.graph import Graph
from nodekin_graph.model.directory import Model
from nodekin_models.data.event_log import EventLog
from nodekin_models.data.splits import GraphSplit
from nodekin_models.evaluation.label import evaluate_labels
from nodekin_models.evaluation.link import LinkEvaluation
from nodekin_models.evaluation.replay import Replay, add_replay
from nodekin_models.evaluation.result import EvaluationResult, ScenarioScores, Score
from nodekin_models.evaluation.serving import Retrainer, Serving
from nodekin_models.evaluation.temporal import EventSplit
from nodekin_models.evaluation.windows import ReplayPlan
from nodekin_models.families import get_family
from nodekin_models.recipe import parse_recipe


def run_evaluation(
    model: Model,
    graph: Graph,
    seed_count: int,
    window_count: int,
    event_weights: FloatArray | None,
    serving: Serving,
    log: Callable[[str], None],
) -> EvaluationResult:
    """Evaluates `model` on the graph's labels if it has any, and otherwise on held-out links or events.

    `graph` must have been loaded with the model's schema. If it has events, they are also replayed in
    `window_count` windows, unless that is 0; `EventLog` describes `event_weights`. `log` receives progress
    messages.
    """
    if graph.labels:
        return EvaluationResult(model.id, labels=evaluate_labels(model, graph))
    if get_family(model.manifest.architecture.model).needs_events:
        result = _evaluate_events(model, graph, seed_count, log)
    else:
        evaluation = LinkEvaluation(model, graph)
        log(evaluation.protocol)
        result = evaluation.run_seeds(seed_count, serving, log).to_result(
            model.id, evaluation.protocol, seed_count
        )
    if not window_count or graph.events is None:
        return result
    full_split = GraphSplit.from_target(graph, np.ones(graph.count, np.bool_), model.manifest.target_relation)
    try:
        replay = Replay(ReplayPlan(EventLog(full_split, event_weights), window_count), serving)
        return _run_replay(result, model, replay, serving, log)
    except InputError as error:  # the other scenarios are still valid
        return msgspec.structs.replace(result, notes=[*result.notes, f"There is no replay: {error}."])


def _run_replay(
    result: EvaluationResult, model: Model, replay: Replay, serving: Serving, log: Callable[[str], None]
) -> EvaluationResult:
    """Returns `result` with a replay of `model`, or of retrained models if it may have seen the events."""
    latest_time, plan = model.manifest.latest_event_time, replay.plan

    def train_models() -> Iterator[Model]:
        retrainer, training_graph = Retrainer.from_model(serving, model), replay.build_training_graph()
        for seed in range(result.seed_count):
            log(f"seed {seed}, replay")
            yield retrainer.train_model(training_graph, seed)

    log(f"replaying {plan.event_count:,} events in {plan.window_count} windows")
    if not model.get_seen_mask(plan.log.full_split.graph).any():
        runs = replay.compare_models([model])
        protocol = "The model itself is evaluated, because it was trained on none of these nodes"
    elif latest_time is not None and latest_time < plan.start_time:
        runs = replay.compare_models([model], training_time=latest_time)
        protocol = "The model itself is evaluated, because it was trained on earlier events"
    elif model.manifest.labels:
        raise InputError("this classification model may have been trained on the replayed events")
    else:
        runs = replay.compare_models(train_models())
        protocol = "Each seed retrains with the model's recipe, on the earlier events"
    return add_replay(result, replay, runs, protocol)


def _evaluate_events(
    model: Model, graph: Graph, seed_count: int, log: Callable[[str], None]
) -> EvaluationResult:
    protocol = "each seed retrains with the model's recipe, on the first 70% of the events"
    runs = []
    for seed in range(seed_count):
        log(f"seed {seed}: {protocol}")
        split = EventSplit(graph, seed, model.manifest.target_relation)
        runs.append(
            split.evaluate_model(split.train_model(parse_recipe(model.manifest.recipe), model.assets.text))
        )
    scenarios: ScenarioScores = {}
    for name, methods in runs[0].items():
        scenario_runs = [run[name] for run in runs if name in run]
        scenarios[name] = {
            method: {"average_precision": Score.from_values([run[method] for run in scenario_runs])}
            for method in methods
        }
    return EvaluationResult(model.id, protocol=protocol, seed_count=seed_count, scenarios=scenarios)
