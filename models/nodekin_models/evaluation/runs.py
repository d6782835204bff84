"""Collects the ranking metrics of several seeds, and aggregates them to scores."""

from collections import defaultdict
from typing import Any

import numpy as np

from nodekin_models.data.splits import Scenario
from nodekin_models.evaluation.result import EvaluationResult, ScenarioScores, Score
from nodekin_models.metrics.ranking import RankingMetrics

MAX_RANDOM_RECALL = 0.1  # if a random ranking has a higher recall, the catalog is reported as too small

type RunMetrics = dict[tuple[str, str], RankingMetrics]  # by method and scenario name


class RankingRuns:
    """The metrics at cutoff `k` of each method in each scenario, with one entry for each seed."""

    def __init__(self, k: int) -> None:
        self.k = k
        self.candidate_counts: dict[str, int] = {}  # by scenario name
        self._metrics: dict[str, dict[str, list[RankingMetrics]]] = defaultdict(lambda: defaultdict(list))

    def add_metrics(self, candidate_counts: dict[str, int], metrics: RunMetrics) -> None:
        """Adds the results of one seed. `candidate_counts` has the scenario names in display order."""
        self.candidate_counts |= candidate_counts
        for (method, scenario_name), scenario_metrics in metrics.items():
            self._metrics[scenario_name][method].append(scenario_metrics)

    def add_scenario_metrics(self, scenarios: list[Scenario], metrics: RunMetrics) -> None:
        """Calls `add_metrics` with the candidate counts of `scenarios`."""
        candidate_counts = {
            scenario.name: int(np.count_nonzero(scenario.candidate_mask)) for scenario in scenarios
        }
        self.add_metrics(candidate_counts, metrics)

    def aggregate_scores(self) -> ScenarioScores:
        """Returns the mean and the standard deviation of each metric that is defined for every seed."""
        return {
            name: {method: _aggregate_metrics(runs) for method, runs in self._metrics[name].items()}
            for name in self.candidate_counts
        }

    def to_result(self, model_id: str, protocol: str, seed_count: int) -> EvaluationResult:
        """Returns an `EvaluationResult` with the aggregated scores and the catalog notes."""
        scores, notes = self.aggregate_scores(), self.list_catalog_notes()
        return EvaluationResult(model_id, {}, protocol, self.k, seed_count, scores, notes=notes)

    def list_catalog_notes(self) -> list[str]:
        """Returns a warning for each group of scenarios with too few candidates for `k`."""
        names_by_count = defaultdict(list)
        for name, candidate_count in self.candidate_counts.items():
            if self.k > MAX_RANDOM_RECALL * candidate_count:
                names_by_count[candidate_count].append(name)
        return [
            f"{candidate_count:,} candidates are too few for k={self.k} to separate the methods: "
            f"a random ranking has a recall of about {min(1, self.k / candidate_count):.2f} "
            f"({'; '.join(scenario_names)})."
            for candidate_count, scenario_names in names_by_count.items()
        ]


def _aggregate_metrics(seed_metrics: list[RankingMetrics]) -> dict[str, Score]:
    columns: dict[str, Any] = dict(zip(RankingMetrics._fields, zip(*seed_metrics)))
    return {name: Score.from_values(values) for name, values in columns.items() if None not in values}
