"""The embeddings and example recommendations of a report.

They come from a LocalClient, so they equal a server's responses.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nodekin import Client, FailedPreconditionError, InvalidArgumentError, Node
from nodekin_api.temporary_store import get_features, open_temporary_store, to_refs
from nodekin_graph.adjacency import Adjacency, get_links
from nodekin_graph.arrays import BoolArray, FloatArray, IndexArray
from nodekin_graph.errors import InputError
from nodekin_graph.graph import Graph
from nodekin_graph.ids import pack_ids
from nodekin_graph.model.directory import Model
from nodekin_graph.schema import Channel
from nodekin_models.data.targets import get_target_channel

MAX_STORED_NODES = 3000
MAX_QUERY_NODES = 40
MAX_QUERY_NEIGHBORS = 6
EXAMPLE_COUNT = 4
HITS_PER_EXAMPLE = 5
CAUSES_PER_HIT = 2


class NodeLabel(NamedTuple):
    """How the page displays a node."""

    id: str
    title: str  # its first non-empty text or category value


class ExplainedHit(NamedTuple):
    """A hit, with the neighbors whose removal lowers its score most, and each one's decrease."""

    item: NodeLabel
    score: float
    causes: list[tuple[NodeLabel, float]]


class NeighborWeights(NamedTuple):
    """The aggregation weight of one neighbor. Each field sums to 1 over a node and its neighbors."""

    neighbor: NodeLabel | None  # None for the node itself
    mean: float  # over layers and heads
    most_selective_head: float
    gcn: float  # the weight that a GCN derives from the two degrees alone


class Example(NamedTuple):
    """The recommendations for one query node."""

    original: NodeLabel  # the stored node from which its features and neighbors were copied
    neighbors: list[NodeLabel]
    hits: list[ExplainedHit]
    weights: list[NeighborWeights]


class Samples(NamedTuple):
    """The data of a report. `types`, `is_unseen` and `embeddings` have one row per sampled stored node."""

    query_type: str
    types: IndexArray
    is_unseen: BoolArray
    embeddings: FloatArray
    query_embeddings: FloatArray
    examples: list[Example]


def collect_samples(model: Model, graph: Graph) -> Samples:
    """Builds a temporary store, and queries it for a deterministic sample of stored and unseen nodes."""
    if not any(len(edges.sources) for edges in graph.edges):
        raise InputError("a report needs edges, but the tables have none; give --edges [SOURCE:TARGET=]FILE")
    with open_temporary_store(model, graph) as client:
        return _Sampler(client, graph, graph.build_adjacency()).collect_samples(model)


class _Sampler(NamedTuple):
    client: Client
    graph: Graph
    adjacency: Adjacency

    def collect_samples(self, model: Model) -> Samples:
        graph = self.graph
        rng = np.random.default_rng(0)
        nodes = np.sort(rng.choice(graph.count, min(graph.count, MAX_STORED_NODES), replace=False))
        channel = get_target_channel(graph, model.manifest.target_relation)
        queries = self._sample_queries(channel, rng)
        return Samples(
            graph.schema.type_names[channel.destination],
            graph.ids.types[nodes].astype(np.int64),
            ~model.get_seen_mask(graph)[nodes] & bool(model.assets.known),
            self.client.embed(to_refs(self.graph, nodes)),
            self.client.embed([query for _, query in queries]),
            [self._build_example(node_index, query) for node_index, query in queries[:EXAMPLE_COUNT]],
        )

    def _sample_queries(self, channel: Channel, rng: np.random.Generator) -> list[tuple[int, Node]]:
        """Returns stored nodes' indexes, each with an anonymous copy of up to `MAX_QUERY_NEIGHBORS` links.

        The result is sorted by descending neighbor count.
        """
        schema = self.graph.schema
        relation_name = schema.relations[channel.relation].name
        type_name = schema.type_names[channel.destination]
        candidate_nodes = np.arange(*self.graph.bounds[channel.destination : channel.destination + 2])
        links = get_links(self.adjacency, candidate_nodes)
        links = links.select(
            (links.slots == channel.slot) & (candidate_nodes[links.destinations] != links.neighbors)
        )
        queries = []
        for row in rng.permutation(np.unique(links.destinations))[:MAX_QUERY_NODES].tolist():
            start, stop = np.searchsorted(links.destinations, [row, row + 1])
            neighbors = to_refs(self.graph, links.neighbors[start:stop][:MAX_QUERY_NEIGHBORS])
            features = get_features(self.graph, candidate_nodes[row])
            query = Node(type=type_name, features=features, neighbors=neighbors, relations=relation_name)
            queries.append((candidate_nodes[row], query))
        return sorted(queries, key=lambda pair: -len(pair[1].neighbors))

    def _build_example(self, node_index: int, query: Node) -> Example:
        original_label = self._to_label(to_refs(self.graph, np.array([node_index]))[0])
        neighbors = list(map(self._to_label, query.neighbors))
        return Example(
            original_label, neighbors, self._explain_hits(query, neighbors), self._compute_weights(query)
        )

    def _explain_hits(self, query: Node, neighbor_labels: list[NodeLabel]) -> list[ExplainedHit]:
        """Returns the query's hits, whose causes are found by removing one neighbor at a time."""
        neighbors: list[Any] = list(query.neighbors)
        hit_type = neighbors[0].type
        if not (hits := self.client.recommend([query], hit_type, HITS_PER_EXAMPLE)[0]):
            return []
        ablated_queries = [
            replace(query, neighbors=neighbors[:index] + neighbors[index + 1 :])
            for index in range(len(neighbors))
        ]
        ablated_scores = [
            {hit.id: hit.score for hit in ablated_hits}
            for ablated_hits in self.client.recommend(ablated_queries, hit_type, HITS_PER_EXAMPLE, among=hits)
        ]
        explained_hits = []
        for hit in hits:
            score_decreases = [hit.score - scores[hit.id] for scores in ablated_scores]
            causes = [
                (label, decrease) for label, decrease in zip(neighbor_labels, score_decreases) if decrease > 0
            ]
            causes.sort(key=lambda cause: -cause[1])
            explained_hits.append(ExplainedHit(self._to_label(hit), hit.score, causes[:CAUSES_PER_HIT]))
        return explained_hits

    def _compute_weights(self, query: Node) -> list[NeighborWeights]:
        """Returns the weights of the query itself and of each neighbor, or [] if the model has none."""
        try:
            explanation = self.client.explain([query])[0]
        except FailedPreconditionError, InvalidArgumentError:
            return []
        # Column 0 is the query itself. An entry without a relation is not a direct neighbor.
        columns = [
            index for index, neighbor in enumerate(explanation.neighbors) if index and neighbor.relation
        ]
        neighbors = [explanation.neighbors[index] for index in columns]
        head_weights = np.vstack(explanation.weights)[:, [0, *columns]]
        neighbor_degrees = [self.adjacency.lengths[self._find_node_index(neighbor)] for neighbor in neighbors]
        gcn_weights = (1.0 + np.array([len(neighbors), *neighbor_degrees])) ** -0.5
        most_selective_head = head_weights[head_weights.std(axis=1).argmax()]
        weights = np.array([head_weights.mean(axis=0), most_selective_head, gcn_weights])
        weights /= np.maximum(weights.sum(axis=1, keepdims=True), 1e-30)
        labels = [None, *map(self._to_label, neighbors)]
        return [NeighborWeights(label, *row) for label, row in zip(labels, weights.T.tolist())]

    def _find_node_index(self, node: Any) -> int:
        """Returns the graph's index of `node`, which is any object with an `id` and a `type`."""
        types = np.array([self.graph.schema.get_type_index(node.type)], np.uint8)
        return int(self.graph.ids.find_ids(pack_ids([node.id]), types)[0])

    def _to_label(self, node: Any) -> NodeLabel:
        features = get_features(self.graph, self._find_node_index(node))
        node_type = self.graph.schema.node_types[self.graph.schema.get_type_index(node.type)]
        titles = (
            features.get(column.name)
            for kind in ("text", "category")
            for column in node_type.columns
            if column.kind == kind
        )
        return NodeLabel(node.id, next(filter(None, titles), ""))
