"""Selects the data on which a retrained model is compared with the model that it would replace.

The comparison is fair only on data that the serving model was not trained on either.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nodekin_graph.arrays import BoolArray
from nodekin_graph.events import Events
from nodekin_graph.graph import Graph
from nodekin_graph.model.comparison import MIN_QUERY_COUNT
from nodekin_graph.model.directory import Model
from nodekin_models.data.examples import get_example_source
from nodekin_models.data.splits import MAX_TEST_NODES, TEST_FRACTION

# The fractions of the examples. More than the first is held out only if many have the same time.
HELD_OUT_FRACTION = 0.1
MAX_HELD_OUT_FRACTION = 0.5


class Holdout(NamedTuple):
    """The examples that both models must predict, and the graph on which the candidate may be trained."""

    examples: Events  # each source is a query node; an undated edge has the time -inf
    training_graph: Graph | None  # None if nothing is held out, so that the examples are training data
    description: str

    @property
    def query_count(self) -> int:
        return len(np.unique(self.examples.sources))


def select_holdout(graph: Graph, serving_model: Model, target_relation: str | None) -> Holdout:
    """Returns the first of three kinds of holdout that has MIN_QUERY_COUNT query nodes, or else the last.

    They are the latest events, the query nodes unseen by `serving_model`, and a sample of all examples.
    """
    examples = get_example_source(graph.schema).list_examples(graph, target_relation)
    rng = np.random.default_rng(0)
    holdout = _hold_out_latest_events(graph, examples, serving_model.manifest.latest_event_time)
    holdout = holdout or _hold_out_unseen_nodes(graph, examples, serving_model.get_seen_mask(graph), rng)
    reason = "the store has too little that is new to both models"
    return holdout or sample_training_data(graph, target_relation, reason)


def sample_training_data(graph: Graph, target_relation: str | None, reason: str) -> Holdout:
    """Returns a random sample of the examples, without a holdout. The description includes `reason`."""
    examples = get_example_source(graph.schema).list_examples(graph, target_relation)
    is_sampled = np.random.default_rng(0).random(len(examples.times)) < 2 * HELD_OUT_FRACTION
    return Holdout(examples.select(is_sampled), None, f"training data, because {reason}")


def _hold_out_latest_events(graph: Graph, examples: Events, serving_time: float | None) -> Holdout | None:
    """Holds out the later half of the examples after `serving_time`, or all of them if half is too few."""
    if serving_time is None or graph.events is None:
        return None
    new_times = np.sort(examples.times[examples.times > serving_time])
    max_held_out_count = int(HELD_OUT_FRACTION * len(examples.times))
    for held_out_count in (
        min(len(new_times) // 2, max_held_out_count),
        min(len(new_times), max_held_out_count),
    ):
        if not held_out_count:
            continue
        cutoff = new_times[-held_out_count]
        is_held_out = examples.times >= cutoff
        if is_held_out.mean() > MAX_HELD_OUT_FRACTION:
            continue
        is_early = graph.events.times < cutoff
        if holdout := _create_holdout(
            examples.select(is_held_out),
            graph.with_events(graph.events.select(is_early)),
            f"the latest {np.count_nonzero(~is_early):,} events, which were held out",
        ):
            return holdout
    return None


def _hold_out_unseen_nodes(
    graph: Graph, examples: Events, is_seen: BoolArray, rng: np.random.Generator
) -> Holdout | None:
    query_nodes, example_counts = np.unique(examples.sources, return_counts=True)
    unseen_nodes = query_nodes[~is_seen[query_nodes] & (example_counts >= 2)]
    held_out_count = min(len(unseen_nodes), MAX_TEST_NODES, int(TEST_FRACTION * len(query_nodes)))
    if held_out_count < MIN_QUERY_COUNT:
        return None
    is_held_out = np.zeros(graph.count, np.bool_)
    is_held_out[rng.choice(unseen_nodes, held_out_count, replace=False)] = True
    return _create_holdout(
        examples.select(is_held_out[examples.sources]),
        replace(graph.select_nodes(~is_held_out), held_out=is_held_out),
        "the edges of new nodes, which were held out",
    )


def _create_holdout(examples: Events, training_graph: Graph, description: str) -> Holdout | None:
    """Returns a holdout of the `examples` that can be scored, or None if they have too few query nodes."""
    examples = get_example_source(training_graph.schema).select_scorable_examples(examples, training_graph)
    holdout = Holdout(examples, training_graph, description)
    return holdout if holdout.query_count >= MIN_QUERY_COUNT else None
