"""Replays the end of an event log: each method predicts a window, and only then receives its events."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.util import find_spec

import msgspec
import numpy as np
import torch

from nodekin_graph.arrays import IndexArray
from nodekin_graph.graph import Graph
from nodekin_graph.model.directory import Model
from nodekin_models.data.splits import Scenario
from nodekin_models.data.subgraphs import extract_subgraph
from nodekin_models.evaluation.item_models import MAX_ITEM_COUNT
from nodekin_models.evaluation.replay_baselines import (
    MAX_FACTORIZED_SIZE,
    OWN_HISTORY,
    TRENDING,
    FittedBaseline,
    PastInteractions,
    Setting,
    build_setting_grids,
    fit_settings,
)
from nodekin_models.evaluation.result import EvaluationResult, ReplaySummary
from nodekin_models.evaluation.runs import RankingRuns
from nodekin_models.evaluation.serving import RERANK_BY_METHOD, Serving
from nodekin_models.evaluation.windows import FIRST_INTERACTIONS, WITH_REPEATS, ReplayPlan, Window
from nodekin_models.metrics.ranking import PooledHits, ScoreFunction, find_top_nodes

REPLAY_K = 10
FALLBACK_SCALE = 1e-9  # the score of the top trending item, which must not reorder a baseline's own scores

type ReplayHits = dict[tuple[str, str], PooledHits]  # by method and scenario name
type TunedSettings = dict[tuple[str, str], Setting]  # by method and scenario name


class BaselineReplay:
    """Runs the baselines on the windows of one plan.

    `notes` receives a sentence for each limit that applied to the baselines.
    """

    def __init__(self, plan: ReplayPlan) -> None:
        self.plan = plan
        self.notes: list[str] = []
        self.query_count = 0  # in the largest scenario, after `run_baselines`

    def tune_baselines(self, quick: bool = False) -> TunedSettings:
        """Returns each baseline's setting with the highest recall on the windows before the replay."""
        grids, windows = build_setting_grids(quick), self.plan.list_tuning_windows()
        scenario_names = [FIRST_INTERACTIONS, WITH_REPEATS] if self.plan.has_repeats else [FIRST_INTERACTIONS]
        if not quick and not find_spec("implicit"):
            self.notes.append("The replay has no ALS baseline; install the extra: pip install '.[als]'")
        tuned_settings = {(TRENDING, name): grids[TRENDING][0] for name in scenario_names}
        # Trending is tuned first, because it is the fallback of the others.
        for methods in ([TRENDING], [method for method in grids if method != TRENDING]):
            grid_by_key = {
                (method, name): grids[method]
                for method in methods
                for name in scenario_names
                if method != OWN_HISTORY or name == WITH_REPEATS
            }
            hits = self._run_settings(windows, grid_by_key, tuned_settings)
            for (method, name), grid in grid_by_key.items():
                recalls = [
                    hits[setting, name].compute_metrics().recall if (setting, name) in hits else 0
                    for setting in grid
                ]
                tuned_settings[method, name] = grid[int(np.argmax(recalls))]
        return tuned_settings

    def run_baselines(
        self, tuned_settings: TunedSettings, windows: Iterable[Window] | None = None
    ) -> ReplayHits:
        """Returns the hits of the baselines, which are refitted before each window, by default the plan's."""
        grid_by_key = {key: [setting] for key, setting in tuned_settings.items()}
        hits = self._run_settings(
            self.plan.iterate_windows() if windows is None else windows, grid_by_key, tuned_settings
        )
        self.query_count = max((pooled_hits.query_count for pooled_hits in hits.values()), default=0)
        return {
            (method, name): hits[setting, name]
            for (method, name), setting in tuned_settings.items()
            if (setting, name) in hits
        }

    def _run_settings(
        self,
        windows: Iterable[Window],
        grid_by_key: Mapping[tuple[str, str], Sequence[Setting]],
        tuned_settings: TunedSettings,
    ) -> dict[tuple[Setting, str], PooledHits]:
        """Returns the hits by setting and scenario name. `tuned_settings` provides the trending fallback."""
        hits: dict[tuple[Setting, str], PooledHits] = defaultdict(PooledHits)
        for window in windows:
            for setting, scenario, top_nodes in self._predict_window(window, grid_by_key, tuned_settings):
                hits[setting, scenario.name].add_hits(scenario, top_nodes)
        return hits

    def _predict_window(
        self,
        window: Window,
        grid_by_key: Mapping[tuple[str, str], Sequence[Setting]],
        tuned_settings: TunedSettings,
    ) -> Iterator[tuple[Setting, Scenario, IndexArray]]:
        if not window.scenarios:
            return
        query_nodes = np.unique(np.hstack([scenario.query_nodes for scenario in window.scenarios]))
        interactions = PastInteractions(window.past, query_nodes, self.plan.time_span)
        fallback_baselines = dict(
            fit_settings(
                interactions, [tuned_settings[TRENDING, scenario.name] for scenario in window.scenarios]
            )
        )
        scenarios_by_setting = defaultdict(list)
        for scenario in window.scenarios:
            for (_, name), grid in grid_by_key.items():
                for setting in grid if name == scenario.name else ():
                    scenarios_by_setting[setting].append(scenario)
        for setting, baseline in fit_settings(interactions, list(scenarios_by_setting)):
            for scenario in scenarios_by_setting[setting]:
                fallback_items = fallback_baselines[tuned_settings[TRENDING, scenario.name]].items
                yield (
                    setting,
                    scenario,
                    _find_hits(scenario, baseline, setting.query_half_life, fallback_items),
                )
        if interactions.is_truncated and _TRUNCATION_NOTE not in self.notes:
            self.notes.append(_TRUNCATION_NOTE)


class Replay(BaselineReplay):
    """Runs the baselines and any number of served models on the windows of one plan."""

    def __init__(self, plan: ReplayPlan, serving: Serving) -> None:
        super().__init__(plan)
        self._serving = serving

    def build_training_graph(self) -> Graph:
        """Returns the nodes, edges and events before the first window."""
        past_split = self.plan.log.select_past(self.plan.start_time)
        return extract_subgraph(past_split.graph, past_split.visible)

    def compare_models(
        self,
        models: Iterable[Model],
        training_time: float = np.inf,
        quick: bool = False,
        baseline_hits: ReplayHits | None = None,
    ) -> RankingRuns:
        """Returns one run for each of `models`. The baselines do not depend on the model, so they run once.

        An item is new if it has no edge before the replay, or none until `training_time` if that is earlier.
        `quick` tries fewer settings of the baselines. `baseline_hits` are precomputed results.
        """
        if baseline_hits is None:
            baseline_hits = self.run_baselines(self.tune_baselines(quick))
        stop_time = min(self.plan.start_time, float(np.nextafter(training_time, np.inf)))
        new_items = ~self.plan.log.select_period(-np.inf, stop_time).get_linked_mask()
        candidate_counts = {name: hits.candidate_count for (_, name), hits in baseline_hits.items()}
        runs = RankingRuns(REPLAY_K)
        for model in models:
            hits_by_key = self.run_model(model) | baseline_hits
            runs.add_metrics(
                candidate_counts, {key: hits.compute_metrics(new_items) for key, hits in hits_by_key.items()}
            )
        return runs

    def run_model(self, model: Model) -> ReplayHits:
        """Returns the hits of a store of `model`, with and without its ranker."""
        hits: ReplayHits = defaultdict(PooledHits)
        with self._serving.open_store(model, self.plan.log.select_past(self.plan.start_time)) as store:
            for window_number, window in enumerate(self.plan.iterate_windows(), 1):
                for scenario in window.scenarios:
                    for method, rerank in RERANK_BY_METHOD.items():
                        top_nodes = store.recommend(scenario, REPLAY_K, rerank, scenario.name != WITH_REPEATS)
                        hits[method, scenario.name].add_hits(scenario, top_nodes)
                if window_number < self.plan.window_count:
                    store.write(window.additions)
        return hits


_TRUNCATION_NOTE = (
    f"In the replay, item-kNN, EASE and ALS model only the {MAX_FACTORIZED_SIZE:,} most popular items "
    f"({MAX_ITEM_COUNT:,} with at most {MAX_FACTORIZED_SIZE:,} query nodes), so they may be weaker than they "
    "could be on this catalog."
)


def add_replay(
    result: EvaluationResult, replay: BaselineReplay, runs: RankingRuns, protocol: str
) -> EvaluationResult:
    """Returns `result` with the scenarios of `runs`. `protocol` states what the models were trained on."""
    scenarios, plan = runs.aggregate_scores(), replay.plan
    if not scenarios:
        note = "There is no replay: no query node has a replayed event with an item that existed before it."
        return msgspec.structs.replace(result, notes=[*result.notes, note])
    protocol = (
        f"the last {plan.event_count:,} events of the evaluated relation are replayed in {plan.window_count} "
        f"windows, with {replay.query_count:,} queries. {protocol}"
    )
    return msgspec.structs.replace(
        result,
        scenarios=result.scenarios | scenarios,
        replay=ReplaySummary(protocol, REPLAY_K, list(scenarios)),
        notes=[*result.notes, *runs.list_catalog_notes(), *replay.notes],
    )


def _find_hits(
    scenario: Scenario, baseline: FittedBaseline, query_half_life: float, fallback_items: IndexArray
) -> IndexArray:
    """Returns a baseline's top nodes. `fallback_items`, which are in trending order, break ties."""
    node_count = len(scenario.candidate_mask)
    columns = np.full(node_count, len(baseline.items))  # other nodes get a column of zeros
    columns[baseline.items] = np.arange(len(baseline.items))
    fallback_scores = np.zeros(node_count, np.float32)
    fallback_scores[fallback_items] = np.linspace(FALLBACK_SCALE, 0, len(fallback_items), endpoint=False)

    def create_score_function(scenario: Scenario, candidates: IndexArray) -> ScoreFunction:
        def compute_scores(start: int, stop: int) -> torch.Tensor:
            scores = baseline.compute_scores(scenario.query_nodes[start:stop], query_half_life)
            scores = np.pad(scores, ((0, 0), (0, 1))).take(columns[candidates], axis=1)
            return torch.from_numpy(scores + fallback_scores[candidates])

        return compute_scores

    candidate_mask = scenario.candidate_mask
    if np.count_nonzero(candidate_mask) > MAX_ITEM_COUNT >= len(fallback_items) > 0:  # the others all score 0
        candidate_mask = (columns < len(baseline.items)) | (fallback_scores > 0)
    return find_top_nodes(scenario._replace(candidate_mask=candidate_mask), create_score_function, REPLAY_K)
