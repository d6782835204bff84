"""Evaluates a temporal model and the baselines on the latest events, each scored from earlier events."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np

from nodekin_graph.arrays import Array, BoolArray, IndexArray
from nodekin_graph.errors import InputError, quote_value
from nodekin_graph.events import Events
from nodekin_graph.features.text_model import TextModel
from nodekin_graph.graph import Graph
from nodekin_graph.inference.full_graph import embed_graph
from nodekin_graph.temporal.entry_index import EntryIndex
from nodekin_graph.temporal.history import History
from nodekin_models.data.targets import merge_parallel_events, select_target_events
from nodekin_models.evaluation.result import MODEL_METHOD
from nodekin_models.metrics.events import compute_average_precision, sample_targets, score_pairs
from nodekin_models.recipe import Recipe, parse_recipe
from nodekin_models.training.tasks.temporal_link import EventTask
from nodekin_models.training.trainer import TrainingOutcome, train

MIN_EVENT_COUNT = 200
SPLIT_QUANTILES = (0.7, 0.85)  # the time quantiles at which the validation set and the test set start
HIDDEN_NODE_FRACTION = 0.1
HISTORICAL_NEGATIVE_EVENTS = 50  # historical negatives come from this many of the source's latest events
PUBLISHED_EDGE_BANK_BATCH = 200  # the published EdgeBank updates its memory after this many events

# Takes events and several arrays of targets, and returns one array of scores for each array of targets.
type EventScorer = Callable[[Events, list[IndexArray]], list[Array]]


class EventSplit:
    """Splits events by time into training, validation and test sets, and hides some nodes from training."""

    def __init__(self, graph: Graph, seed: int, target_relation: str | None = None) -> None:
        event_count = 0 if graph.events is None else len(graph.events.times)
        if graph.events is None or event_count < MIN_EVENT_COUNT:
            raise InputError(
                f"evaluating a temporal model requires at least {MIN_EVENT_COUNT} events, got {event_count}; "
                "pass them with --edges FILE --time COLUMN"
            )
        self.graph = graph
        self.events = events = graph.events
        self._seed = seed
        self._rng = np.random.default_rng([seed, 3])
        boundaries = np.searchsorted(events.times, np.quantile(events.times, SPLIT_QUANTILES), "right")
        self._validation_start, self._test_start = boundaries.tolist()
        if not 0 < self._validation_start < self._test_start < event_count:
            raise InputError(
                f"cannot split the {event_count:,} events into training, validation and test sets: "
                "they have only "
                f"{len(np.unique(events.times)):,} distinct times, so one set would be empty; "
                "check the --time column"
            )
        later_nodes = np.unique(np.concatenate(events.select(slice(self._validation_start, None))[:2]))
        hidden_count = min(len(later_nodes), int(HIDDEN_NODE_FRACTION * graph.get_linked_mask().sum()))
        self._is_hidden = np.isin(
            np.arange(graph.count), self._rng.choice(later_nodes, hidden_count, replace=False)
        )
        self._is_visible_event = ~self._is_hidden[events.sources] & ~self._is_hidden[events.targets]
        self._is_seen = (
            self._truncate_graph(self._validation_start).select_nodes(~self._is_hidden).get_linked_mask()
        )
        self._target_relation = target_relation
        self._population = merge_parallel_events(graph.schema, events, target_relation)
        targets = select_target_events(graph.schema, events, target_relation)
        target_boundaries = np.searchsorted(targets.times, events.times[boundaries]).tolist()
        self._validation = targets.select(slice(*target_boundaries))
        self.test = targets.select(slice(target_boundaries[1], None))
        if not len(self._validation.times) or not len(self.test.times):
            raise InputError(
                f"--target-relation {quote_value(target_relation)} has {len(self._validation.times):,} new "
                f"pairs in the validation set and {len(self.test.times):,} in the test set; "
                "expected at least 1 in each"
            )

    def train_model(self, recipe: Recipe, text_model: TextModel | None = None) -> TrainingOutcome:
        """Trains on the training set without the hidden nodes. The validation set selects the epoch."""
        training_count = np.count_nonzero(self._is_visible_event[: self._validation_start])
        total_count = np.count_nonzero(self._is_visible_event[: self._test_start])
        recipe = msgspec.structs.replace(
            recipe,
            seed=recipe.seed + self._seed,
            validation_share=float(1 - training_count / total_count),
            transductive=False,
        )
        graph = replace(self._truncate_graph(self._test_start), held_out=self._is_hidden)
        return train(graph, recipe, text_model=text_model)

    def evaluate_model(
        self, outcome: TrainingOutcome, with_static: bool = True
    ) -> dict[str, dict[str, float]]:
        """Returns the average precision on the test set, by scenario and method.

        `with_static` adds a static GraphSAGE baseline, which has to be trained. With a target relation, only
        new pairs are predicted, so EdgeBank and historical negatives do not apply.
        """
        assert isinstance(outcome.task, EventTask)
        scorers: dict[str, EventScorer] = {
            MODEL_METHOD: partial(score_pairs, *outcome.task.replay_events(self.events))
        }
        if self._target_relation is None:
            scorers["EdgeBank"] = self._compute_edge_bank_scores
            scorers["EdgeBank, as published"] = partial(self._compute_edge_bank_scores, is_published=True)
        scorers["recent popularity"] = self._fit_recent_popularity()
        if with_static:
            scorers["static GraphSAGE"] = self._fit_static_model()
        results: dict[str, dict[str, float]] = {}
        has_unseen = ~self._is_seen[self.test.sources] | ~self._is_seen[self.test.targets]
        for node_group, mask in (
            ("all", np.ones_like(has_unseen)),
            ("known", ~has_unseen),
            ("unseen", has_unseen),
        ):
            events = self.test.select(mask)
            if not len(events.times):
                continue
            negatives = [
                sample_targets(events, events if node_group == "unseen" else self._population, self._rng)
            ]
            if self._target_relation is None:
                negatives.append(self._sample_historical_negatives(events, negatives[0]))
            for method, scorer in scorers.items():
                positive_scores, *negative_score_arrays = scorer(events, [events.targets, *negatives])
                for negative_kind, negative_scores in zip(("random", "historical"), negative_score_arrays):
                    scores_by_method = results.setdefault(
                        f"{node_group} nodes, {negative_kind} negatives", {}
                    )
                    scores_by_method[method] = compute_average_precision(positive_scores, negative_scores)
        return results

    def _truncate_graph(self, event_count: int) -> Graph:
        return self.graph.with_events(self.events.select(slice(event_count)))

    def _sample_historical_negatives(self, events: Events, fallbacks: IndexArray) -> IndexArray:
        """Samples a recent neighbor of each source other than the target, or else uses `fallbacks`."""
        schema = msgspec.structs.replace(self.graph.schema, directed=False)
        history = History.from_events(schema, self.events, self.graph.ids.hashes)
        entry_index = EntryIndex(history)
        entries = entry_index.get_entries_before(events.sources, events.times, HISTORICAL_NEGATIVE_EVENTS)
        neighbors = entry_index.neighbors[entries]
        relations = history.get_events(entry_index.event_indexes[entries].ravel()).relations.reshape(
            entries.shape
        )
        is_eligible: BoolArray = (
            (entries > 0) & (neighbors != events.targets[:, None]) & (relations == events.relations[:, None])
        )
        columns = (np.random.default_rng(self._seed).random(is_eligible.shape) * is_eligible).argmax(axis=1)
        return np.where(is_eligible.any(axis=1), neighbors[np.arange(len(columns)), columns], fallbacks)

    def _compute_edge_bank_scores(
        self, events: Events, target_arrays: list[IndexArray], is_published: bool = False
    ) -> list[Array]:
        """Scores 1 for a pair that has an earlier event, and otherwise 0 (Poursafaei et al. 2022).

        The published variant always distinguishes directions, and updates its memory only between batches.
        """
        history, times = self.events, events.times
        if is_published:
            history = history.select(
                self._is_visible_event | (np.arange(len(history.times)) >= self._validation_start)
            )
            times = times[np.arange(len(times)) // PUBLISHED_EDGE_BANK_BATCH * PUBLISHED_EDGE_BANK_BATCH]

        def pack_pairs(sources: IndexArray, targets: IndexArray) -> IndexArray:
            if not is_published and not self.graph.schema.directed:
                sources, targets = np.sort([sources, targets], axis=0)
            return np.asarray(sources << 32 | targets)

        known_pairs, first_events = np.unique(pack_pairs(history.sources, history.targets), return_index=True)
        scores = []
        for targets in target_arrays:
            pairs = pack_pairs(events.sources, targets)
            indices = np.minimum(np.searchsorted(known_pairs, pairs), len(known_pairs) - 1)
            scores.append((known_pairs[indices] == pairs) & (history.times[first_events[indices]] < times))
        return scores

    def _fit_recent_popularity(self) -> EventScorer:
        """Returns a scorer that counts a target's occurrences in the latest events of the whole graph.

        The validation set selects the number of events in that window.
        """
        event_count = len(self.events.times)
        # Each key is one occurrence of a node in an event. They sort by node, and then by event index.
        keys = np.sort(
            np.concatenate([nodes * event_count + np.arange(event_count) for nodes in self.events[:2]])
        )

        def count_occurrences(
            window_size: int, events: Events, target_arrays: list[IndexArray]
        ) -> list[Array]:
            stops = np.searchsorted(self.events.times, events.times)
            starts = np.maximum(stops - window_size, 0)
            return [
                np.searchsorted(keys, targets * event_count + stops)
                - np.searchsorted(keys, targets * event_count + starts)
                for targets in target_arrays
            ]

        validation_events = self._validation
        target_arrays = [
            validation_events.targets,
            sample_targets(validation_events, self._population, self._rng),
        ]
        best_window_size = max(
            (4**power for power in range(2, 10)),
            key=lambda size: compute_average_precision(
                *count_occurrences(size, validation_events, target_arrays)
            ),
        )
        return partial(count_occurrences, best_window_size)

    def _fit_static_model(self) -> EventScorer:
        """Trains the default model without times, and embeds the graph as it was before the test set."""
        schema = msgspec.structs.replace(self.graph.schema, temporal=False, event_columns=())
        training_graph, embedded_graph = (
            replace(self._truncate_graph(event_count), schema=schema, events=None)
            for event_count in (self._validation_start, self._test_start)
        )
        recipe = parse_recipe({"seed": self._seed, "target_relation": self._target_relation})
        task = train(replace(training_graph, held_out=self._is_hidden), recipe).task
        encode = partial(task.inputs.get_input_range, task.vectors)
        adjacency = embedded_graph.build_adjacency()
        embeddings = embed_graph(task.embedder, embedded_graph, adjacency, threads=1, encode=encode)[-1]
        return lambda events, target_arrays: [
            (embeddings[events.sources] * embeddings[targets]).sum(axis=1) for targets in target_arrays
        ]
