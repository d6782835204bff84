"""The collaborative filtering models behind the baselines.

Each `fit_*` function takes a sparse matrix [query nodes, items], and yields a model for each of its settings.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
import torch

from nodekin_graph.arrays import FloatArray

# These models hold a dense matrix over the most popular items, and the others are ranked by popularity.
MAX_ITEM_COUNT = 10_000
ALS_FACTOR_COUNT = 64
ALS_ITERATION_COUNT = 10

type SparseMatrix = Any  # a float32 CSR array
type ItemModel = Callable[[SparseMatrix], FloatArray]  # from input weights to scores, both [queries, items]


def fit_item_knn(matrix: SparseMatrix, settings: Sequence[tuple[float, int]]) -> Iterator[ItemModel]:
    """Yields models that score an item by its summed cosine similarity to the input items.

    A setting is (popularity exponent, neighbor count). An exponent below 0.5 favors popular items.
    """
    gram_matrix = _compute_gram_matrix(matrix)
    item_counts = gram_matrix.diagonal().clone()
    gram_matrix.fill_diagonal_(0)
    for exponent, neighbor_count in settings:
        nearest_items = (gram_matrix * item_counts**-exponent).topk(
            min(neighbor_count, len(gram_matrix)), sorted=False
        )
        values = (nearest_items.values * item_counts[:, None] ** -0.5).numpy()
        offsets = np.arange(len(gram_matrix) + 1) * values.shape[1]
        weights = scipy.sparse.csr_array(
            (values.ravel(), nearest_items.indices.numpy().ravel(), offsets), gram_matrix.shape
        )
        yield partial(_score_by_sparse_weights, weights)


def fit_ease(matrix: SparseMatrix, penalties: Sequence[float]) -> Iterator[ItemModel]:
    """Yields EASE models (Steck 2019): x - x P / diag(P), where P = (X'X + penalty I)^-1.

    With fewer rows than items, XX' + penalty I = LL' is factorized instead. By the Woodbury identity, P is
    then proportional to I - Z'Z with Z = L^-1 X, and no [items, items] matrix is needed.
    """
    is_wide = matrix.shape[0] < matrix.shape[1]
    gram_matrix = _compute_gram_matrix(matrix.T if is_wide else matrix)
    for penalty in penalties:
        factor = gram_matrix.clone()
        factor.diagonal().add_(penalty)
        factor = torch.linalg.cholesky(factor)
        if is_wide:
            factor = torch.linalg.solve_triangular(factor, torch.from_numpy(matrix.toarray()), upper=False)
            yield partial(_score_by_factor, factor.T.contiguous().numpy(), factor.square().sum(0).numpy())
        else:
            factor = torch.cholesky_inverse(factor).T  # it is symmetric, and its transpose is contiguous
            weights = factor.div_(-factor.diagonal().clone()).fill_diagonal_(0).contiguous().numpy()
            yield partial(_score_by_dense_weights, weights)


def fit_als(matrix: SparseMatrix, settings: Sequence[tuple[float, float]]) -> Iterator[ItemModel]:
    """Yields `implicit`'s ALS models (Hu, Koren and Volinsky 2008). A setting is (confidence, penalty)."""
    from implicit.cpu.als import AlternatingLeastSquares

    def to_confidences(weights: SparseMatrix, confidence: float) -> SparseMatrix:
        confidences = scipy.sparse.csr_matrix(weights * np.float32(confidence))
        confidences.data += 1
        return confidences

    def compute_scores(model: Any, confidence: float, query_matrix: SparseMatrix) -> FloatArray:
        factors = model.recalculate_user(
            np.arange(query_matrix.shape[0]), to_confidences(query_matrix, confidence)
        )
        return np.asarray(factors @ model.item_factors.T)

    for confidence, penalty in settings:
        with warnings.catch_warnings(action="ignore"):  # it recommends a single BLAS thread
            model = AlternatingLeastSquares(
                ALS_FACTOR_COUNT, penalty, iterations=ALS_ITERATION_COUNT, num_threads=1, random_state=0
            )
        model.fit(to_confidences(matrix, confidence), show_progress=False)
        yield partial(compute_scores, model, confidence)


def _compute_gram_matrix(matrix: SparseMatrix) -> torch.Tensor:
    return torch.from_numpy((matrix.T @ matrix).toarray(order="C"))


def _score_by_sparse_weights(weights: SparseMatrix, query_matrix: SparseMatrix) -> FloatArray:
    return np.asarray((query_matrix @ weights).toarray())


def _score_by_dense_weights(weights: FloatArray, query_matrix: SparseMatrix) -> FloatArray:
    return np.asarray(query_matrix @ weights)


def _score_by_factor(factor: FloatArray, diagonal: FloatArray, query_matrix: SparseMatrix) -> FloatArray:
    """Returns the scores of EASE from `factor`, which is Z', and the `diagonal` of Z'Z."""
    return np.asarray(
        ((query_matrix @ factor) @ factor.T - query_matrix.toarray() * diagonal) / (1 - diagonal)
    )
