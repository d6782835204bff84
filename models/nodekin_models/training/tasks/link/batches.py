"""Samples training batches in which some nodes simulate unseen nodes.

A query node is removed from the graph for its step. It aggregates a few of its neighbors, no node aggregates
it, and it must rank its other neighbors above sampled candidates. That is the task of `recommend`.
"""

from typing import NamedTuple

import numpy as np

from nodekin_graph.adjacency import Links, build_request_adjacency
from nodekin_graph.arrays import BoolArray, FloatArray, IndexArray
from nodekin_graph.blocks import NeighborLists
from nodekin_graph.embedder import Embedder
from nodekin_graph.sampling import get_visible_links, shuffle_positions
from nodekin_models.config import Recipe
from nodekin_models.data.samplers import Sampler, renumber_neighbors
from nodekin_models.data.splits import GraphSplit
from nodekin_models.data.svd import Spectrum
from nodekin_models.data.targets import select_distinct_neighbors, split_neighbors
from nodekin_models.training.tasks.link.prediction_task import POSITIVES_PER_QUERY, PredictionTask

MAX_UNSEEN_INPUT_EDGES = 15  # of a query that simulates an unseen node
MAX_AGGREGATED_EDGES = 64  # of any query; further input edges count only in its degree and its targets
STORED_QUERY_FRACTION = 0.15  # these queries keep their edges and their vector, to simulate stored nodes
NEW_ITEM_FRACTION = 0.1  # these candidates get no vector and at most a few edges, to simulate new items
NEW_ITEM_BOOST = 4.5  # divides new items' odds in the loss, so that the network learns to score them higher
# The fraction of the other nodes whose vector is zeroed, and also the fraction of steps in which all are.
VECTOR_DROPOUT = 0.015
# The teacher's fraction of a query's target distribution is
# TEACHER_WEIGHT * (1 - TEACHER_DISCOUNT / input edges), since it is less accurate with few input edges.
# The real target edges get the remainder.
TEACHER_WEIGHT = 0.95
TEACHER_DISCOUNT = 0.6

type MatrixIndices = tuple[IndexArray, IndexArray]  # rows and columns of a [queries, candidates] matrix


class Batch(NamedTuple):
    """The inputs and targets of one step.

    `nodes` holds the queries, then the candidates, and then the queries' remaining neighbors. The nodes after
    the queries are called the stored nodes.
    """

    nodes: IndexArray
    lacks_vector: BoolArray  # [nodes]
    degrees: FloatArray  # [nodes, 1]
    encodings: FloatArray  # [nodes, encoding width]
    query_lists: NeighborLists  # as indices into the stored nodes followed by `set_members`
    set_members: IndexArray  # further nodes of the queries' attention sets, whose cached rows are used
    stored_lists: list[NeighborLists]  # for each layer, the stored nodes' neighbors as graph indices
    targets: FloatArray  # [queries, candidates] probabilities, which sum to at most 1 in each row
    odds_multipliers: FloatArray  # [candidates]
    input_indices: MatrixIndices  # input neighbors are never recommended, so the loss masks them


class BatchSampler:
    """Samples batches from the predicted channels that have edges, each in proportion to its weight."""

    def __init__(
        self,
        split: GraphSplit,
        spectra: dict[int, Spectrum],
        recipe: Recipe,
        embedder: Embedder,
        encodings: FloatArray,
        rng: np.random.Generator,
    ) -> None:
        graph = split.graph
        self._recipe = recipe
        self._embedder = embedder
        self._encodings = encodings
        self._rng = rng
        self._sampler = Sampler(graph, split.adjacency, recipe, embedder.manifest, rng)
        self._local_indices = np.full(graph.count, -1)  # scratch space, which is all -1 between calls
        self.prediction_tasks = [
            PredictionTask(split, channel, spectra.get(channel.relation), recipe)
            for channel in graph.schema.channels
            if recipe.target_relation is None or channel.relation == split.channel.relation
            if (graph.edges[channel.relation].sources != graph.edges[channel.relation].targets).any()
        ]

    def sample_batch(self) -> Batch:
        """Samples one batch. No node in it aggregates a query node."""
        rng, is_excluded = self._rng, self._sampler.excluded
        task_weights = np.array([task.weight for task in self.prediction_tasks])
        task = self.prediction_tasks[rng.choice(len(task_weights), p=task_weights / task_weights.sum())]
        queries = self._sample_queries(task)
        query_count = len(queries)
        is_excluded[queries] = True
        is_stored = rng.random(query_count) < STORED_QUERY_FRACTION
        input_links, target_links = self._split_query_links(queries, is_stored, task)
        candidates = self._sample_candidates(target_links, task)
        is_new_item = rng.random(len(candidates)) < NEW_ITEM_FRACTION
        aggregated_links = input_links.select(shuffle_positions(input_links, rng) < MAX_AGGREGATED_EDGES)
        stored_nodes = np.concatenate([candidates, np.setdiff1d(aggregated_links.neighbors, candidates)])
        stored_lists, stored_degrees, new_item_links = self._sample_stored_lists(stored_nodes, is_new_item)
        query_lists, set_members = self._build_query_lists(aggregated_links, queries, stored_nodes)
        nodes = np.concatenate([queries, stored_nodes])
        encodings = self._encodings[nodes]
        if self._embedder.encodings:
            new_items = query_count + np.flatnonzero(is_new_item)
            encodings[new_items] = self._encode_unseen(new_item_links, len(new_items))
            encodings[:query_count][~is_stored] = self._encode_unseen(input_links, query_count)[~is_stored]
        is_excluded[queries] = False

        boost_factors = np.where(is_new_item, 1 / NEW_ITEM_BOOST, 1).astype(np.float32)
        return Batch(
            nodes=nodes,
            lacks_vector=np.concatenate(
                [~is_stored, self._sample_vector_dropout(len(stored_nodes), is_new_item)]
            ),
            degrees=np.concatenate([self._compute_degrees(input_links, query_count), stored_degrees]),
            encodings=encodings,
            query_lists=query_lists,
            set_members=set_members,
            stored_lists=stored_lists,
            targets=self._compute_targets(task, query_count, input_links, target_links, candidates),
            odds_multipliers=boost_factors / task.candidate_probabilities[candidates],
            input_indices=self._find_matrix_indices(input_links, candidates),
        )

    def _sample_queries(self, task: PredictionTask) -> IndexArray:
        if self._recipe.sampler != "cluster":
            return self._rng.choice(
                task.query_pool, task.batch_size, replace=False, p=task.query_probabilities
            )
        query_pool = self._sampler.split_batches(task.query_pool)[0]
        self._sampler.restrict_to_partitions(query_pool)
        return self._rng.choice(query_pool, max(1, min(task.batch_size, len(query_pool) // 4)), replace=False)

    def _split_query_links(
        self, queries: IndexArray, is_stored: BoolArray, task: PredictionTask
    ) -> tuple[Links, Links]:
        """Splits the queries' links into input edges and target edges.

        With a teacher, queries in `is_stored` keep nearly all edges as input, because their learned vectors
        would leak the targets.
        """
        query_count = len(queries)
        links = get_visible_links(self._sampler.adjacency, queries, self._sampler.excluded)
        distinct_links = select_distinct_neighbors(links, task.channel.slot)
        degrees = np.bincount(distinct_links.destinations, minlength=query_count)
        partial_counts = degrees * self._rng.uniform(0.3, 0.9, query_count)
        unseen_counts = np.minimum(
            self._rng.integers(0, MAX_UNSEEN_INPUT_EDGES + 1, query_count), partial_counts + 1
        )
        input_counts = np.where(is_stored, degrees if task.teacher else partial_counts, unseen_counts)
        return split_neighbors(links, task.channel.slot, input_counts.astype(np.int64), self._rng)

    def _sample_candidates(self, target_links: Links, task: PredictionTask) -> IndexArray:
        positives = target_links.neighbors[shuffle_positions(target_links, self._rng) < POSITIVES_PER_QUERY]
        candidates = np.union1d(positives, self._rng.choice(task.candidate_pool, task.negative_count))
        return candidates[~self._sampler.excluded[candidates]]

    def _sample_vector_dropout(self, stored_count: int, is_new_item: BoolArray) -> BoolArray:
        """Returns a mask of the stored nodes whose vector is zeroed, which includes all new items."""
        random_values = self._rng.random(stored_count)
        dropout_probability = 1 if self._rng.random() < VECTOR_DROPOUT else VECTOR_DROPOUT
        lacks_vector = random_values < dropout_probability
        lacks_vector[: len(is_new_item)] |= is_new_item
        return lacks_vector

    def _sample_stored_lists(
        self, stored_nodes: IndexArray, is_new_item: BoolArray
    ) -> tuple[list[NeighborLists], FloatArray, Links]:
        """Returns the stored nodes' neighbor lists for each layer, their degrees, and the new items' links.

        `is_new_item` covers the candidates, which are the only stored nodes that the last layer computes.
        """
        new_items = np.flatnonzero(is_new_item)
        new_item_links = self._sampler.sample_neighbors(stored_nodes[new_items], 0)
        # Half of the new items get no edge, and the others get 1 to 5.
        edge_counts = np.maximum(self._rng.integers(-4, 6, len(new_items)), 0)
        positions = shuffle_positions(new_item_links, self._rng)
        new_item_links = new_item_links.select(positions < edge_counts[new_item_links.destinations])
        degrees = self._sampler.degrees[stored_nodes]
        degrees[new_items] = self._compute_degrees(new_item_links, len(new_items))
        lists_by_depth = []
        for depth in range(self._recipe.layers):
            node_count = len(stored_nodes) if depth else len(is_new_item)
            regular_rows = np.delete(np.arange(node_count), new_items)
            links = self._sampler.sample_neighbors(stored_nodes[regular_rows], depth)
            links = links.select(links.neighbors != stored_nodes[regular_rows[links.destinations]])
            links = Links.concatenate(
                [
                    new_item_links._replace(destinations=new_items[new_item_links.destinations]),
                    links._replace(destinations=regular_rows[links.destinations]),
                ]
            )
            lists_by_depth.append(self._sampler.build_neighbor_lists(links, stored_nodes[:node_count]))
        return lists_by_depth[::-1], degrees, new_item_links

    def _build_query_lists(
        self, links: Links, queries: IndexArray, stored_nodes: IndexArray
    ) -> tuple[NeighborLists, IndexArray]:
        """Returns `Batch.query_lists` and `Batch.set_members`."""
        query_lists = self._sampler.build_neighbor_lists(links, queries)
        all_members = () if query_lists.extra_channels is None else query_lists.lists.neighbors
        set_members = np.setdiff1d(all_members, stored_nodes).astype(np.int64)
        table_nodes = np.concatenate([stored_nodes, set_members])
        self._local_indices[table_nodes] = np.arange(len(table_nodes))
        query_lists = renumber_neighbors(query_lists, self._local_indices)
        self._local_indices[table_nodes] = -1
        return query_lists, set_members

    def _encode_unseen(self, links: Links, node_count: int) -> FloatArray:
        """Returns the structural encodings of `node_count` unseen nodes that have `links`."""
        assert self._embedder.encodings
        request_adjacency = build_request_adjacency(links, node_count)
        return self._embedder.encodings(
            self._embedder.describe_unseen(request_adjacency, self._sampler.combined_graph)
        )

    def _compute_targets(
        self,
        task: PredictionTask,
        query_count: int,
        input_links: Links,
        target_links: Links,
        candidates: IndexArray,
    ) -> FloatArray:
        """Returns each query's target distribution: a mixture of the teacher's and the real target edges."""
        targets = np.zeros((query_count, len(candidates)), np.float32)
        teacher_weights = np.zeros(query_count, np.float32)
        if task.teacher:
            # Once squared, these scales divide each score by its candidate's sampling probability.
            column_scales = task.candidate_probabilities[candidates] ** -0.5
            if task.target_rates is not None:
                column_scales *= np.sqrt(task.target_rates[candidates])
            scores = task.teacher.compute_scores(
                input_links, query_count, candidates, column_scales
            ).square_()
            targets = scores.numpy()
            targets[self._find_matrix_indices(input_links, candidates)] = 0
            input_counts = np.maximum(np.bincount(input_links.destinations, minlength=query_count), 1)
            row_sums = scores.sum(1).numpy()
            teacher_weights[:] = TEACHER_WEIGHT * (1 - TEACHER_DISCOUNT / input_counts) * (row_sums > 1e-30)
            targets *= (teacher_weights / np.maximum(row_sums, 1e-30))[:, None]
        rows, columns = self._find_matrix_indices(target_links, candidates)
        targets[rows, columns] += (1 - teacher_weights[rows]) / np.bincount(rows)[rows]
        return targets

    def _compute_degrees(self, links: Links, node_count: int) -> FloatArray:
        weights = links.weights if self._embedder.manifest.sends_degree else None
        return np.bincount(links.destinations, weights, node_count)[:, None].astype(np.float32)

    def _find_matrix_indices(self, links: Links, candidates: IndexArray) -> MatrixIndices:
        """Returns the query index and the candidate index of each link whose neighbor is a candidate."""
        self._local_indices[candidates] = np.arange(len(candidates))
        columns = self._local_indices[links.neighbors]
        self._local_indices[candidates] = -1
        return links.destinations[columns >= 0], columns[columns >= 0]
