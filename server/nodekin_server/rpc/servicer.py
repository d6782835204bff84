"""Implements the RPCs of nodekin.proto: each decodes its request, calls the engine or store, and encodes.

Every servicer that can be instantiated has a method for every RPC, and none depends on the transport.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import NoReturn

from google.protobuf.message import Message

from nodekin_graph.arrays import FloatArray, IndexArray
from nodekin_graph.device import LoadedModel
from nodekin_graph.errors import (
    InputError,
    ModelMismatchError,
    StateError,
    UnavailableError,
    UserError,
    quote_value,
)
from nodekin_graph.finite import validate_finite
from nodekin_graph.inference.graph_batch import pool_embeddings
from nodekin_graph.model.directory import Model
from nodekin_graph.schema import Schema
from nodekin_protos import nodekin_pb2 as pb
from nodekin_server import timing
from nodekin_server.codec import replies
from nodekin_server.codec.changes import decode_change
from nodekin_server.codec.fields import decode_matrix
from nodekin_server.codec.limits import MAX_NODES
from nodekin_server.codec.nodes import decode_queries, decode_targets
from nodekin_server.codec.recommend import decode_recommend_options
from nodekin_server.codec.times import decode_query_time
from nodekin_server.commands import Action, NodeBatch, RecommendOptions
from nodekin_server.engine.embed import Engine
from nodekin_server.engine.explain import explain_nodes
from nodekin_server.engine.preconditions import validate_prediction_level
from nodekin_server.engine.recommend import Recommender
from nodekin_server.export.batches import iterate_store_batches
from nodekin_server.rpc import coalescing
from nodekin_server.rpc.auth import READ_ONLY_MESSAGE, PermissionDeniedError
from nodekin_server.rpc.dump_stream import iterate_dump_chunks
from nodekin_server.rpc.model_repository import open_named_model
from nodekin_server.rpc.records import read_records
from nodekin_server.rpc.store_info import build_store_info
from nodekin_server.store.maintenance import load_snapshot
from nodekin_server.store.reader import StoreReader
from nodekin_server.store.store import Store


class Service(ABC):
    """The RPCs that work with or without a store."""

    store: StoreReader | None

    @property
    @abstractmethod
    def schema(self) -> Schema:
        """The current schema, which `AddColumn` replaces."""

    @property
    @abstractmethod
    def loaded_model(self) -> LoadedModel:
        """The current model's embedder and device."""

    @abstractmethod
    def _get_engine(self) -> tuple[Engine, Model, AbstractContextManager[None]]:
        """Returns the current engine, its model, and the lock to hold while the engine runs."""

    @abstractmethod
    def Info(self, request: pb.InfoRequest) -> pb.InfoReply:
        """Returns a description of the model, the limits and the store."""

    def Embed(self, request: pb.EmbedRequest) -> pb.EmbedReply:
        """Returns an embedding for each target node, or for each graph if `graphs.pool` is set."""
        engine, model, lock = self._get_engine()
        nodes, targets = _decode_queries_timed(request, self.schema)
        _require_model(request.model, model)
        with lock:
            embeddings = engine.embed_nodes(nodes, targets, request.skip_unknown).embeddings
        timing.end_stage("embed")
        if nodes.sizes is not None and request.graphs.pool:
            embeddings = _pool_graphs(embeddings, nodes.sizes, model)
        return replies.encode_embeddings(embeddings, model)

    def Predict(self, request: pb.EmbedRequest) -> pb.PredictReply:
        """Returns label probabilities for each target node, or for each graph if `graphs.pool` is set."""
        engine, model, lock = self._get_engine()
        nodes, targets = _decode_queries_timed(request, self.schema)
        _require_model(request.model, model)
        validate_prediction_level(model.manifest, request.graphs.pool)
        with lock:
            embeddings = engine.embed_nodes(nodes, targets, request.skip_unknown).embeddings
        timing.end_stage("embed")
        if nodes.sizes is not None and request.graphs.pool:
            embeddings = _pool_graphs(embeddings, nodes.sizes, model)
        return replies.encode_predictions(validate_finite(engine.embedder.predict_labels(embeddings)), model)

    def Explain(self, request: pb.EmbedRequest) -> pb.ExplainReply:
        """Returns the weight that each layer assigns to each neighbor of each target node."""
        engine, model, lock = self._get_engine()
        nodes, targets = _decode_queries_timed(request, self.schema)
        _require_model(request.model, model)
        with lock:
            explanations = explain_nodes(engine, nodes, targets, request.skip_unknown)
        return replies.encode_explanations(*explanations, model)


class ModelService(Service):
    """The servicer of a model without a store."""

    def __init__(self, model: Model, loaded_model: LoadedModel, max_message_bytes: int) -> None:
        self.store = None
        self._model = model
        self._loaded_model = loaded_model
        self._max_message_bytes = max_message_bytes
        self._engine = Engine(self.schema, loaded_model.embedder, None)

    @property
    def schema(self) -> Schema:
        return self._model.manifest.schema

    @property
    def loaded_model(self) -> LoadedModel:
        return self._loaded_model

    def _get_engine(self) -> tuple[Engine, Model, AbstractContextManager[None]]:
        return self._engine, self._model, nullcontext()

    def Info(self, request: pb.InfoRequest) -> pb.InfoReply:
        return replies.encode_model_info(
            self._model, self.schema, self._loaded_model, self._max_message_bytes
        )

    def _reject_call(self, request: Message) -> NoReturn:
        raise StateError(
            "this call requires a store, but the server has a model and no store; "
            "create one with `nodekin build` and serve that"
        )

    Recommend = RecommendEach = Get = Export = Dump = AddColumn = _reject_call
    Upsert = AddEdges = RemoveEdges = Delete = Flush = Checkpoint = Rollout = Rollback = _reject_call


class ReadService(Service):
    """The RPCs that read a store. Each gets the current state once, so that no reply mixes two models."""

    store: StoreReader

    def __init__(self, store: StoreReader, max_message_bytes: int) -> None:
        self.store = store
        self._max_message_bytes = max_message_bytes

    @property
    def schema(self) -> Schema:
        return self.store.state.graph.schema

    @property
    def loaded_model(self) -> LoadedModel:
        return self.store.loaded_model

    def _get_engine(self) -> tuple[Engine, Model, AbstractContextManager[None]]:
        state = self.store.state
        return Engine(state.graph.schema, state.embedder, state), state.model, state.lock

    def Info(self, request: pb.InfoRequest) -> pb.InfoReply:
        return build_store_info(self.store, self._max_message_bytes)

    def Recommend(self, request: pb.RecommendRequest) -> pb.RecommendReply:
        """Returns the top k stored nodes for each query node or query vector."""
        state = self.store.state
        schema = state.graph.schema
        _require_model(request.model, state.model)
        options = decode_recommend_options(request, schema)
        has_nodes = request.HasField("nodes")
        if has_nodes == request.HasField("vectors"):
            raise InputError(
                f"expected queries in either `nodes` or `vectors`, got {'both' if has_nodes else 'neither'}"
            )
        nodes, targets = _decode_queries_timed(request, schema) if has_nodes else (None, None)
        time = decode_query_time(request, schema) if nodes is None else nodes.time
        recommender = Recommender(Engine(schema, state.embedder, state), state, options)
        with state.lock:
            if time is not None:
                state.validate_search_time(time)
            if nodes is None:
                hits = recommender.recommend_for_vectors(decode_matrix(request.vectors))
            else:
                hits = recommender.recommend_for_nodes(nodes, targets)
        return replies.encode_recommendations(*hits, options, schema, state.model)

    RecommendEach = Recommend  # called once for each request of the stream

    def recommend_batch(self, requests: list[pb.RecommendRequest]) -> list[pb.RecommendReply | UserError]:
        """Returns a reply or an error for each request. All must satisfy `coalescing.is_batchable`."""
        state = self.store.state
        schema = state.graph.schema

        def recommend_group(
            options: RecommendOptions, nodes: NodeBatch, node_counts: list[int]
        ) -> list[pb.RecommendReply]:
            recommender = Recommender(Engine(schema, state.embedder, state), state, options)
            with state.lock:
                group_hits = recommender.recommend_for_nodes(nodes, None)
            return [
                replies.encode_recommendations(*hits, options, schema, state.model)
                for hits in coalescing.split_recommendations(group_hits, node_counts)
            ]

        return coalescing.run_batch(requests, schema, recommend_group)

    def Get(self, request: pb.GetRequest) -> pb.GetReply:
        """Returns one page of the values and the edges of stored nodes."""
        return read_records(self.store.state, request)

    def Dump(self, request: pb.DumpRequest) -> Iterator[pb.DumpReply]:
        """Yields the chunks of a dump, from a snapshot that is loaded on the first iteration."""
        return iterate_dump_chunks(self.store.directory)

    def Export(self, request: pb.ExportRequest) -> Iterator[pb.ExportReply]:
        """Yields the stored embeddings in batches, from a snapshot that is loaded on the first iteration."""
        state = load_snapshot(self.store.directory)
        for batch in iterate_store_batches(state, request.type):
            yield replies.encode_export_batch(batch.type, batch.ids, batch.embeddings, state.model)


class ReadOnlyService(ReadService):
    """The servicer of a store that is open with `--read-only`."""

    def _reject_call(self, request: Message) -> NoReturn:
        raise PermissionDeniedError(READ_ONLY_MESSAGE)

    AddColumn = _reject_call
    Upsert = AddEdges = RemoveEdges = Delete = Flush = Checkpoint = Rollout = Rollback = _reject_call


class StoreService(ReadService):
    """The servicer of a writable store."""

    store: Store

    def __init__(self, store: Store, models_directory: Path | None, max_message_bytes: int) -> None:
        super().__init__(store, max_message_bytes)
        self._models_directory = models_directory

    def Upsert(self, request: pb.UpsertRequest) -> pb.WriteReply:
        """Creates or updates nodes, and returns the embeddings of the target rows."""
        return self._write_change("upsert", request, decode_targets(request.targets, MAX_NODES))

    def AddEdges(self, request: pb.EdgesRequest) -> pb.WriteReply:
        """Adds edges, and creates the endpoints that do not exist."""
        return self._write_change("add_edges", request)

    def RemoveEdges(self, request: pb.EdgesRequest) -> pb.WriteReply:
        """Removes edges."""
        return self._write_change("remove_edges", request)

    def Delete(self, request: pb.DeleteRequest) -> pb.WriteReply:
        """Deletes nodes and their edges."""
        return self._write_change("delete", request)

    def AddColumn(self, request: pb.AddColumnRequest) -> pb.WriteReply:
        """Adds a column to a node type."""
        return self._write_change("add_column", request)

    def Flush(self, request: pb.FlushRequest) -> pb.WriteReply:
        """Waits until all embeddings reflect every earlier write."""
        position = self.store.flush()
        return pb.WriteReply(
            position=position, model=self.store.state.model.id, replicated=self.store.is_replica
        )

    def Checkpoint(self, request: pb.CheckpointRequest) -> pb.InfoReply:
        """Writes a checkpoint and switches to it."""
        self.store.take_checkpoint()
        return self.Info(pb.InfoRequest())

    def Rollout(self, request: pb.RolloutRequest) -> pb.InfoReply:
        """Switches the store to a model from the `--models` directory, unless it is clearly worse."""
        model = open_named_model(self._models_directory, request.name)
        comparison = self.store.roll_out(model, request.force)
        reply = self.Info(pb.InfoRequest())
        reply.comparison = comparison
        return reply

    def Rollback(self, request: pb.RollbackRequest) -> pb.InfoReply:
        """Switches the store to its previous model."""
        self.store.roll_back()
        return self.Info(pb.InfoRequest())

    def _write_change(
        self, action: Action, request: Message, targets: IndexArray | None = None
    ) -> pb.WriteReply:
        try:
            change = decode_change(action, request, self.schema)
        except InputError:
            if action != "upsert" or not self.store.is_replica:
                raise
            with suppress(UnavailableError):  # The upsert may name a column that another replica has added.
                self.store.catch_up()
            change = decode_change(action, request, self.schema)
        result = self.store.write(change, request.SerializeToString(), targets)
        return replies.encode_write_result(
            result.embeddings,
            position=result.position,
            model_id=result.model,
            is_replicated=self.store.is_replica,
            created_count=len(result.summary.created),
            deleted_count=len(result.summary.deleted),
            added_edge_count=result.summary.edges_added,
            removed_edge_count=result.summary.edges_removed,
            skipped_count=result.summary.skipped,
        )


def _require_model(requested_id: str, model: Model) -> None:
    if requested_id and requested_id != model.id:
        raise ModelMismatchError(
            f"the request requires model {quote_value(requested_id)}, but the server has model {model.id!r}"
        )


def _decode_queries_timed(
    request: pb.EmbedRequest | pb.RecommendRequest, schema: Schema
) -> tuple[NodeBatch, IndexArray | None]:
    queries = decode_queries(request, schema)
    timing.end_stage("read")
    return queries


def _pool_graphs(embeddings: FloatArray, graph_sizes: IndexArray, model: Model) -> FloatArray:
    return validate_finite(pool_embeddings(embeddings, graph_sizes, model.manifest.structure.pooling))
