"""The base class of the tasks `walk` and `label`, which run the network on sampled subgraphs."""

import numpy as np
import torch
from torch import Tensor

from nodekin_graph.arrays import IndexArray
from nodekin_graph.embedder import GraphView
from nodekin_models.data.samplers import Sampler
from nodekin_models.data.svd import Spectrum, fill_missing_vectors, get_largest_relation
from nodekin_models.families.builder import ModelBundle
from nodekin_models.metrics.scoring import compute_row_tables
from nodekin_models.training.forward import run_layer, to_device
from nodekin_models.training.global_attention import Summaries
from nodekin_models.training.tasks.base import Task, TrainingJob

# Each step zeroes this fraction of the known vectors, so that the model also works for unseen nodes.
VECTOR_DROPOUT = 0.3


class SampledTask(Task):
    """A task that embeds a batch of seed nodes from a sampled subgraph. Its known vectors are not trained."""

    def __init__(self, job: TrainingJob, bundle: ModelBundle) -> None:
        super().__init__(job, bundle, job.visible)
        graph, recipe = job.graph, job.recipe
        self.sampler = Sampler(graph, graph.build_adjacency(), recipe, bundle.manifest, self.rng)
        self._encodings = self._compute_encodings(GraphView(self.sampler.adjacency, graph.ids.hashes))
        self._summaries = Summaries(self.network, graph, job.visible, recipe)
        if rank := bundle.manifest.architecture.spectral_rank:
            self.vectors = Spectrum.from_relation(
                graph, get_largest_relation(graph), rank
            ).compute_node_vectors(rank)
            fill_missing_vectors(self.vectors, graph)
            self.vectors *= rank**0.5  # brings the entries near the magnitude of standardized features
        self.optimizer = torch.optim.Adam(
            self.network.parameters(), recipe.learning_rate, weight_decay=recipe.weight_decay, fused=True
        )

    def _update_summaries(self) -> None:
        if self._summaries:
            self.network.eval()
            adjacency = self.sampler.adjacency
            compute_row_tables(
                self.embedder, self.inputs, self.job.graph, adjacency, self.vectors, self._summaries
            )

    def _embed_seeds(self, seeds: IndexArray) -> Tensor:
        """Returns the embeddings of distinct `seeds`, with gradients."""
        network, device = self.network, self.job.device
        subgraph = self.sampler.sample_subgraph(seeds)
        vectors = self.vectors[subgraph.nodes]
        if network.training and vectors.size:
            vectors[self.rng.random(len(vectors)) < VECTOR_DROPOUT] = 0
        degrees = to_device(subgraph.degrees, device)
        x = self.inputs.get_input_rows(subgraph.nodes, vectors)
        if self._encodings.size:
            x = np.hstack([x, self._encodings[subgraph.nodes]])
        table = network.compute_first_rows(to_device(x, device), degrees)
        for layer_index, (layer, neighbor_lists) in enumerate(zip(network.layers, subgraph.neighbor_lists)):
            self_rows = table[: len(neighbor_lists.lists.starts)]
            table = run_layer(
                network, layer_index, self_rows, table, neighbor_lists, degrees, self.rng, layer.has_self_term
            )
        return table
