"""Embeds the nodes of a request."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from nodekin_graph.adjacency import Adjacency, Links, build_request_adjacency
from nodekin_graph.arrays import Array, FloatArray, HashArray, IndexArray
from nodekin_graph.embedder import Embedder
from nodekin_graph.errors import InputError, UnknownNodeError, quote_value
from nodekin_graph.finite import validate_finite
from nodekin_graph.ids import hash_ids, pack_ids, unpack_ids
from nodekin_graph.inference.subgraph import RequestRows, build_request_view
from nodekin_graph.neighborhoods.view import EMPTY_VIEW, GraphView
from nodekin_graph.schema import Schema
from nodekin_graph.temporal.sessions import embed_sessions
from nodekin_server.commands import NodeBatch
from nodekin_server.engine.sessions import describe_sessions
from nodekin_server.state.state import StoreState

MAX_INPUT_VALUES = 1 << 29  # the node count of a request times the model's widest row
MAX_UNCHECKED_NODES = 1000  # a request of up to this many nodes is exempt from that limit


class EmbedResult(NamedTuple):
    """The embeddings of a request, with its resolved links, which a recommendation excludes from its hits."""

    embeddings: FloatArray
    links: Links  # from the request's rows to stored nodes, including those below `min_weight`
    adjacency: Adjacency | None  # the same links grouped by row, if the computation produced that form


class RequestSubgraph(NamedTuple):
    """A request's rows, followed by the stored nodes that they aggregate."""

    view: GraphView
    stored_nodes: IndexArray
    tables: Iterator[FloatArray]  # each layer's input and then the rows' embeddings, computed lazily


class Engine(NamedTuple):
    """One model, with or without a store. If there is a `state`, the caller must hold its lock."""

    schema: Schema
    embedder: Embedder
    state: StoreState | None

    def embed_nodes(self, nodes: NodeBatch, targets: IndexArray | None, skip_unknown: bool) -> EmbedResult:
        """Returns the embeddings of the rows in `targets`, or of all rows if it is None.

        With `skip_unknown`, an unknown neighbor is dropped, and an unknown stored row is embedded as unseen.
        """
        links = self.resolve_links(nodes, skip_unknown)
        state, embed_unseen = self.state, self._select_unseen_path(nodes)
        if nodes.stored is None:
            return embed_unseen(nodes, links, targets)
        row_nodes = self.find_stored_nodes(nodes, skip_unknown)
        if state is None:  # every id was unknown, and `skip_unknown` is set
            return embed_unseen(nodes, links, targets)
        stored_nodes = row_nodes if targets is None else row_nodes[targets]
        is_stored = stored_nodes >= 0
        stored_embeddings = self.embedder.neighborhood.embed_stored(
            state.rows, state.family_state, stored_nodes[is_stored], nodes.time
        )
        if len(stored_embeddings) == len(stored_nodes):
            result = EmbedResult(stored_embeddings, links, None)
        else:
            result = embed_unseen(nodes, links, targets)
            result.embeddings[is_stored] = stored_embeddings
        if len(links.destinations):
            self._apply_sessions(result, state, nodes, row_nodes, targets)
        return result

    def find_nodes(self, packed_ids: Array, types: Array, skip_unknown: bool) -> IndexArray:
        """Returns the node index of each id. An unknown id gives -1 if `skip_unknown`, and else an error."""
        nodes = self.state.graph.find_nodes(packed_ids, types) if self.state else np.full(len(types), -1)
        if not skip_unknown and len(nodes) and nodes[position := nodes.argmin()] < 0:
            type_name, node_id = self.schema.type_names[types[position]], unpack_ids(packed_ids)[position]
            remedy = "" if self.state else "; this server has no store, so send nodes with their features"
            raise UnknownNodeError(f"unknown {type_name} id {quote_value(node_id)}{remedy}")
        return nodes

    def find_stored_nodes(self, nodes: NodeBatch, skip_unknown: bool) -> IndexArray:
        """Returns the stored node to which each row refers, or -1 for an unseen node."""
        stored_nodes = np.full(len(nodes.types), -1)
        if nodes.stored is not None:
            rows = np.flatnonzero(nodes.stored)
            packed_ids = pack_ids([nodes.ids[row] for row in rows.tolist()])
            stored_nodes[rows] = self.find_nodes(packed_ids, nodes.types[rows], skip_unknown)
        return stored_nodes

    def resolve_links(self, nodes: NodeBatch, skip_unknown: bool) -> Links:
        """Returns the links from the request's rows to the stored nodes that they list as neighbors."""
        neighbors, schema = nodes.neighbors, self.schema
        neighbor_nodes = self.find_nodes(
            neighbors.ids, schema.neighbor_types.take(neighbors.channels), skip_unknown
        )
        links = Links(
            neighbors.rows, neighbor_nodes, schema.slots.take(neighbors.channels), neighbors.weights
        )
        return links.select(neighbor_nodes >= 0) if skip_unknown else links

    def get_link_times(self, nodes: NodeBatch, links: Links) -> Array:
        """Returns the time that the request gives for each of `links`, the result of `resolve_links`."""
        neighbors = nodes.neighbors
        if len(links.neighbors) == len(neighbors.times):
            return neighbors.times
        types = self.schema.neighbor_types.take(neighbors.channels)
        return neighbors.times[self.find_nodes(neighbors.ids, types, skip_unknown=True) >= 0]

    def build_subgraph(self, nodes: NodeBatch, links: Links, targets: IndexArray) -> RequestSubgraph:
        """Returns the subgraph on which `targets` depend. `links` is the result of `resolve_links`."""
        x, hashes = self._encode_inputs(nodes)
        state = self.state
        link_groups = [links._replace(neighbors=links.neighbors + len(nodes.types))]
        if nodes.links is not None:
            link_groups.append(nodes.links)
        aggregated_links = self._select_aggregated_links(nodes, Links.concatenate(link_groups))
        is_anonymous = np.array([not node_id for node_id in nodes.ids]) if nodes.ids else None
        rows = RequestRows(x, aggregated_links, hashes, is_anonymous, nodes.degrees, nodes.sizes)
        view, stored_nodes = build_request_view(
            self.embedder, rows, state.view if state else EMPTY_VIEW, targets
        )
        stored_rows = (
            [table[stored_nodes] for table in state.rows[:-1]] if state and len(stored_nodes) else []
        )
        tables = self.embedder.iterate_request_tables(x, view, targets, stored_rows)
        return RequestSubgraph(view, stored_nodes, tables)

    def _select_unseen_path(
        self, nodes: NodeBatch
    ) -> Callable[[NodeBatch, Links, IndexArray | None], EmbedResult]:
        """Returns the method that embeds the rows of `nodes` as unseen nodes."""
        requires_subgraph = self.embedder.neighborhood.requires_subgraph(
            has_store=self.state is not None,
            has_inline_edges=nodes.links is not None or nodes.sizes is not None,
            has_degrees=nodes.degrees is not None,
            has_ids=bool(nodes.ids),
        )
        return self._embed_subgraph if requires_subgraph else self._embed_independent_rows

    def _apply_sessions(
        self,
        result: EmbedResult,
        state: StoreState,
        nodes: NodeBatch,
        row_nodes: IndexArray,
        targets: IndexArray | None,
    ) -> None:
        """Overwrites the embeddings of the stored rows that aggregate neighbors from the request.

        `row_nodes` is the result of `find_stored_nodes`.
        """
        links = result.links.select(row_nodes[result.links.destinations] >= 0)
        links = self._select_aggregated_links(nodes, links)
        if not len(links.destinations):
            return
        session_rows, destinations = np.unique(links.destinations, return_inverse=True)
        stored_nodes, links = row_nodes[session_rows], links._replace(destinations=destinations)
        if self.schema.temporal:
            timeline, session_adjacency = (
                state.family_state.timeline,
                build_request_adjacency(links, len(stored_nodes)),
            )
            embeddings = validate_finite(
                embed_sessions(timeline, state.rows[-2], stored_nodes, session_adjacency, nodes.time)
            )
        else:
            session_nodes, links = describe_sessions(state, stored_nodes, links)
            embeddings = self._select_unseen_path(session_nodes)(session_nodes, links, None).embeddings
        rows = np.arange(len(row_nodes)) if targets is None else targets
        positions = np.searchsorted(session_rows, rows) % len(session_rows)
        has_session = session_rows[positions] == rows
        result.embeddings[has_session] = embeddings[positions[has_session]]

    def _embed_independent_rows(
        self, nodes: NodeBatch, links: Links, targets: IndexArray | None
    ) -> EmbedResult:
        """Embeds rows whose neighbors are all stored, with all the layers in one call of the back end."""
        state = self.state
        aggregated_links = self._select_aggregated_links(nodes, links)
        adjacency = build_request_adjacency(aggregated_links, len(nodes.types))
        x, hashes = self._encode_inputs(nodes)
        tables, view = (state.rows[:-1], state.view) if state else ([], EMPTY_VIEW)
        embeddings = self.embedder.neighborhood.embed_unseen(x, adjacency, tables, view, hashes, nodes.time)
        embeddings = validate_finite(embeddings if targets is None else embeddings[targets])
        has_all_links = aggregated_links.destinations.size == links.destinations.size
        return EmbedResult(embeddings, links, adjacency if has_all_links else None)

    def _embed_subgraph(self, nodes: NodeBatch, links: Links, targets: IndexArray | None) -> EmbedResult:
        """Embeds rows that may aggregate one another, layer by layer."""
        subgraph = self.build_subgraph(
            nodes, links, np.arange(len(nodes.types)) if targets is None else targets
        )
        (embeddings,) = deque(subgraph.tables, maxlen=1)
        return EmbedResult(
            validate_finite(embeddings if targets is None else embeddings[targets]), links, None
        )

    def _select_aggregated_links(self, nodes: NodeBatch, links: Links) -> Links:
        """Returns the links whose weight is at least their relation's `min_weight`."""
        schema = self.schema
        if not schema.has_min_weights:
            return links
        channels = schema.channel_by_slot[nodes.types[links.destinations], links.slots]
        return links.select(links.weights >= schema.min_weights[channels])

    def _encode_inputs(self, nodes: NodeBatch) -> tuple[FloatArray, HashArray | None]:
        """Returns the rows' encoded features and the hashes of their ids, with 0 for a row without one."""
        node_count, embedder = len(nodes.types), self.embedder
        if node_count > MAX_UNCHECKED_NODES:
            max_row_width = max(embedder.input_width, *embedder.widths, embedder.neighborhood.scratch_width)
            if node_count > (max_nodes := MAX_INPUT_VALUES // max_row_width):
                raise InputError(
                    f"the request has {node_count} nodes, but this model accepts at most {max_nodes}; "
                    "split the request"
                )
        hashes = hash_ids(nodes.ids, nodes.types, self.schema.type_names) if nodes.ids else None
        if hashes is not None and not all(nodes.ids):
            hashes[[not node_id for node_id in nodes.ids]] = 0
        return embedder.layout.encode_features(nodes.types, nodes.features, hashes), hashes
