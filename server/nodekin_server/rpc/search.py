"""Implements `Search`, a read that only the gateway offers. Its request is JSON."""

import msgspec

from nodekin_graph.errors import StateError
from nodekin_protos import nodekin_pb2 as pb
from nodekin_server.codec.replies import write_column
from nodekin_server.engine.text_search import find_matching_nodes
from nodekin_server.store.reader import StoreReader

SEARCH_METHOD = "Search"


class SearchRequest(msgspec.Struct, frozen=True):
    """A search, whose sizes the transport has validated."""

    text: str
    type: str
    k: int
    columns: list[str]


parse_search_request = msgspec.json.Decoder(SearchRequest).decode


def search_store(store: StoreReader | None, request: SearchRequest) -> pb.RecommendReply:
    """Returns the matching nodes as the hits of one query. The score of a hit is its number of edges."""
    if store is None:
        raise StateError("a search requires a store, but the server has a model and no store")
    state = store.state
    graph = state.graph
    type_index = graph.schema.get_type_index(request.type)
    node_type = graph.schema.node_types[type_index]
    columns = dict.fromkeys(map(node_type.get_column, request.columns))
    nodes = find_matching_nodes(graph, state.lock, type_index, request.text, request.k)
    with state.lock:
        nodes = nodes[graph.alive[nodes]]
        reply = pb.RecommendReply(
            counts=[len(nodes)],
            ids=graph.ids.get_ids(nodes),
            scores=graph.count_links(nodes).tolist(),
            type=node_type.name,
            model=state.model.id,
        )
        for column in columns:
            write_column(
                reply.columns.add(), column, graph.columns[type_index][column.name].take_values(nodes)
            )
    return reply
