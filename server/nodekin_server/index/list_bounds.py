"""Estimates the best score in each inverted list, so that each query probes only the lists that it needs.

A list's bound is the mean of its vectors' scores plus `confidence` standard deviations. A fixed number of
probes reaches the target recall only on average, and misses it for queries unlike the tuning queries.
"""

import numpy as np

from nodekin_graph.arrays import Array, FloatArray, IndexArray, jit, jit_nogil
from nodekin_graph.similarity import Metric
from nodekin_server.index.rescore import SCORE_TOLERANCE

DEFAULT_CONFIDENCE = 4.0
MAX_SCORES: dict[Metric, float] = {"dot": np.inf, "cosine": 1.0, "l2": 0.0}


class ListStatistics:
    """Running moments of the centered vectors in each list.

    All lists share the shape of one covariance matrix, which each scales by its total variance.
    """

    def __init__(self, list_count: int, center: FloatArray, metric: Metric) -> None:
        self._center = center
        self._metric = metric
        dim = len(center)
        self._means = np.zeros((list_count, dim), np.float32)
        # By list: the count, and the sums of |x|, |x|^2, |x - mean|^2 and |x - mean|^4.
        self._sums = np.zeros((list_count, 5))
        # By list: |mean|^2 (-1 if the list is empty), the total variance, and the radial variance.
        self._moments = np.full((list_count, 3), -1, np.float32)
        self._scatter = np.zeros((dim, dim))
        self._covariance = np.zeros((dim, dim), np.float32)
        self._mean_eigenvalue = 0.0

    def add_vectors(self, vectors: FloatArray, list_indexes: IndexArray) -> None:
        """Adds centered vectors to their lists. No search may be running."""
        changed_lists, group_indexes = np.unique(list_indexes, return_inverse=True)
        means, residuals = _add_to_lists(vectors, group_indexes, changed_lists, self._means, self._sums)
        mean_norms, mean_squared_norms, second_moments, fourth_moments = (
            self._sums[changed_lists, 1:].T / self._sums[changed_lists, 0]
        )
        centroid_squared_norms = np.vecdot(means, means)
        variances = np.maximum(mean_squared_norms - centroid_squared_norms, 0)
        if self._metric == "dot":
            radial_variances = mean_squared_norms - mean_norms**2
        else:
            radial_variances = (fourth_moments - second_moments**2) / 4
        self._moments[changed_lists] = np.column_stack(
            [centroid_squared_norms, variances, np.maximum(radial_variances, 0)]
        )
        residuals /= np.sqrt(np.maximum(variances, 1e-12 * mean_squared_norms + 1e-300))[group_indexes, None]
        _add_outer_products(residuals.astype(np.float32), self._scatter)
        self._covariance = (self._scatter / max(np.trace(self._scatter), 1e-300)).astype(np.float32)
        self._mean_eigenvalue = float(np.square(self._covariance).sum())

    def update_bounds(self, queries: FloatArray, confidence: float, bounds: FloatArray) -> None:
        """Sets `bounds` [queries, lists] to the maximum of itself and these lists' score bounds."""
        if self._metric == "dot":
            _update_dot_bounds(
                queries, self._center, self._means, self._moments, self._covariance, confidence, bounds
            )
        else:
            is_cosine = self._metric == "cosine"
            _update_distance_bounds(
                queries, self._means, self._moments, self._mean_eigenvalue, confidence, is_cosine, bounds
            )


@jit_nogil
def _add_to_lists(
    vectors: FloatArray,
    group_indexes: IndexArray,
    changed_lists: IndexArray,
    list_means: FloatArray,
    sums: Array,
) -> tuple[Array, Array]:
    """Adds vector i to the mean and the sums of list `changed_lists[group_indexes[i]]`.

    Returns, as float64, the new mean of each changed list, and each vector's difference from its mean.
    """
    dim = vectors.shape[1]
    means, residuals = np.empty((len(changed_lists), dim)), np.empty(vectors.shape)
    for group_index, list_index in enumerate(changed_lists):
        for column in range(dim):
            means[group_index, column] = list_means[list_index, column] * sums[list_index, 0]
    for row, group_index in enumerate(group_indexes):
        sums[changed_lists[group_index], 0] += 1
        for column in range(dim):
            means[group_index, column] += vectors[row, column]
    for group_index, list_index in enumerate(changed_lists):
        for column in range(dim):
            means[group_index, column] /= sums[list_index, 0]
            list_means[list_index, column] = means[group_index, column]
    for row, group_index in enumerate(group_indexes):
        squared_norm = squared_residual = 0.0
        for column in range(dim):
            value = np.float64(vectors[row, column])
            residuals[row, column] = value - means[group_index, column]
            squared_norm += value * value
            squared_residual += residuals[row, column] ** 2
        for column, term in enumerate(
            (np.sqrt(squared_norm), squared_norm, squared_residual, squared_residual**2)
        ):
            sums[changed_lists[group_index], column + 1] += term
    return means, residuals


@jit_nogil
def _add_outer_products(rows: FloatArray, scatter: Array) -> None:
    """Adds `rows.T @ rows` to `scatter`. BLAS would wait for its other threads while searches are blocked."""
    columns = np.ascontiguousarray(rows.T)
    for row_index in range(len(columns)):
        for column_index in range(row_index + 1):
            dot_product = _multiply_row(columns, row_index, columns[column_index])
            scatter[row_index, column_index] += dot_product
            scatter[column_index, row_index] = scatter[row_index, column_index]


@jit_nogil
def _multiply_row(matrix: FloatArray, row: int, vector: FloatArray) -> np.float32:
    dot_product = np.float32(0)
    for column in range(len(vector)):
        dot_product += matrix[row, column] * vector[column]
    return dot_product


@jit_nogil
def _update_dot_bounds(
    queries: FloatArray,
    center: FloatArray,
    means: FloatArray,
    moments: FloatArray,
    covariance: FloatArray,
    confidence: float,
    bounds: FloatArray,
) -> None:
    """Updates `bounds` for dot products.

    The variance has a separate term along the list's mean, because the vectors vary most in norm.
    """
    for query_index in range(len(queries)):
        query = queries[query_index]
        center_score = _multiply_row(queries, query_index, center)
        unit_variance = 0.0
        for row in range(len(query)):
            unit_variance += float(query[row]) * float(_multiply_row(covariance, row, query))
        for row in range(len(means)):
            if moments[row, 0] >= 0:
                mean_score = float(_multiply_row(means, row, query))
                variance = max(unit_variance, 0.0) * moments[row, 1]
                variance += mean_score * mean_score / (moments[row, 0] + 1e-30) * moments[row, 2]
                bound = center_score + mean_score + confidence * np.sqrt(variance)
                bounds[query_index, row] = max(bounds[query_index, row], bound)


@jit_nogil
def _update_distance_bounds(
    queries: FloatArray,
    means: FloatArray,
    moments: FloatArray,
    eigenvalue: float,
    confidence: float,
    is_cosine: bool,
    bounds: FloatArray,
) -> None:
    """Updates `bounds` for centered queries: bounds -distance^2 / 2, then converts that to a score."""
    for query_index in range(len(queries)):
        query = queries[query_index]
        query_squared_norm = _multiply_row(queries, query_index, query)
        for list_index in range(len(means)):
            if moments[list_index, 0] >= 0:
                squared_distance = max(
                    query_squared_norm
                    - 2.0 * _multiply_row(means, list_index, query)
                    + moments[list_index, 0],
                    0.0,
                )
                standard_deviation = np.sqrt(
                    squared_distance * eigenvalue * moments[list_index, 1] + moments[list_index, 2]
                )
                bound = confidence * standard_deviation - (squared_distance + moments[list_index, 1]) / 2
                # Above zero the value is not a possible score, but it still orders the lists.
                bound = 1 + bound if is_cosine else np.sign(bound) * np.sqrt(2 * abs(bound))
                bounds[query_index, list_index] = max(bounds[query_index, list_index], bound)


@jit
def select_best_lists(bounds: FloatArray, probe_count: int) -> IndexArray:
    """Returns [queries, probe_count]: the lists with the highest bounds, padded with -1."""
    list_indexes = np.full((len(bounds), probe_count), -1, np.int64)
    top_bounds = np.empty(probe_count, np.float32)  # in descending order, maintained by insertion
    for query_index in range(len(bounds)):
        top_bounds[:] = -np.inf
        for list_index, bound in enumerate(bounds[query_index]):
            position = probe_count
            while position and top_bounds[position - 1] < bound:
                if position < probe_count:
                    top_bounds[position] = top_bounds[position - 1]
                    list_indexes[query_index, position] = list_indexes[query_index, position - 1]
                position -= 1
            if position < probe_count:
                top_bounds[position] = bound
                list_indexes[query_index, position] = list_index
    return list_indexes


@jit
def count_required_lists(bounds: FloatArray, scores: FloatArray, max_score: float) -> IndexArray:
    """Returns the number of lists whose bound exceeds each query's k-th score. `scores` is [queries, k].

    No vector can score above `max_score`, even if its list's bound is higher.
    """
    list_counts = np.zeros(len(bounds), np.int64)
    for query_index in range(len(bounds)):
        threshold = scores[query_index, -1]
        threshold *= np.float32(1 + SCORE_TOLERANCE * np.sign(threshold))  # a tie needs no further search
        if threshold < max_score:
            for bound in bounds[query_index]:
                list_counts[query_index] += bound > threshold
    return list_counts
