"""A store's indexes: for each node type, one for each metric that its queries use by default."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace

from nodekin_graph.arrays import Array, FloatArray, IndexArray
from nodekin_graph.backends.accelerator import Runtime
from nodekin_graph.schema import Schema
from nodekin_graph.similarity import Metric
from nodekin_server.index.search import Index
from nodekin_server.index.updater import IndexUpdater


def get_default_metric(schema: Schema, model_metric: Metric, query_type: int, hit_type: int) -> Metric:
    """Returns the metric for queries of `query_type` that recommend nodes of `hit_type`.

    A dot product predicts an edge. Between types that have no relation it would only favor the vectors with
    large norms, which belong to popular nodes, so the cosine replaces it.
    """
    has_relation = query_type in schema.get_joined_types(hit_type)
    return "cosine" if model_metric == "dot" and not has_relation else model_metric


def get_query_types(schema: Schema, model_metric: Metric, hit_type: int) -> dict[Metric, list[int]]:
    """Returns the metrics to index for a type, the model's first, each with the types of its queries."""
    # The type's embeddings may also be sent as vector queries, which use the model's metric.
    query_types = {model_metric: [hit_type]}
    for query_type in range(len(schema.node_types)):
        metric = get_default_metric(schema, model_metric, query_type, hit_type)
        if query_type not in query_types.setdefault(metric, []):
            query_types[metric].append(query_type)
    return query_types


class IndexSet:
    """The indexes of all node types. Only one thread at a time may call the methods that modify it."""

    def __init__(self, schema: Schema, indexes: list[list[Index]]) -> None:
        """`indexes[type_index]` starts with the index of the model's metric."""
        self.by_type = indexes
        type_indexes = range(len(indexes))
        self.default_metrics = [  # by hit type, then by query type
            [
                get_default_metric(schema, indexes[hit_type][0].metric, query_type, hit_type)
                for query_type in type_indexes
            ]
            for hit_type in type_indexes
        ]
        self._create_updaters()

    def _create_updaters(self) -> None:
        self._updaters = [[IndexUpdater(index) for index in indexes] for indexes in self.by_type]

    def move_to(self, runtime: Runtime, embeddings: FloatArray) -> None:
        """Moves each index to the GPU of `runtime`, unless it is too small or the transfer fails."""
        for indexes in self.by_type:
            for index in indexes:
                index.move_to(runtime, embeddings)
        self._create_updaters()

    @property
    def needs_rebuild(self) -> bool:
        """Whether a new checkpoint would substantially improve any index."""
        return any(updater.needs_rebuild for updaters in self._updaters for updater in updaters)

    @property
    def has_pending(self) -> bool:
        """Whether any index has changed vectors that require encoding."""
        return any(updater.has_pending for updaters in self._updaters for updater in updaters)

    def get_index(self, type_index: int, metric: Metric) -> Index:
        """Returns the type's index for `metric`, or an exact one if it has none. It records a query."""
        for index, updater in zip(self.by_type[type_index], self._updaters[type_index]):
            if index.metric == metric:
                updater.record_query()
                return index
        primary_index = self.by_type[type_index][0]
        return Index(0, 0, metric) if primary_index.candidate_index else replace(primary_index, metric=metric)

    def copy_query_times(self, source: IndexSet) -> None:
        """Copies each index's `last_query_time` from `source`, the indexes of the previous checkpoint."""
        for type_index, indexes in enumerate(source.by_type):
            query_times = {
                index.metric: updater.last_query_time
                for index, updater in zip(indexes, source._updaters[type_index])
            }
            for index, updater in zip(self.by_type[type_index], self._updaters[type_index]):
                updater.last_query_time = query_times.get(index.metric, updater.last_query_time)

    def record_changes(
        self, embeddings: FloatArray, nodes: IndexArray, types: Array, distances: FloatArray
    ) -> None:
        """Records that the embeddings of `nodes` moved by `distances`. No search may be running."""
        for type_index in set(types.tolist()):
            rows = types == type_index if len(self._updaters) > 1 else slice(None)
            type_nodes, type_distances = nodes[rows], distances[rows]
            for updater in self._updaters[type_index]:
                updater.record_changes(embeddings, type_nodes, type_distances)

    def encode_pending(
        self, embeddings: FloatArray, lock: Callable[[], AbstractContextManager[None]], *, only_active: bool
    ) -> bool:
        """Encodes a batch of pending vectors and adds it under `lock`. Returns False if there are none."""
        for updaters in self._updaters:
            for updater in updaters:
                if updater.has_pending and (updater.is_active or not only_active):
                    updater.encode_batch(embeddings, lock())
                    return True
        return False
