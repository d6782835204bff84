"""Compares a model that is being trained with the baselines, without another training run or a store."""

from collections import defaultdict
from typing import NamedTuple

import msgspec
import numpy as np

from nodekin_graph.errors import InputError
from nodekin_models.data.event_log import EventLog
from nodekin_models.evaluation.comparison import tune_baselines
from nodekin_models.evaluation.replay import REPLAY_K, BaselineReplay, ReplayHits, add_replay
from nodekin_models.evaluation.replay_baselines import QUICK_ITEM_COUNT
from nodekin_models.evaluation.result import EMBEDDING_METHOD, MODEL_METHOD, EvaluationResult
from nodekin_models.evaluation.runs import RankingRuns, RunMetrics
from nodekin_models.evaluation.windows import ReplayPlan
from nodekin_models.metrics.ranking import TOP_K, PooledHits, compute_hit_metrics
from nodekin_models.ranking.fit import RankerData, RankerOutcome
from nodekin_models.ranking.hits import MemoryRecommender
from nodekin_models.training.tasks.base import Task
from nodekin_models.training.validation import RankingValidation, ValidationResult

MAX_WINDOWS = 3
MAX_EMBEDDED_NODES = 150_000  # summed over the windows, unless one window has more
MAX_REPLAY_EVENTS = 2_000_000  # each window sorts all earlier events
MIN_REPLAY_QUERIES = 100  # a replay with fewer gets a note
_TIMED_RANKER_NOTE = (
    "The ranker was fitted to predict the next events, which only a replay measures. The ground truth of the "
    "unseen nodes is a random sample of all times."
)


class _ReplayResult(NamedTuple):
    replay: BaselineReplay
    runs: RankingRuns
    protocol: str


class ValidationComparison:
    """Scores a model before it is trained on its validation data, and compares it with the baselines."""

    def __init__(self) -> None:
        self._ranked_metrics: RunMetrics = {}
        self._replay_result: _ReplayResult | None = None
        self._notes: list[str] = []

    def score_model(self, task: Task, validation: ValidationResult, ranker: RankerOutcome) -> None:
        """Scores the two stages, and replays a timed log. Pass it as `on_validation` to `trainer.train`."""
        if not validation.metrics:
            return
        # Each use gets its own data, because an embedder depends on the first graph that it is given.
        if validation.ranking and ranker.network and (ranker_data := task.get_ranker_data()):
            scenarios = validation.ranking.scenarios
            hits = MemoryRecommender(ranker_data.embedder, ranker).recommend_scenarios(scenarios, TOP_K)
            for scenario, (ranked_hits, _) in zip(scenarios, hits):
                self._ranked_metrics[MODEL_METHOD, scenario.name] = compute_hit_metrics(scenario, ranked_hits)
            if ranker.manifest and ranker.manifest.config.half_lives:
                self._notes.append(_TIMED_RANKER_NOTE)
        if task.job.graph.events and (ranker_data := task.get_ranker_data()):
            try:
                plan = _plan_replay(ranker_data, task.job.recipe.validation_share)
            except InputError as error:
                self._notes.append(f"There is no replay: {error}.")
            else:
                self._replay_result = _run_replay(plan, ranker_data, ranker)

    def build_result(
        self, model_id: str, validation: RankingValidation | None, has_ranker: bool
    ) -> EvaluationResult | None:
        """Runs the baselines on the scenarios of `validation`. Returns None if nothing was scored."""
        result = EvaluationResult(model_id, seed_count=1)
        if validation:
            result = _compare_scenarios(model_id, validation, self._ranked_metrics, has_ranker)
        if self._replay_result:
            result = add_replay(result, *self._replay_result)
        result = msgspec.structs.replace(result, notes=[*result.notes, *self._notes])
        return result if result.scenarios else None


def _compare_scenarios(
    model_id: str, validation: RankingValidation, ranked_metrics: RunMetrics, has_ranker: bool
) -> EvaluationResult:
    inputs, scenarios, embedding_metrics = validation
    method = EMBEDDING_METHOD if has_ranker else MODEL_METHOD
    metrics = ranked_metrics | {(method, name): values for name, values in embedding_metrics.items()}
    metrics |= {key: result.metrics for key, result in tune_baselines(inputs, scenarios, quick=True).items()}
    runs = RankingRuns(TOP_K)
    runs.add_scenario_metrics(scenarios, metrics)
    node_count = len(np.unique(np.hstack([scenario.query_nodes for scenario in scenarios])))
    protocol = f"{node_count:,} validation nodes, which were held out of the training of the scored embedding"
    if ranked_metrics:
        protocol += (
            " and were not queries in that of the ranker's network. They selected the epoch, the ranker's "
            "three blend weights and each baseline's setting"
        )
    else:
        protocol += ". They selected the epoch and each baseline's setting"
    return runs.to_result(model_id, protocol, seed_count=1)


def _plan_replay(ranker_data: RankerData, validation_fraction: float) -> ReplayPlan:
    """Plans a replay of the validation nodes or, for a temporal model, of the validation events."""
    full_split, graph = ranker_data.full_split, ranker_data.full_split.graph
    assert graph.events is not None
    times = graph.events.times
    if len(times) > MAX_REPLAY_EVENTS:
        raise InputError(
            f"training replays at most {MAX_REPLAY_EVENTS:,} events, and the graph has {len(times):,}; "
            "`nodekin evaluate` has no limit"
        )
    event_log, window_count = (
        EventLog(full_split),
        max(1, min(MAX_WINDOWS, MAX_EMBEDDED_NODES // graph.count)),
    )
    if not graph.schema.temporal:
        return ReplayPlan(
            event_log,
            window_count,
            query_mask=full_split.visible & ~ranker_data.training_split.visible,
            quick=True,
        )
    start_time = float(np.quantile(times, 1 - validation_fraction, method="higher"))
    return ReplayPlan(event_log, window_count, start_time, quick=True)


def _run_replay(plan: ReplayPlan, ranker_data: RankerData, ranker: RankerOutcome) -> _ReplayResult:
    replay, recommender = BaselineReplay(plan), MemoryRecommender(ranker_data.embedder, ranker)
    windows = [window for window in plan.iterate_windows() if window.scenarios]
    hits: ReplayHits = defaultdict(PooledHits)
    for window in windows:
        window_hits = recommender.recommend_scenarios(window.scenarios, REPLAY_K, window.start_time)
        for scenario, (ranked_hits, nearest_hits) in zip(window.scenarios, window_hits):
            hits[MODEL_METHOD, scenario.name].add_hits(scenario, ranked_hits)
            if ranker.network:
                hits[EMBEDDING_METHOD, scenario.name].add_hits(scenario, nearest_hits)
    hits |= replay.run_baselines(replay.tune_baselines(quick=True), windows)
    runs = RankingRuns(REPLAY_K)
    runs.add_metrics(
        {name: pooled_hits.candidate_count for (_, name), pooled_hits in hits.items()},
        {key: pooled_hits.compute_metrics() for key, pooled_hits in hits.items()},
    )
    if replay.query_count < MIN_REPLAY_QUERIES:
        replay.notes.append(f"The replay has {replay.query_count} queries, too few to separate the methods.")
    is_temporal = bool(ranker_data.full_split.graph.schema.temporal)
    return _ReplayResult(replay, runs, _describe_replay(is_temporal, ranker.network is not None))


def _describe_replay(is_temporal: bool, has_ranker: bool) -> str:
    if is_temporal:
        protocol = "The embedding was trained on earlier events, and the replayed ones selected its epoch"
        ranker_protocol = "The ranker was fitted partly on the replayed events"
    else:
        protocol = (
            "Only validation nodes are queried. The embedding was trained without them, but on the other "
            "nodes' replayed events"
        )
        ranker_protocol = (
            "The ranker's network was fitted on the other nodes' queries of the same period, and its three "
            "blend weights on the validation nodes' queries"
        )
    if has_ranker:
        protocol = f"{protocol}. {ranker_protocol}"
    return (
        f"{protocol}. That favors the model, because the baselines are fitted and tuned only on earlier "
        f"events. Item-kNN and EASE model at most the {QUICK_ITEM_COUNT:,} most popular items"
    )
