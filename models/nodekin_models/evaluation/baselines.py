"""The baseline recommenders. Each `fit_*` function yields one scorer for each hyperparameter setting."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch.nn import functional

from nodekin_graph.adjacency import Links, get_links
from nodekin_graph.arrays import IndexArray
from nodekin_models.data.inputs import Inputs
from nodekin_models.data.splits import GraphSplit, Scenario
from nodekin_models.data.targets import (
    estimate_target_rates,
    get_channel_links,
    get_parallel_slots,
    select_distinct_neighbors,
)
from nodekin_models.evaluation import item_models
from nodekin_models.evaluation.item_models import MAX_ITEM_COUNT, ItemModel
from nodekin_models.metrics.ranking import ScoreFunction, Scorer


class Interactions:
    """The main channel of a split as a binary sparse matrix of query nodes by the most popular items.

    With a target relation, the matrix also has the relations between the same types. `popularity` counts only
    the target relation, and linear scorers weight each item by its `estimate_target_rates`.
    """

    def __init__(self, split: GraphSplit, inputs: Inputs) -> None:
        self.split = split
        self.inputs = inputs
        channel = split.channel
        self._input_slots = (
            get_parallel_slots(split.graph.schema, channel) if split.has_target else [channel.slot]
        )
        query_nodes = np.flatnonzero(split.get_type_mask(channel.destination) & (split.adjacency.lengths > 0))
        row_count = len(query_nodes)
        matrix = self.to_matrix(get_links(split.adjacency, query_nodes), row_count)
        input_counts = np.bincount(matrix.indices, minlength=split.graph.count)
        _, target_items = get_channel_links(split.graph, channel)
        self.popularity = np.bincount(target_items, minlength=split.graph.count).astype(np.float32)
        self._target_rates = estimate_target_rates(split.graph, channel) if split.has_target else None
        if channel.destination == channel.neighbor:
            # Each node counts as one of its items, so that direct neighbors co-occur with it.
            self_links = Links.create_unweighted(np.arange(row_count), query_nodes)
            self_links.slots[:] = channel.slot
            matrix = matrix.maximum(self.to_matrix(self_links, row_count))
        item_count = min(MAX_ITEM_COUNT, np.count_nonzero(input_counts))
        self.items = np.argsort(-input_counts, kind="stable")[:item_count]
        self.matrix = matrix[:, self.items]

    def to_matrix(self, links: Links, row_count: int) -> Any:
        """Returns a binary CSR matrix [row_count, nodes] of the links in the input relations."""
        links = links.select(np.isin(links.slots, self._input_slots))
        links = select_distinct_neighbors(links, self.split.channel.slot)
        ones = np.ones(len(links.destinations), np.float32)
        shape = (row_count, self.split.graph.count)
        return scipy.sparse.csr_array((ones, (links.destinations, links.neighbors)), shape)

    def create_linear_scorer(self, model: ItemModel) -> Scorer:
        """Returns a scorer that applies `model` to each query's input items. Popularity breaks ties."""

        def create_score_function(scenario: Scenario, candidates: IndexArray) -> ScoreFunction:
            contexts = self.to_matrix(scenario.context, len(scenario.query_nodes))[:, self.items]
            # The nodes outside `items` get a column of zeros.
            item_indices = np.full(len(scenario.candidate_mask), len(self.items))
            item_indices[self.items] = np.arange(len(self.items))
            columns = torch.from_numpy(item_indices[candidates])
            max_popularity = max(float(self.popularity.max()), 1)
            tie_breakers = torch.from_numpy(self.popularity[candidates] * (1e-7 / max_popularity))
            target_rates = (
                1 if self._target_rates is None else torch.from_numpy(self._target_rates[candidates])
            )

            def compute_scores(start: int, stop: int) -> Tensor:
                scores = torch.from_numpy(model(contexts[start:stop]))
                return functional.pad(scores, (0, 1))[:, columns] * target_rates + tie_breakers

            return compute_scores

        return create_score_function


def fit_popularity(interactions: Interactions, settings: Sequence[None]) -> Iterator[Scorer]:
    """Yields the scorer that ranks candidates by their number of edges."""

    def create_score_function(scenario: Scenario, candidates: IndexArray) -> ScoreFunction:
        scores = torch.from_numpy(interactions.popularity[candidates])
        return lambda start, stop: scores.repeat(stop - start, 1)

    yield create_score_function


def fit_item_knn(interactions: Interactions, settings: Sequence[tuple[float, int]]) -> Iterator[Scorer]:
    """Yields the scorers of `item_models.fit_item_knn`."""
    return map(interactions.create_linear_scorer, item_models.fit_item_knn(interactions.matrix, settings))


def fit_ease(interactions: Interactions, settings: Sequence[float]) -> Iterator[Scorer]:
    """Yields the scorers of `item_models.fit_ease`."""
    return map(interactions.create_linear_scorer, item_models.fit_ease(interactions.matrix, settings))


def fit_content(interactions: Interactions, settings: Sequence[tuple[bool, float]]) -> Iterator[Scorer]:
    """Yields scorers by the cosine similarity of a candidate's features to the mean of the input items'.

    A setting is (whether to center the features, the weight of the query node's features in that mean). The
    weight applies only if queries and items have the same type.
    """
    channel, inputs = interactions.split.channel, interactions.inputs
    items = np.flatnonzero(interactions.split.get_type_mask(channel.neighbor))
    mean_features = inputs.get_dense_rows(items[:: max(1, len(items) // 10_000)]).mean(axis=0)

    def get_unit_features(nodes: IndexArray, is_centered: bool) -> Tensor:
        features = inputs.get_dense_rows(nodes)
        if is_centered:
            features -= mean_features
        return functional.normalize(torch.from_numpy(features)[:, inputs.type_width :])

    def create_score_function(
        is_centered: bool, self_weight: float, scenario: Scenario, candidates: IndexArray
    ) -> ScoreFunction:
        contexts = interactions.to_matrix(scenario.context, len(scenario.query_nodes))
        input_items = np.unique(contexts.indices)
        feature_sums = contexts[:, input_items] @ get_unit_features(input_items, is_centered).numpy()
        profiles = functional.normalize(torch.from_numpy(feature_sums))
        if channel.destination == channel.neighbor:
            profiles = profiles.lerp(get_unit_features(scenario.query_nodes, is_centered), self_weight)
        candidate_features = get_unit_features(candidates, is_centered)
        return lambda start, stop: profiles[start:stop] @ candidate_features.T

    for is_centered, self_weight in settings:
        yield partial(create_score_function, is_centered, self_weight)


class Baseline(NamedTuple):
    """A baseline with its hyperparameter grid."""

    fit: Callable[[Interactions, Sequence[Any]], Iterator[Scorer]]
    settings: Sequence[Any]
    quick_settings: Sequence[Any]  # the subset that is most often best; the first one is the default
    needs_edges: bool = True


BASELINES = {
    "popularity": Baseline(fit_popularity, [None], [None]),
    "item-kNN": Baseline(fit_item_knn, list(product((0.5, 0.25, 0.0), (50, 500))), [(0.25, 500), (0.0, 50)]),
    "EASE": Baseline(fit_ease, (15.0, 60.0, 250.0, 1000.0, 4000.0), (250.0, 60.0, 1000.0)),
    "content": Baseline(
        fit_content, list(product((False, True), (0.0, 0.4, 0.8))), [(True, 0.4)], needs_edges=False
    ),
}
