"""Computes recommendations in stages: build the queries, retrieve, apply the rules, and look up the hits."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from nodekin_graph.adjacency import Adjacency, Links, build_request_adjacency, get_links
from nodekin_graph.arrays import FloatArray, IndexArray
from nodekin_graph.errors import InputError
from nodekin_graph.ids import pack_ids
from nodekin_server import timing
from nodekin_server.codec.fields import create_filled_array
from nodekin_server.codec.limits import MAX_HITS
from nodekin_server.commands import NO_RULES, IdLists, NodeBatch, Reasons, RecommendOptions, Where
from nodekin_server.engine.embed import Engine
from nodekin_server.engine.exclusions import get_stored_links, select_request_links
from nodekin_server.engine.negatives import subtract_negatives
from nodekin_server.engine.queries import Queries, RankedHits, RequestNeighbors
from nodekin_server.engine.retrieval import Retriever
from nodekin_server.engine.rules import RuleStage
from nodekin_server.state.state import StoreState

MAX_EXCLUDED = 2_000_000  # pairs of a query and an excluded or a retrieved node, in one chunk of queries
MAX_COLUMN_VALUES = 1 << 26  # of vector columns, in one reply
MAX_QUERY_MAGNITUDE = 1e18


class Recommendations(NamedTuple):
    """The hits of the first query, then those of the second, and so on."""

    counts: list[int]  # for each query
    ids: list[str]
    scores: list[float]
    columns: list[pa.Array]  # each has a value for every hit
    reasons: Reasons | None


class Recommender(NamedTuple):
    """Computes the hits of one request. The caller must hold the lock of `state`."""

    engine: Engine
    state: StoreState
    options: RecommendOptions

    def recommend_for_nodes(self, nodes: NodeBatch, targets: IndexArray | None) -> Recommendations:
        """Returns the hits of the rows in `targets`, or of all rows."""
        engine, relations, row_count = self.engine, self.options.excluded_relations, len(nodes.types)
        vectors, links, excluded_nodes = engine.embed_nodes(nodes, targets, self.options.skip_unknown)
        timing.end_stage("embed")
        stored_nodes, row_nodes = create_filled_array(row_count, -1, np.int64), None
        if nodes.ids:
            row_nodes = engine.find_nodes(pack_ids(nodes.ids), nodes.types, skip_unknown=True)
            if nodes.stored is not None:
                stored_nodes = np.where(nodes.stored, row_nodes, -1)
        if excluded_nodes is None or row_nodes is not None or relations is not None:
            excluded_links = select_request_links(nodes, links, row_nodes, relations, engine.schema)
            excluded_nodes = build_request_adjacency(excluded_links, row_count)
        types = nodes.types
        if targets is not None:
            excluded_nodes, stored_nodes = excluded_nodes.select(targets), stored_nodes[targets]
            types = types[targets]
        neighbors = RequestNeighbors(links, engine.get_link_times(nodes, links))
        queries = Queries(vectors, excluded_nodes, stored_nodes, types, neighbors, targets, nodes.time)
        return self._recommend_for_queries(queries, has_stored_nodes=nodes.stored is not None)

    def recommend_for_vectors(self, vectors: FloatArray) -> Recommendations:
        """Returns the hits of [queries, dim] vectors."""
        if vectors.shape[1] != (dim := self.state.embedder.dim):
            raise InputError(
                f"a query vector has width {vectors.shape[1]}; expected the embedding width, {dim}"
            )
        if not (is_valid := np.abs(vectors) < MAX_QUERY_MAGNITUDE).all():
            raise InputError(
                f"a query vector contains {vectors[~is_valid][0]:g}; expected no NaN, and no value that is "
                f"too large to score ({MAX_QUERY_MAGNITUDE:g} or more in magnitude)"
            )
        excluded_nodes = build_request_adjacency(Links.concatenate([]), len(vectors))
        queries = Queries(vectors.copy(), excluded_nodes, np.full(len(vectors), -1))
        return self._recommend_for_queries(queries, has_stored_nodes=False)

    def _recommend_for_queries(self, queries: Queries, has_stored_nodes: bool) -> Recommendations:
        options, graph = self.options, self.state.graph
        has_id_lists = options.exclude or options.among or options.negative
        if has_stored_nodes or has_id_lists or options.query_filters or options.rules != NO_RULES:
            hit_counts, hits = self._find_hits_in_chunks(queries)
        else:
            hit_counts, hits = self._retrieve_hits(queries, options.where, len(queries.vectors))
        timing.end_stage("search")
        columns = [
            graph.columns[options.type][column.name].take_values(hits.nodes) for column in options.columns
        ]
        return Recommendations(
            hit_counts, graph.ids.get_ids(hits.nodes), hits.scores.tolist(), columns, hits.reasons
        )

    def _retrieve_hits(
        self, queries: Queries, where: Where, query_count: int
    ) -> tuple[list[int], RankedHits]:
        """Returns the hit count of each query and the concatenated hits, without rules.

        `query_count` is that of the whole request.
        """
        allowed_nodes = self.state.filters.get_allowed_nodes(self.options.type, where)
        depth = self._validate_hit_count(query_count, allowed_nodes.size)
        hits = Retriever(self.state, self.options).retrieve_hits(queries, depth, allowed_nodes)
        if len(hits.nodes) == 1 and hits.nodes[0, -1] >= 0:  # the most frequent request has no padding
            return [hits.nodes.size], hits.select(0)
        is_hit = hits.nodes >= 0
        return is_hit.sum(axis=1).tolist(), hits.select(is_hit)

    def _find_hits_in_chunks(self, queries: Queries) -> tuple[list[int], RankedHits]:
        """Returns the hit count of each query and the concatenated hits, for any options."""
        options, query_count = self.options, len(queries.vectors)
        has_rules = options.rules != NO_RULES and query_count
        rule_stage = RuleStage(Retriever(self.state, options)) if has_rules else None
        row_groups, hit_counts, hit_batches = [], [], []
        for rows, where, chunk in self._split_queries(queries, rule_stage.first_depth if rule_stage else 0):
            row_groups.append(rows)
            if rule_stage:
                self._validate_hit_count(
                    query_count, self.state.filters.get_allowed_nodes(options.type, where).size
                )
                query_hits = rule_stage.select_hits(chunk, where)
                hit_counts += [len(hits.nodes) for hits in query_hits]
                hit_batches += query_hits
            else:
                chunk_counts, hits = self._retrieve_hits(chunk, where, query_count)
                hit_counts += chunk_counts
                hit_batches.append(hits)
        hits = RankedHits.concatenate(hit_batches)
        if not options.query_filters:
            return hit_counts, hits
        hit_rows = np.concatenate(row_groups).repeat(hit_counts)
        order = np.argsort(hit_rows, kind="stable")
        return np.bincount(hit_rows, minlength=query_count).tolist(), hits.select(order)

    def _validate_hit_count(self, query_count: int, node_count: int) -> int:
        """Returns `offset + k`, clamped to [1, node_count]. Raises InputError if the reply is too large."""
        options = self.options
        if options.among:
            node_count = min(node_count, len(options.among.types))
        hit_count, max_hits = max(1, min(options.rules.offset + options.k, node_count)), MAX_HITS
        if options.columns:
            value_count = sum(column.width for column in options.columns) or 1
            max_hits = min(MAX_HITS, MAX_COLUMN_VALUES // value_count)
        if query_count * hit_count > max_hits:
            parameters = "offset + k" if options.rules.offset else "k"
            raise InputError(
                f"{query_count} queries with {parameters}={hit_count} need {query_count * hit_count} hits, "
                f"but a reply may hold at most {max_hits} hits; send fewer queries at a time, "
                "or use a smaller k"
            )
        return hit_count

    def _split_queries(self, queries: Queries, depth: int) -> Iterator[tuple[IndexArray, Where, Queries]]:
        """Yields the rows, the filter and the queries of each chunk, with all their id lists resolved.

        Chunks bound the memory, because a small request can refer to a hub or a long list in many queries.
        """
        options, graph, query_count = self.options, self.state.graph, len(queries.vectors)
        exclude_lists = self._resolve_id_lists("exclude", options.exclude, query_count, True)
        negative_lists = self._resolve_id_lists(
            "negative", options.negative, query_count, options.skip_unknown
        )
        if options.among:
            among_lists = self._resolve_id_lists("among", options.among, query_count, options.skip_unknown)
            queries = queries._replace(among=among_lists)
        if negative_lists:
            metric = options.metric or self.state.model.manifest.metric
            vectors = subtract_negatives(queries.vectors, negative_lists, self.state.embeddings, metric)
            queries = queries._replace(vectors=vectors, negative_vectors=queries.vectors - vectors)
        id_lists = [adjacency for adjacency in (exclude_lists, negative_lists) if adjacency]
        for rows, where in self._group_rows(queries, id_lists, depth):
            chunk = queries if len(rows) == query_count else queries.select(rows)
            link_groups = [get_links(adjacency, rows) for adjacency in id_lists]
            if len(positions := (chunk.stored_nodes >= 0).nonzero()[0]):
                links = get_stored_links(graph, chunk.stored_nodes[positions], options.excluded_relations)
                link_groups.append(links._replace(destinations=positions[links.destinations]))
            yield rows, where, chunk.exclude_links(Links.concatenate(link_groups)) if link_groups else chunk

    def _group_rows(
        self, queries: Queries, id_lists: list[Adjacency], depth: int
    ) -> Iterator[tuple[IndexArray, Where]]:
        """Yields ascending rows that have the same filter and fit in one chunk, with that filter."""
        options, stored_nodes, query_count = self.options, queries.stored_nodes, len(queries.vectors)
        if options.query_filters and len(options.query_filters) != query_count:
            raise InputError(
                f"`where` has {len(options.query_filters)} filters for {query_count} queries; "
                "expected one filter for each query, or one for all"
            )
        if query_count <= 1:
            yield np.arange(query_count), options.where
            return
        rows_by_filter = defaultdict[Where, list[int]](list)
        for row, where in enumerate(options.query_filters):
            rows_by_filter[where].append(row)
        pair_counts = np.where(stored_nodes >= 0, self.state.graph.count_links(stored_nodes), 0) + depth
        for adjacency in queries.excluded, *id_lists:
            pair_counts += adjacency.lengths
        for where, row_list in rows_by_filter.items() or [((), list(range(query_count)))]:
            chunk_starts = np.flatnonzero(np.diff(np.cumsum(pair_counts[row_list]) // MAX_EXCLUDED)) + 1
            for rows in np.split(np.array(row_list), chunk_starts):
                yield rows, options.where + where

    def _resolve_id_lists(
        self, option_name: str, id_lists: IdLists | None, query_count: int, skip_unknown: bool
    ) -> Adjacency | None:
        """Returns a list of nodes for each query. A list that all queries share is not copied."""
        if id_lists is None:
            return None
        list_lengths = id_lists.counts
        if list_lengths is not None and len(list_lengths) != query_count:
            raise InputError(
                f"`{option_name}` has {len(list_lengths)} lists of ids for {query_count} queries; "
                "expected one list for each query, or one flat list for all"
            )
        nodes = self.engine.find_nodes(id_lists.ids, id_lists.types, skip_unknown)
        if list_lengths is None:
            list_by_query, list_by_node = np.zeros(query_count, np.int64), np.zeros(len(nodes), np.int64)
        else:
            list_by_query = np.arange(query_count)
            list_by_node = list_by_query.repeat(list_lengths)
        links = Links.create_unweighted(list_by_node, nodes).select(nodes >= 0)
        return build_request_adjacency(links, max(query_count, 1)).select(list_by_query)
