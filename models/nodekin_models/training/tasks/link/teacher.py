"""A linear recommender that the network is distilled from, in addition to the real edges.

The real edges are so few that a vector for each node would memorize them. A teacher provides targets for any
set of input edges.
"""

from collections.abc import Sequence

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from nodekin_graph.adjacency import Links
from nodekin_graph.arrays import BoolArray, FloatArray, IndexArray
from nodekin_graph.schema import Channel
from nodekin_models.data.svd import Spectrum
from nodekin_models.data.targets import select_distinct_neighbors

# A query's ridge penalty is BASE_PENALTY + LOW_DEGREE_PENALTY / (its input edge count) ** 2, in units of the
# smallest computed eigenvalue. The terms are multiplied by `Spectrum.shrinkage` and by its square root.
BASE_PENALTY = 1.0
LOW_DEGREE_PENALTY = 130.0
HUB_DEGREE = 1000  # a neighbor with at least this degree contributes only through the leading eigenvectors


class Teacher:
    """Ridge regression from a query's input neighbors to its others, G / (G + penalty), similar to EASE.

    G counts the walks of two steps. The filter changes only its large eigenvalues, so it equals the sparse G
    minus a correction in the leading eigenvectors. No dense item-by-item matrix is stored.
    """

    def __init__(self, spectrum: Spectrum, channel: Channel, input_slots: Sequence[int] = ()) -> None:
        """`input_slots` are those of the relations that `spectrum` merges, if it is not the channel's own."""
        self._candidate_side = spectrum.sources if channel.forward else spectrum.targets
        self._slots = list(input_slots) or [channel.slot]
        self._shrinkage = spectrum.shrinkage
        self._eigenvalues = (spectrum.values / spectrum.values[-1]) ** 2
        self._eigenvalue_scale = spectrum.values[-1] ** 2 / len(self._candidate_side.scales)

    def compute_scores(
        self, input_links: Links, query_count: int, candidates: IndexArray, column_scales: FloatArray
    ) -> Tensor:
        """Returns non-negative scores [queries, candidates], with each column multiplied by its scale."""
        matrix, scales, vectors = self._candidate_side
        input_links = input_links.select(np.isin(input_links.slots, self._slots))
        destinations, neighbors = select_distinct_neighbors(input_links, self._slots[0])[:2]
        input_counts = np.maximum(np.bincount(destinations, minlength=query_count), 1)[:, None].astype(
            np.float32
        )
        penalties = (
            BASE_PENALTY * self._shrinkage + LOW_DEGREE_PENALTY * self._shrinkage**0.5 / input_counts**2
        )
        filtered_eigenvalues = self._eigenvalues * (1 + penalties) / (self._eigenvalues + penalties)
        is_hub = matrix.indptr[neighbors + 1] - matrix.indptr[neighbors] >= HUB_DEGREE

        def build_sum_matrix(link_mask: BoolArray) -> scipy.sparse.csr_array:
            """Returns the matrix [queries, selected links] that sums each query's scaled neighbors."""
            link_count = np.count_nonzero(link_mask)
            coordinates = destinations[link_mask], np.arange(link_count)
            return scipy.sparse.csr_array(
                (scales[neighbors[link_mask]], coordinates), (query_count, link_count)
            )

        hub_sums, regular_sums = build_sum_matrix(is_hub), build_sum_matrix(~is_hub)
        hub_neighbors, regular_neighbors = neighbors[is_hub], neighbors[~is_hub]
        coefficients = hub_sums @ vectors[hub_neighbors].astype(np.float32) * filtered_eigenvalues
        coefficients += (
            regular_sums
            @ vectors[regular_neighbors].astype(np.float32)
            * (filtered_eigenvalues - self._eigenvalues)
        )
        walk_counts = (matrix[candidates] @ (regular_sums @ matrix[regular_neighbors]).T).tocoo()
        # The product uses torch, because numpy's BLAS threads would busy-wait in competition with torch's.
        candidate_vectors = torch.from_numpy(vectors[candidates]).float()
        scores = (
            torch.from_numpy((coefficients * self._eigenvalue_scale).astype(np.float32)) @ candidate_vectors.T
        )
        scores.numpy()[walk_counts.col, walk_counts.row] += walk_counts.data
        return scores.clamp_(min=0).mul_(torch.from_numpy(column_scales / scales[candidates]))
