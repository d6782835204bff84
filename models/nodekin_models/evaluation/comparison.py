"""Tunes the baselines, and runs them on ranking scenarios."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nodekin_models.data.inputs import Inputs
from nodekin_models.data.splits import Scenario
from nodekin_models.evaluation.baselines import BASELINES, Baseline, Interactions
from nodekin_models.metrics.ranking import RankingMetrics, compute_ranking_metrics
from nodekin_models.metrics.scoring import group_by_split

MAX_CONTENT_VALUES = 1 << 28  # the content baseline holds all candidates' features in memory at once


class BaselineResult(NamedTuple):
    """The metrics of a baseline in one scenario, and the setting that produced them."""

    metrics: RankingMetrics
    setting: Any


type BaselineResults = dict[tuple[str, str], BaselineResult]  # by baseline name and scenario name


def tune_baselines(inputs: Inputs, scenarios: list[Scenario], quick: bool = False) -> BaselineResults:
    """Returns each baseline's highest-recall result in each scenario. `quick` tries fewer settings."""

    def get_settings(baseline_name: str, scenario_name: str) -> Sequence[Any]:
        baseline = BASELINES[baseline_name]
        return baseline.quick_settings if quick else baseline.settings

    return _search_settings(inputs, scenarios, get_settings)


def run_tuned_baselines(
    inputs: Inputs, scenarios: list[Scenario], tuned_results: BaselineResults
) -> BaselineResults:
    """Runs each baseline with its setting in `tuned_results`, or its default if a scenario has none."""

    def get_settings(baseline_name: str, scenario_name: str) -> Sequence[Any]:
        result = tuned_results.get((baseline_name, scenario_name))
        return [result.setting if result else BASELINES[baseline_name].quick_settings[0]]

    return _search_settings(inputs, scenarios, get_settings)


def _search_settings(
    inputs: Inputs, scenarios: list[Scenario], get_settings: Callable[[str, str], Sequence[Any]]
) -> BaselineResults:
    """Returns the best result among the settings that `get_settings` lists for a baseline and a scenario."""
    results: BaselineResults = {}
    for split, split_scenarios in group_by_split(scenarios).items():
        interactions = Interactions(split, inputs)
        for baseline_name, baseline in BASELINES.items():
            grids = [
                (scenario, get_settings(baseline_name, scenario.name))
                for scenario in split_scenarios
                if _can_rank(baseline, interactions, scenario)
            ]
            # Fitting is expensive, so each setting is fitted once for all the scenarios that need it.
            settings = [setting for setting in baseline.settings if any(setting in grid for _, grid in grids)]
            for setting, scorer in zip(settings, baseline.fit(interactions, settings)):
                for scenario in (scenario for scenario, grid in grids if setting in grid):
                    metrics = compute_ranking_metrics(scenario, scorer)
                    best_result = results.get((baseline_name, scenario.name))
                    if best_result is None or metrics.recall > best_result.metrics.recall:
                        results[baseline_name, scenario.name] = BaselineResult(metrics, setting)
    return results


def _can_rank(baseline: Baseline, interactions: Interactions, scenario: Scenario) -> bool:
    if baseline.needs_edges:
        return bool(np.any(interactions.popularity[scenario.candidate_mask]))
    if np.count_nonzero(scenario.candidate_mask) * interactions.inputs.width > MAX_CONTENT_VALUES:
        return False
    item_type = interactions.split.graph.schema.node_types[interactions.split.channel.neighbor]
    return any(column.feature for column in item_type.columns)
