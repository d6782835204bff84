"""Builds the `InfoReply` of a store."""

from nodekin_protos import nodekin_pb2 as pb
from nodekin_server.codec.replies import encode_model_info
from nodekin_server.store.reader import StoreReader


def build_store_info(store: StoreReader, max_message_bytes: int) -> pb.InfoReply:
    """Returns the model's description, with the store's counts, indexes and log position."""
    state = store.state
    reply = encode_model_info(state.model, state.graph.schema, store.loaded_model, max_message_bytes)
    with state.lock:
        node_counts = state.graph.node_counts.tolist()
        for type_info, node_count, indexes in zip(reply.types, node_counts, state.indexes.by_type):
            type_info.count = node_count
            type_info.recall = min(index.recall for index in indexes)
            type_info.index = indexes[0].kind
        for relation_info, edge_count in zip(reply.relations, state.graph.edge_counts.tolist()):
            relation_info.count = edge_count
        if (history := state.graph.history) and history.count:
            reply.time = history.latest
            for relation_info, event_count in zip(reply.relations, history.count_by_relation.tolist()):
                relation_info.event_count = event_count
        reply.position = state.position
        reply.backlog = state.backlog
    gpu_errors = {indexes[0].gpu_error for indexes in state.indexes.by_type}
    reply.device_reason = "; ".join(filter(None, [reply.device_reason, *gpu_errors]))
    reply.has_store = True
    reply.checkpoint_position = state.checkpoint_metadata.position
    reply.previous_model = state.checkpoint_metadata.previous_model or ""
    reply.backlog_seconds = store.refresher.lag
    reply.warning = store.warning
    return reply
