"""The sampling distributions for predicting the links of one channel."""

import numpy as np

from nodekin_graph.arrays import FloatArray
from nodekin_graph.schema import Channel
from nodekin_models.config import Recipe
from nodekin_models.data.splits import GraphSplit
from nodekin_models.data.svd import Spectrum
from nodekin_models.data.targets import estimate_target_rates, get_channel_links, get_parallel_slots
from nodekin_models.training.tasks.link.teacher import Teacher

POSITIVES_PER_QUERY = 4  # up to this many of each query's target neighbors are always candidates
MAX_QUERY_WEIGHT = 20  # a node is sampled as a query in proportion to its degree, capped at this
REVERSE_CHANNEL_WEIGHT = 0.2  # how often a relation's targets are the queries, relative to its sources


class PredictionTask:
    """The query nodes and candidates of one channel, with their sampling probabilities."""

    def __init__(
        self, split: GraphSplit, channel: Channel, spectrum: Spectrum | None, recipe: Recipe
    ) -> None:
        node_count = split.graph.count
        destinations, neighbors = get_channel_links(split.graph, channel)
        degrees = np.bincount(destinations, minlength=node_count)
        self.channel = channel
        self.teacher: Teacher | None = None
        # With a target relation, the teacher predicts an edge of any parallel relation, and these are the
        # probabilities that such an edge to each node is a target edge.
        self.target_rates: FloatArray | None = None
        if spectrum and len(spectrum.values):
            input_slots = get_parallel_slots(split.graph.schema, channel) if recipe.target_relation else []
            self.teacher = Teacher(spectrum, channel, input_slots)
            if len(input_slots) > 1:
                self.target_rates = estimate_target_rates(split.graph, channel)
        # Each step selects one channel, in proportion to this weight.
        self.weight = len(destinations) * (1.0 if channel.is_primary else REVERSE_CHANNEL_WEIGHT)

        self.query_pool = np.flatnonzero(degrees)
        query_weights = np.minimum(degrees[self.query_pool], MAX_QUERY_WEIGHT)
        self.query_probabilities = query_weights / query_weights.sum()
        # Query nodes are removed from the graph for their step. Removing many more than a quarter of them
        # would make it unlike the served graph.
        self.batch_size = max(1, min(recipe.batch_size, len(self.query_pool) // 4))

        self.candidate_pool = np.flatnonzero(split.get_type_mask(channel.neighbor))
        pool_size = len(self.candidate_pool)
        self.negative_count = (
            8 * pool_size if recipe.sampler == "full" else min(recipe.negatives, 4 * pool_size)
        )

        # The probability that each node is a candidate in a step, for the logQ correction. Without the
        # correction, popular nodes would be penalized for being sampled often.
        query_rates = np.zeros(node_count)
        query_rates[self.query_pool] = self.query_probabilities * self.batch_size
        link_rates = query_rates * np.minimum(POSITIVES_PER_QUERY / np.maximum(degrees, 1), 1)
        positive_rates = np.bincount(neighbors, link_rates[destinations], node_count)
        self.candidate_probabilities = -np.expm1(-positive_rates - self.negative_count / pool_size).astype(
            np.float32
        )
