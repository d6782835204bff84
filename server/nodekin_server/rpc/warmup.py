"""Loads the JIT-compiled kernels before a server is ready, so that its first callers do not wait for them."""

import numpy as np

from nodekin_graph.adjacency import Links, build_stored_adjacency
from nodekin_graph.events import Events
from nodekin_graph.model.ranker import RankerConfig
from nodekin_graph.parsing import to_vector_array
from nodekin_graph.ranking.state import RankingState
from nodekin_graph.schema import Schema
from nodekin_graph.temporal.entry_index import EntryIndex
from nodekin_graph.temporal.history import History
from nodekin_protos import nodekin_pb2 as pb
from nodekin_server.commands import EdgeCursor
from nodekin_server.engine.new_item_share import insert_new_items
from nodekin_server.engine.queries import RankedHits
from nodekin_server.mutable_graph.adjacency import MAX_LINKS_WITH_GIL, MutableAdjacency
from nodekin_server.mutable_graph.edge_pages import read_edge_page
from nodekin_server.rpc.servicer import ReadService, Service
from nodekin_server.state.dirty_set import DirtySet
from nodekin_server.state.row_updates import compare_rows, copy_rows
from nodekin_server.state.state import StoreState


def warm_up_reads(servicer: Service) -> None:
    """Sends reads of unseen nodes, a subgraph and a stored id, and one with a rule, for each node type."""
    for type_info in servicer.Info(pb.InfoRequest()).types:
        for nodes in (pb.Nodes(count=2), pb.Nodes(degrees=[0]), pb.Nodes(ids=[""], stored=[True])):
            nodes.types.append(type_info.name)
            servicer.Embed(pb.EmbedRequest(nodes=nodes, skip_unknown=True))
            if isinstance(servicer, ReadService):
                for hit_type in servicer.schema.type_names:
                    servicer.Recommend(pb.RecommendRequest(nodes=nodes, type=hit_type, skip_unknown=True))
        if isinstance(servicer, ReadService):  # any rule loads the kernels of all rules
            nodes = pb.Nodes(count=1, types=[type_info.name])
            servicer.Recommend(pb.RecommendRequest(nodes=nodes, type=type_info.name, diversity=0.5))
    if isinstance(servicer, ReadService):
        _warm_up_get(servicer.store.state)
        if servicer.store.state.ranking:
            _warm_up_new_item_share()


def _warm_up_get(state: StoreState) -> None:
    """Reads one edge of a stored node, because `Get` runs no kernel for an absent one."""
    with state.lock:
        if state.graph.ids.count:
            read_edge_page(state.graph, 0, EdgeCursor(), 1)


def _warm_up_new_item_share() -> None:
    """Inserts item 1 into a list of one hit. A real query does that only once the store has a new item."""
    hits = RankedHits(np.zeros((1, 1), np.int64), np.zeros((1, 1), np.float32))
    insert_new_items(hits, np.array([False, True]), 1.0, np.zeros(1), lambda *_: np.ones((1, 1), np.int64))


def warm_up_writes(schema: Schema, ranker_config: RankerConfig | None) -> None:
    """Runs the write kernels on a temporary one-node graph, because the store must not change."""
    nodes = np.zeros(1, np.int64)
    hashes = np.zeros(1, np.uint64)
    rows = np.zeros((1, 1), np.float32)
    self_loop = Links.create_unweighted(nodes, nodes)
    lists = MutableAdjacency(build_stored_adjacency(self_loop, hashes), 1)
    lists.remove_links(self_loop, hashes)
    lists.remove_links(Links.concatenate([self_loop] * (MAX_LINKS_WITH_GIL + 1)), hashes)
    lists.set_links(self_loop, hashes)
    lists.get_weights(self_loop, hashes)
    dirty_set = DirtySet(1)
    dirty_set.mark_with_destinations(nodes, lists.adjacency, lists.adjacency, 1)
    dirty_set.claim_nodes(nodes)
    copy_rows(rows, nodes, rows, compare_rows(rows, nodes, rows, 0.0))
    np.union1d(nodes, to_vector_array(rows).value_lengths())  # both import numpy or Arrow modules lazily
    if ranker_config:
        _warm_up_ranking(schema, ranker_config)
    if schema.keeps_events:
        features = np.zeros((1, len(schema.event_columns)), np.float32)
        events = Events(nodes, nodes, nodes, np.zeros(1), features)
        history = History.from_events(schema, events, hashes)
        history.remove_events(events, hashes)
        history.remove_nodes(nodes)
        history.remove_nodes(nodes.repeat(2))  # a column of two rows is strided, which is another signature
        if schema.temporal:
            entries = EntryIndex(history)
            entries.apply_change(history.add_events(events, hashes))
            entries.apply_change(history.remove_nodes(nodes))


def _warm_up_ranking(schema: Schema, config: RankerConfig) -> None:
    """Adds and removes two events of the ranked relation, in a temporary state with two nodes."""
    state, hashes = RankingState(schema, config), np.arange(2, dtype=np.uint64)
    sources, targets, relations = (np.full(2, index) for index in (0, 1, state.channel.relation))
    features = np.zeros((2, len(schema.event_columns)), np.float32)
    events = Events(sources, targets, relations, np.arange(2.0), features)
    state.add_events(events, hashes)
    lists = build_stored_adjacency(Links.create_unweighted(sources[:1], targets[:1]), hashes)
    state.update_view(lists, lists, hashes, np.arange(2), 1.0)  # the first update uses other kernels
    state.remove_events(events, hashes)
    state.update_view(lists, lists, hashes, np.arange(2), 1.0)
