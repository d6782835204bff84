"""Runs a model's ranker, and attributes its scores to the groups of features."""

import math
from pathlib import Path

import numpy as np

from nodekin_graph.arrays import FloatArray, split_range
from nodekin_graph.model.file_names import RANKER_FILE
from nodekin_graph.onnx_session import open_session
from nodekin_graph.ranking.features import FEATURE_COUNT, FEATURE_GROUPS

_ITEM_GROUPS = tuple(group for group in dict.fromkeys(FEATURE_GROUPS) if group != "query")
CONTRIBUTION_NAMES = (*_ITEM_GROUPS, "baseline")
_EXPLAINED_ROWS = 256  # at a time; each is scored once for every subset of the groups


class Ranker:
    """A session of a model's ranker.onnx."""

    def __init__(self, model_directory: Path) -> None:
        self._session = open_session((model_directory / RANKER_FILE).read_bytes())

    def compute_scores(self, features: FloatArray) -> FloatArray:
        """Returns the score of each row of `features`. It is a log-odds, up to a constant for each query."""
        scores: FloatArray = (
            self._session.run(None, {"features": features})[0] if len(features) else features[:, 0]
        )
        return scores

    def compute_contributions(self, features: FloatArray, baselines: FloatArray) -> FloatArray:
        """Returns [rows, CONTRIBUTION_NAMES]: each group's Shapley value, and then the baseline's score.

        A row of `baselines` replaces the features of an absent group. A row of the result sums to the score.
        """
        group_count = len(_ITEM_GROUPS)
        is_member = (np.arange(1 << group_count)[:, None] >> np.arange(group_count) & 1).astype(np.bool_)
        is_present = is_member @ (np.array(_ITEM_GROUPS)[:, None] == np.array(FEATURE_GROUPS))
        # A subset of n other groups precedes a group in this fraction of all orders.
        shares = np.array([1 / (group_count * math.comb(group_count - 1, n)) for n in range(group_count)])
        other_counts = is_member.sum(axis=1, keepdims=True) - is_member
        weights = np.column_stack([np.where(is_member, 1, -1) * shares[other_counts], ~is_member.any(axis=1)])
        contributions = np.empty((len(features), len(CONTRIBUTION_NAMES)), np.float32)
        for start, stop in split_range(0, len(features), _EXPLAINED_ROWS):
            rows = np.where(is_present, features[start:stop, None], baselines[start:stop, None])
            contributions[start:stop] = (
                self.compute_scores(rows.reshape(-1, FEATURE_COUNT)).reshape(stop - start, -1) @ weights
            )
        return contributions
