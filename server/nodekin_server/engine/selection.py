"""Greedy selection of hits under group limits, with maximal marginal relevance (Carbonell and Goldstein)."""

from typing import NamedTuple

import numpy as np

from nodekin_graph.adjacency import Adjacency
from nodekin_graph.arrays import Array, BoolArray, FloatArray, IndexArray, jit, jit_nogil

DIVERSITY_WINDOW = 30  # each hit is chosen from this many of the best remaining candidates
DIVERSITY_HISTORY = 100  # a candidate that enters the window is compared with this many of the latest hits
NEEDS_CANDIDATES = -1


class Selection(NamedTuple):
    """The state of one query's selection. The arrays that are indexed by candidate have equal lengths."""

    nodes: IndexArray  # by candidate
    scores: FloatArray  # by candidate
    groups: Adjacency  # by candidate, the groups to which it belongs
    capacities: IndexArray  # by group, how many more hits it may have
    is_selected: BoolArray  # by candidate
    selected: IndexArray  # the selected candidates in order, followed by unused space

    def select(
        self, queue: range, is_complete: bool, positions: range, embeddings: FloatArray, diversity: float
    ) -> int:
        """Fills `selected` at `positions` with candidates of `queue`, and returns the end position.

        If the result depends on candidates beyond a queue that is not complete, returns NEEDS_CANDIDATES.
        """
        state = (*self.groups[:3], self.capacities, self.is_selected)
        bounds = (queue.start, queue.stop, positions.start, positions.stop)
        return _select_candidates(
            self.nodes, self.scores, state, self.selected, bounds, is_complete, embeddings, diversity
        )


type _State = tuple[IndexArray, Array, Array, IndexArray, BoolArray]


@jit
def _is_eligible(state: _State, candidate: int) -> bool:
    starts, lengths, groups, capacities, is_selected = state
    is_eligible = not is_selected[candidate]
    for entry in range(starts[candidate], starts[candidate] + lengths[candidate]):
        is_eligible &= capacities[groups[entry]] > 0
    return is_eligible


@jit
def _mark_selected(state: _State, candidate: int) -> None:
    starts, lengths, groups, capacities, is_selected = state
    is_selected[candidate] = True
    for entry in range(starts[candidate], starts[candidate] + lengths[candidate]):
        capacities[groups[entry]] -= 1


@jit_nogil
def _compute_cosine(embeddings: FloatArray, first_node: int, second_node: int) -> float:
    product, first_square, second_square = np.float32(0), np.float32(0), np.float32(0)
    for i in range(embeddings.shape[1]):
        product += embeddings[first_node, i] * embeddings[second_node, i]
        first_square += embeddings[first_node, i] * embeddings[first_node, i]
        second_square += embeddings[second_node, i] * embeddings[second_node, i]
    return float(product / max(np.sqrt(first_square) * np.sqrt(second_square), np.float32(1e-30)))


@jit
def _find_best(scores: FloatArray, window: IndexArray, similarities: Array, diversity: float) -> int:
    """Returns the candidate with the best marginal relevance. The window's scores are scaled to [0, 1]."""
    score_range = max(scores[window[0]] - scores[window[-1]], 1e-30)
    best_candidate, best_value = window[0], -np.inf
    for position, candidate in enumerate(window):
        relevance = min(1.0, (scores[candidate] - scores[window[-1]]) / score_range)
        value = (1 - diversity) * relevance - diversity * similarities[position]
        if value > best_value:
            best_candidate, best_value = candidate, value
    return int(best_candidate)


@jit
def _select_candidates(
    nodes: IndexArray,
    scores: FloatArray,
    state: _State,
    selected: IndexArray,
    bounds: tuple[int, int, int, int],
    is_complete: bool,
    embeddings: FloatArray,
    diversity: float,
) -> int:
    next_candidate, queue_stop, first_position, stop_position = bounds
    window = np.empty(DIVERSITY_WINDOW if diversity > 0 else 1, np.int64)  # the best eligible candidates
    similarities = np.empty(len(window))  # of each one to its most similar hit
    history_length = DIVERSITY_HISTORY if diversity > 0 else 0
    window_size = 0
    for position in range(first_position, stop_position):
        previous_size, window_size = window_size, 0
        for index in range(previous_size):
            candidate = window[index]
            if _is_eligible(state, candidate):
                similarity = _compute_cosine(embeddings, nodes[candidate], nodes[selected[position - 1]])
                similarities[window_size] = max(similarities[index], similarity)
                window[window_size] = candidate
                window_size += 1
        while window_size < len(window) and next_candidate < queue_stop:
            if _is_eligible(state, next_candidate):
                window[window_size], similarities[window_size] = next_candidate, -1.0
                for hit in selected[max(0, position - history_length) : position]:
                    similarity = _compute_cosine(embeddings, nodes[next_candidate], nodes[hit])
                    similarities[window_size] = max(similarities[window_size], similarity)
                window_size += 1
            next_candidate += 1
        if window_size < len(window) and not is_complete:
            return NEEDS_CANDIDATES
        if not window_size:
            return position
        selected[position] = _find_best(scores, window[:window_size], similarities, diversity)
        _mark_selected(state, selected[position])
    return stop_position
