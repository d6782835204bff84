"""The rules stage of a recommendation: `boost`, `max_per`, `diversity`, `new`, `max_new` and `offset`.

The stage builds one sequence of hits from a query's ranking, and returns the slice at `offset`. No choice in
that sequence depends on `offset`, so consecutive pages neither repeat nor skip a hit.
"""

from collections.abc import Callable, Iterator

import numpy as np

from nodekin_graph.adjacency import Adjacency, Links, build_request_adjacency, get_links
from nodekin_graph.arrays import FloatArray, IndexArray
from nodekin_graph.call_context import current_call, is_call_active
from nodekin_graph.errors import CallTimeoutError
from nodekin_server.commands import Where
from nodekin_server.engine.candidates import DEPTH_FACTOR, CandidateQueue
from nodekin_server.engine.queries import Queries, RankedHits
from nodekin_server.engine.retrieval import Retriever
from nodekin_server.engine.selection import DIVERSITY_WINDOW, NEEDS_CANDIDATES, Selection
from nodekin_server.index.search import AllowedNodes

LIMITED_DEPTH_FACTOR = 2  # the first retrieval is this much deeper if a limit may reject candidates
BOOSTED_DEPTH_FACTOR = 4  # or if a boost may promote later ones
# If a boost promotes fewer than this fraction of the nodes, few of them are among the first candidates, and
# one deep search costs less than a shallow one that must be repeated.
SPARSE_BOOST_FRACTION = 0.1
_NEW_GROUP = 0
_NO_LINKS = Links.concatenate([])


class RuleStage:
    """Applies the rules of one request. The caller must hold the lock of the retriever's state."""

    def __init__(self, retriever: Retriever) -> None:
        self._retriever = retriever
        self._state, self._options = state, options = retriever
        self._rules = rules = options.rules
        boosts = [
            (state.filters.get_allowed_nodes(options.type, where), amount) for where, amount in rules.boosts
        ]
        self._boosts = [(nodes.mask, np.float32(amount)) for nodes, amount in boosts]
        depth_factor = LIMITED_DEPTH_FACTOR if rules.max_per or rules.max_new is not None else 1
        depth_factor = BOOSTED_DEPTH_FACTOR if rules.boosts else depth_factor
        promoted_count = sum([nodes.size for nodes, amount in boosts if amount > 0])
        is_sparse = 0 < promoted_count < SPARSE_BOOST_FRACTION * state.graph.node_counts[options.type]
        if is_sparse and not (state.ranking and options.rerank):  # a ranker's candidates need no search
            depth_factor *= DEPTH_FACTOR
        self.first_depth = depth_factor * options.k + (DIVERSITY_WINDOW if rules.diversity else 0)

    def select_hits(self, queries: Queries, where: Where) -> list[RankedHits]:
        """Returns the hits of each query, among the nodes that satisfy `where`."""
        filters, options = self._state.filters, self._options
        sources = [(filters.get_allowed_nodes(options.type, where), self.first_depth)]
        if self._rules.new:
            sources.append((filters.get_allowed_nodes(options.type, where, only_new=True), self._rules.new))
        results = []
        for queues in zip(*[self._iterate_queues(queries, *source) for source in sources]):
            while isinstance(result := self._select_page(queues), CandidateQueue):
                result.extend_candidates()
            results.append(result)
        return results

    def _iterate_queues(
        self, queries: Queries, allowed_nodes: AllowedNodes, depth: int
    ) -> Iterator[CandidateQueue]:
        """Yields each query's queue. The queries of a batch share their first retrieval."""
        if len(queries.vectors) == 1:
            retrieve = _RowRetrieval(self._retriever, queries, 0, allowed_nodes)
            yield CandidateQueue(retrieve(depth), depth, retrieve, self._boosts)
            return
        hits = self._retriever.retrieve_hits(queries, _limit_depth(depth, allowed_nodes), allowed_nodes)
        for row in range(len(queries.vectors)):
            retrieve = _RowRetrieval(self._retriever, queries, row, allowed_nodes)
            yield CandidateQueue(hits.select(row), depth, retrieve, self._boosts)

    def _select_page(self, queues: tuple[CandidateQueue, ...]) -> RankedHits | CandidateQueue:
        """Returns the hits at `offset`, or else a queue that must be extended first.

        The first queue has all candidates. With `new`, a second one has those that are new.
        """
        rules, k, embeddings = self._rules, self._options.k, self._state.embeddings
        candidates = RankedHits.concatenate([queue.candidates for queue in queues])
        selection = self._start_selection(candidates)
        main_queue, new_queue = queues[0], queues[-1]
        main_range = range(len(main_queue.candidates.nodes))
        new_range = range(main_range.stop, len(candidates.nodes))
        page_size = k if rules.new or rules.max_new is not None else rules.offset + k
        for start in range(0, rules.offset + k, page_size):
            _require_active_call()
            selection.capacities[_NEW_GROUP] = page_size if rules.max_new is None else rules.max_new
            reserved_stop = start
            if rules.new:
                positions = range(start, start + rules.new)
                reserved_stop = selection.select(new_range, new_queue.is_complete, positions, embeddings, 0.0)
                if reserved_stop == NEEDS_CANDIDATES:
                    return new_queue
            positions = range(reserved_stop, start + page_size)
            stop = selection.select(
                main_range, main_queue.is_complete, positions, embeddings, rules.diversity
            )
            if stop == NEEDS_CANDIDATES:
                return main_queue
            if reserved_stop > start:
                _merge_reserved_hits(selection.selected[start:stop], reserved_stop - start, candidates.scores)
            if stop < start + page_size:
                break
        return candidates.select(selection.selected[rules.offset : min(stop, rules.offset + k)])

    def _start_selection(self, candidates: RankedHits) -> Selection:
        nodes, scores, _ = candidates
        groups, capacities = self._build_groups(nodes)
        is_selected, selected = np.zeros(len(nodes), np.bool_), np.empty(len(nodes), np.int64)
        return Selection(nodes, scores, groups, capacities, is_selected, selected)

    def _build_groups(self, nodes: IndexArray) -> tuple[Adjacency, IndexArray]:
        """Returns the groups of each of `nodes`, and the maximum number of hits in each group."""
        state, type_index, rules = self._state, self._options.type, self._rules
        link_groups = []
        limits, group_counts = [0], [1]  # the caller sets the limit of _NEW_GROUP for each page
        if rules.max_new is not None:
            rows = np.flatnonzero(state.filters.get_allowed_nodes(type_index, (), only_new=True).mask[nodes])
            link_groups.append(Links.create_unweighted(rows, np.full(len(rows), _NEW_GROUP)))
        if rules.new:  # a node can be in both queues, so each node is a group with one hit
            link_groups.append(
                Links.create_unweighted(np.arange(len(nodes)), 1 + np.searchsorted(np.sort(nodes), nodes))
            )
            limits.append(1)
            group_counts.append(len(nodes))
        for column, limit in rules.max_per:
            codes = state.filters.get_value_codes(type_index, column.name)
            links = get_links(codes.lists, nodes)
            link_groups.append(
                Links.create_unweighted(links.destinations, links.neighbors + sum(group_counts))
            )
            limits.append(limit)
            group_counts.append(codes.count)
        links = Links.concatenate(link_groups) if link_groups else _NO_LINKS
        return build_request_adjacency(links, len(nodes)), np.array(limits).repeat(group_counts)


class _RowRetrieval:
    """Retrieves for one query at a time, because the depth can reach the number of stored nodes."""

    def __init__(self, retriever: Retriever, queries: Queries, row: int, allowed_nodes: AllowedNodes) -> None:
        self._retriever, self._queries, self._row = retriever, queries, row
        self._allowed_nodes = allowed_nodes
        self._retrieve: Callable[[int], RankedHits] | None = None

    def __call__(self, depth: int) -> RankedHits:
        if not self._retrieve:
            queries = self._queries
            query = queries if len(queries.vectors) == 1 else queries.select(np.array([self._row]))
            self._retrieve = self._retriever.prepare_retrieval(query, self._allowed_nodes)
        return self._retrieve(_limit_depth(depth, self._allowed_nodes)).select(0)


def _require_active_call() -> None:
    """Raises CallTimeoutError if the caller has stopped waiting, so that the search releases the lock."""
    if not is_call_active(current_call.get()):
        raise CallTimeoutError(
            "the call was cancelled or exceeded its deadline while its rules were applied; "
            "send fewer queries at a time, or use a smaller `offset` or a larger limit in `max_per`"
        )


def _limit_depth(depth: int, allowed_nodes: AllowedNodes) -> int:
    return max(1, min(depth, allowed_nodes.size))


def _merge_reserved_hits(page: IndexArray, reserved_count: int, scores: FloatArray) -> None:
    """Inserts the first `reserved_count` hits of `page` by score among the others, in place."""
    sort_keys = np.concatenate(
        [scores[page[:reserved_count]], np.minimum.accumulate(scores[page[reserved_count:]])]
    )
    page[:] = page[np.argsort(-sort_keys, kind="stable")]
