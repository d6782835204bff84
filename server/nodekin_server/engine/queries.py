"""The values that the stages of a recommendation exchange: queries and their hits."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nodekin_graph.adjacency import Adjacency, Links, build_request_adjacency, get_links
from nodekin_graph.arrays import Array, FloatArray, IndexArray
from nodekin_server.commands import Reasons


class RequestNeighbors(NamedTuple):
    """The stored neighbors that a request lists, in request order, including those below `min_weight`."""

    links: Links  # the destinations ascend
    times: Array  # float64, for each link; NaN where the request gives none


NO_NEIGHBORS = RequestNeighbors(Links.concatenate([]), np.empty(0))


class Queries(NamedTuple):
    """A batch of queries. Each array and each adjacency has one entry for each query."""

    vectors: FloatArray
    excluded: Adjacency  # the nodes that must not be hits
    stored_nodes: IndexArray  # the node to which a `Ref` refers, and -1 for any other query
    types: Array | None = None  # of the query nodes; vector queries have none
    request_neighbors: RequestNeighbors = NO_NEIGHBORS  # of all the request's rows; see `get_neighbors`
    request_rows: IndexArray | None = None  # the row of each query; None if query i is row i, for all rows
    time: float | None = None  # the request's query time
    among: Adjacency | None = None  # the only candidates
    negative_vectors: FloatArray | None = None  # the offsets subtracted for negative examples

    def select(self, rows: IndexArray) -> Queries:
        """Returns the queries at `rows`."""
        return Queries(
            self.vectors[rows],
            self.excluded.select(rows),
            self.stored_nodes[rows],
            None if self.types is None else self.types[rows],
            self.request_neighbors,
            rows if self.request_rows is None else self.request_rows[rows],
            self.time,
            self.among and self.among.select(rows),
            None if self.negative_vectors is None else self.negative_vectors[rows],
        )

    def get_neighbors(self) -> RequestNeighbors:
        """Returns the request's neighbors of these queries. The destinations index the queries."""
        if self.request_rows is None:
            return self.request_neighbors
        links, times = self.request_neighbors
        starts = np.searchsorted(links.destinations, self.request_rows)
        link_counts = np.searchsorted(links.destinations, self.request_rows, side="right") - starts
        destinations = np.arange(len(link_counts)).repeat(link_counts)
        link_indexes = (
            np.arange(len(destinations)) + (starts + link_counts - np.cumsum(link_counts))[destinations]
        )
        return RequestNeighbors(
            links.select(link_indexes)._replace(destinations=destinations), times[link_indexes]
        )

    def exclude_links(self, links: Links) -> Queries:
        """Returns the queries with each link's neighbor added to the exclusions of its destination."""
        query_count = len(self.vectors)
        all_links = Links.concatenate([get_links(self.excluded, np.arange(query_count)), links])
        return self._replace(excluded=build_request_adjacency(all_links, query_count))


class RankedHits(NamedTuple):
    """Scored nodes, in arrays of one shape: a flat list, or [queries, depth] with -1 after the last hit."""

    nodes: IndexArray
    scores: FloatArray
    reasons: Reasons | None = None  # set if the request has `explain`

    @classmethod
    def concatenate(cls, hit_batches: Sequence[RankedHits]) -> RankedHits:
        """Concatenates non-empty `hit_batches` along the first axis. A single batch is not copied."""
        if len(hit_batches) == 1:
            return hit_batches[0]
        nodes, scores, reasons = zip(*hit_batches)
        return cls(
            np.concatenate(nodes), np.concatenate(scores), reasons[0] and _concatenate_reasons(reasons)
        )

    def select(self, selection: Array | slice | int) -> RankedHits:
        """Returns the hits at `selection`, which indexes the arrays."""
        reasons = self.reasons and self.reasons.select(selection)
        return RankedHits(self.nodes[selection], self.scores[selection], reasons)


def _concatenate_reasons(reason_batches: Sequence[Reasons]) -> Reasons:
    """Concatenates `reason_batches` along the first axis. Their sources and features may differ."""
    source_names = tuple(dict.fromkeys(name for batch in reason_batches for name in batch.source_names))
    feature_names = tuple(dict.fromkeys(name for batch in reason_batches for name in batch.feature_names))
    sources, contributions = [], []
    for batch in reason_batches:
        sources.append(np.array(list(map(source_names.index, batch.source_names)), np.uint8)[batch.sources])
        contributions.append(np.full((*batch.sources.shape, len(feature_names)), np.nan, np.float32))
        contributions[-1][..., list(map(feature_names.index, batch.feature_names))] = batch.contributions
    return Reasons(source_names, np.concatenate(sources), feature_names, np.concatenate(contributions))
