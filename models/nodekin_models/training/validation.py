"""The validation result of a training run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from nodekin_models.data.inputs import Inputs
from nodekin_models.data.splits import Scenario
from nodekin_models.metrics.ranking import RankingMetrics


class RankingValidation(NamedTuple):
    """The validation scenarios of a link model, with the data that baselines need to run on them."""

    inputs: Inputs
    scenarios: list[Scenario]
    model_metrics: dict[str, RankingMetrics]  # by scenario name


@dataclass(frozen=True)
class ValidationResult:
    """The validation of the epoch whose weights were kept.

    It does not reference the network, so the network's memory can be freed before the baselines run.

    Attributes:
        score_name: The name of the metric that selects the epoch, or "" if the task has no validation.
        metrics: That metric under the key "score", and the task's other metrics. Empty if no validation ran.
        description: One line for display with the metrics, or with the reason that there are none. It is ""
            if the task has no validation.
        ranking: The validation scenarios with the embedding's metrics, if the task ranks nodes.
    """

    score_name: str
    metrics: Mapping[str, float]
    description: str
    ranking: RankingValidation | None = None

    def __str__(self) -> str:
        return self.description
