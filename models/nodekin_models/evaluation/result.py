"""The typed result of an evaluation. Importing this module does not import torch."""

import json
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

MODEL_METHOD = "model"  # the evaluated model as it is served by default, with its ranker
EMBEDDING_METHOD = "embedding only"  # the same model with `rerank=False`; every other method is a baseline
# A metric's table gets this extra column: its title, and the metric with the same value for every method.
_REFERENCE_COLUMNS = {"new_shown": ("ground truth", "new_wanted")}
_JSON_KEYS = {"model_id": "model", "protocol": "how", "seed_count": "seeds", "scenarios": "trials"}


class Score(Struct, frozen=True):
    """The mean and the standard deviation of a metric over the seeds."""

    mean: float
    std: float

    @classmethod
    def from_values(cls, values: Sequence[float]) -> Score:
        """Summarizes one value for each seed, with the population standard deviation."""
        return cls(statistics.fmean(values), statistics.pstdev(values))


ScenarioScores = dict[str, dict[str, dict[str, Score]]]  # by scenario, method and metric


class ReplaySummary(Struct, frozen=True, rename={"protocol": "how", "scenario_names": "trials"}):
    """Describes the scenarios that replay the end of an event log, which have their own cutoff `k`."""

    protocol: str
    k: int
    scenario_names: list[str]


class Section(NamedTuple):
    """The scenarios that have the same protocol and the same cutoff."""

    protocol: str
    k: int | None
    scenarios: ScenarioScores


class ScoreTable(NamedTuple):
    """One metric, with a row for each scenario that has it and a column for each method."""

    columns: list[str]
    rows: dict[str, list[Score | None]]
    has_reference: bool  # whether the last column holds the value that the methods should be close to

    @classmethod
    def from_scenarios(cls, scenarios: ScenarioScores, metric: str) -> ScoreTable:
        """Returns the table of `metric`, which has no rows if no scenario has that metric."""
        methods = list(dict.fromkeys(method for scores in scenarios.values() for method in scores))
        columns = {method: (method, metric) for method in methods}
        if methods and metric in _REFERENCE_COLUMNS:
            title, reference_metric = _REFERENCE_COLUMNS[metric]
            columns[title] = (methods[0], reference_metric)
        rows = {
            scenario: [scores.get(method, {}).get(key) for method, key in columns.values()]
            for scenario, scores in scenarios.items()
            if metric in scores[methods[0]]
        }
        return cls(list(columns), rows, metric in _REFERENCE_COLUMNS)


def select_baseline_recalls(scores_by_method: dict[str, dict[str, Score]]) -> dict[str, float]:
    """Returns the mean recall of each baseline in one scenario."""
    return {
        method: scores["recall"].mean
        for method, scores in scores_by_method.items()
        if method not in (MODEL_METHOD, EMBEDDING_METHOD)
    }


class EvaluationResult(Struct, frozen=True, omit_defaults=True, rename=_JSON_KEYS):
    """The scores of a model: `labels` if it was evaluated on labels, and otherwise `scenarios`.

    Attributes:
        labels: The number of test "nodes" or "graphs", and "accuracy", "micro_f1" and "macro_f1".
        protocol: States whether the model itself was evaluated, or models retrained with its recipe.
        k: The cutoff of the ranking metrics outside the replay. It is None for labels and temporal models.
        scenarios: A `Score` by scenario, method and metric. The first method is the model.
        replay: The protocol, the cutoff and the scenario names of the replay, if there was one.
        notes: Sentences on what limits the comparison, such as a catalog that is too small.
    """

    model_id: str
    labels: dict[str, int | float] = {}
    protocol: str = ""
    k: int | None = None
    seed_count: int = 0
    scenarios: ScenarioScores = {}
    replay: ReplaySummary | None = None
    notes: list[str] = []

    def list_sections(self) -> list[Section]:
        """Returns the scenarios outside the replay and those of the replay, omitting an empty group."""
        scenarios, replay_sections = dict(self.scenarios), []
        if replay := self.replay:
            replay_scenarios = {
                name: scenarios.pop(name) for name in replay.scenario_names if name in scenarios
            }
            replay_sections.append(Section(replay.protocol, replay.k, replay_scenarios))
        sections = [Section(self.protocol, self.k, scenarios), *replay_sections]
        return [section for section in sections if section.scenarios]

    def to_records(self) -> list[dict[str, Any]]:
        """Returns `scenarios` as DataFrame rows, with the keys scenario, method, metric, mean and std."""
        return [
            {"scenario": scenario, "method": method, "metric": metric, "mean": score.mean, "std": score.std}
            for scenario, scores_by_method in self.scenarios.items()
            for method, scores in scores_by_method.items()
            for metric, score in scores.items()
        ]

    def to_json(self) -> str:
        """Returns the text that `nodekin evaluate --json` prints."""
        return json.dumps(msgspec.to_builtins(self), indent=1)
