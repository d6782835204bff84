"""Link prediction for temporal models: classifies each event against negative samples, in time order."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from nodekin_graph.arrays import Array, FloatArray, IndexArray, split_range
from nodekin_graph.embedder import GraphView
from nodekin_graph.errors import InputError, quote_value
from nodekin_graph.events import Events
from nodekin_graph.temporal.history import History
from nodekin_graph.temporal.memory import Timeline
from nodekin_models.data.splits import GraphSplit
from nodekin_models.data.targets import merge_parallel_events, select_target_events
from nodekin_models.metrics.events import compute_average_precision, sample_targets, score_pairs
from nodekin_models.ranking.embedders import LaterEventEmbedder
from nodekin_models.ranking.fit import RankerData
from nodekin_models.training.forward import to_device
from nodekin_models.training.gather import SharedTable
from nodekin_models.training.tasks.base import Task, TrainingJob, ValidationScores

MIN_VALIDATION_EVENTS = 20
MAX_VALIDATION_EVENTS = 20_000
CHUNK_NODES = 8192
# A warm start trains on the events after its parent's latest one, and on at least this fraction of all.
WARM_EVENT_FRACTION = 0.25
WARM_LR_MULTIPLIER = 0.3


class EventTask(Task):
    """Scores each event from strictly earlier events, as serving does.

    Gradients flow through the last update of each memory, and no further back.
    """

    score_name = "average precision"
    score_tolerance = 0.001

    def __init__(self, job: TrainingJob) -> None:
        graph, recipe = job.graph, job.recipe
        super().__init__(job, job.create_model(graph, job.visible), job.visible)
        assert graph.events is not None
        self._events = graph.events
        self._population = merge_parallel_events(graph.schema, graph.events, recipe.target_relation)
        validation_fraction = 0 if job.parent else recipe.validation_share
        self._training_count = _count_training_events(graph.events.times, validation_fraction)
        self._training_targets, self._validation_targets = self._select_targets()
        self.steps = math.ceil(len(self._training_targets.times) / recipe.batch_size)
        self._encodings = self._compute_encodings(GraphView(graph.build_adjacency(), graph.ids.hashes))
        # Only the loss uses this bias. It changes no ranking, so it is not saved with the model.
        self._bias = nn.Parameter(torch.full((), -1.0, device=job.device))
        parameters = [*self.network.parameters(), self._bias]
        self.optimizer = torch.optim.AdamW(parameters, weight_decay=recipe.weight_decay, fused=True)

    def run_epoch(self, epoch_index: int) -> Iterator[float]:
        """Replays the training events once. The learning rate decays linearly to zero over all epochs."""
        graph, recipe = self.job.graph, self.job.recipe
        targets, population = self._training_targets, self._population.select(slice(self._training_count))
        timeline = Timeline(self.bundle.manifest, self.embedder.backend, History(graph.schema))
        negatives = [sample_targets(targets, population, self.rng) for _ in range(recipe.negatives)]
        batch_ranges = split_range(0, len(targets.times), recipe.batch_size)
        learning_rate = recipe.learning_rate * (WARM_LR_MULTIPLIER if self.job.parent else 1)
        observed_count = 0
        for step, (start, stop) in enumerate(batch_ranges, epoch_index * self.steps):
            lr_multiplier = 1 - step / (recipe.epochs * self.steps)
            self.optimizer.param_groups[0]["lr"] = learning_rate * lr_multiplier
            batch = targets.select(slice(start, stop))
            event_count = int(np.searchsorted(self._events.times, batch.times[-1], "right"))
            events = self._events.select(slice(observed_count, event_count))
            observed_count = event_count
            self.network.eval()
            timeline.apply_change(timeline.history.add_events(events, graph.ids.hashes))
            self.network.train()
            loss = self._compute_loss(timeline, batch, [nodes[start:stop] for nodes in negatives])
            yield self._step_optimizer(loss, max_gradient_norm=1.0)

    def compute_validation_scores(self) -> ValidationScores | None:
        events = self._validation_targets
        if not len(events.times):
            return None
        events = events.select(slice(None, None, 1 + len(events.times) // MAX_VALIDATION_EVENTS))
        negatives = sample_targets(events, self._population, np.random.default_rng(0))
        timeline, table = self.replay_events(self._events)
        average_precision = compute_average_precision(
            *score_pairs(timeline, table, events, [events.targets, negatives])
        )
        return {"score": average_precision, "average_precision": average_precision}

    def get_ranker_data(self) -> RankerData:
        split = GraphSplit.from_target(self.job.graph, self.job.visible, self.job.recipe.target_relation)
        last_training_time = self._events.times[self._training_count - 1]
        return RankerData(
            split, split, LaterEventEmbedder(*self.replay_events(self._events), last_training_time)
        )

    def replay_events(self, events: Events) -> tuple[Timeline, FloatArray]:
        """Returns the timeline of `events` under the current weights, and every node's first row."""
        self.network.eval()
        graph, backend = self.job.graph, self.embedder.backend
        chunks = []
        for start, stop in split_range(0, graph.count, CHUNK_NODES):
            x = self._get_input_rows(np.arange(start, stop))
            chunks.append(backend.compute_first_rows(x, np.zeros((len(x), 1), np.float32)))
        history = History.from_events(graph.schema, events, graph.ids.hashes)
        return Timeline(self.bundle.manifest, backend, history), np.concatenate(chunks)

    def get_model_tensors(self) -> dict[str, Tensor]:
        return super().get_model_tensors() | {"bias": self._bias.detach()}

    def _format_validation(self, scores: ValidationScores) -> str:
        return f"latest events, against random ones: average precision {scores['average_precision']:.3f}"

    def _select_targets(self) -> tuple[Events, Events]:
        """Returns the events to predict in training and in validation."""
        schema, target_relation = self.job.graph.schema, self.job.recipe.target_relation
        training_events = self._events.select(slice(self._training_count))
        training_targets = select_target_events(schema, training_events, target_relation)
        if not len(training_targets.times):
            raise InputError(
                f"--target-relation {quote_value(target_relation)} has no event among the "
                f"{self._training_count:,} training events; choose another relation"
            )
        if parent := self.job.parent:
            start = int((1 - WARM_EVENT_FRACTION) * len(training_targets.times))
            if (latest_time := parent.manifest.latest_event_time) is not None:
                start = min(start, int(np.searchsorted(training_targets.times, latest_time, "right")))
            training_targets = training_targets.select(slice(start, None))
        targets = select_target_events(schema, self._events, target_relation)
        return training_targets, targets.select(targets.times > training_events.times[-1])

    def _get_input_rows(self, nodes: IndexArray) -> FloatArray:
        return np.hstack([self.inputs.get_dense_rows(nodes), self._encodings[nodes]])

    def _compute_loss(self, timeline: Timeline, events: Events, negatives: list[IndexArray]) -> Tensor:
        node_arrays = [events.sources, events.targets, *negatives]
        embeddings = self._embed_nodes(
            timeline, np.concatenate(node_arrays), np.tile(events.times, len(node_arrays))
        )
        embeddings = embeddings.view(len(node_arrays), len(events.times), -1)
        scores = (embeddings[:1] * embeddings[1:]).sum(2) + self._bias
        return -(functional.logsigmoid(scores[0]).mean() + functional.logsigmoid(-scores[1:]).mean())

    def _embed_nodes(self, timeline: Timeline, nodes: IndexArray, times: Array) -> Tensor:
        """Returns the embedding of each `nodes[i]` at `times[i]`, with gradients."""
        batch, device = timeline.gather_events(nodes, times), self.job.device
        # A node's row at a given time is its state with one version of its memory. Version 0 is the empty
        # memory, so its keys sort first.
        node_count = self.job.graph.count
        keys, key_indices = np.unique(batch.versions * node_count + batch.nodes, return_inverse=True)
        x = to_device(self._get_input_rows(keys % node_count), device)
        rows = self.network.compute_first_rows(x, x.new_zeros(len(keys), 1))
        if timeline.memory.size and (start := int(np.searchsorted(keys, node_count))) < len(keys):
            rows = torch.cat(
                [rows[:start], self._recompute_memories(timeline, rows[start:], keys[start:] // node_count)]
            )
        table = SharedTable(rows)
        self_rows = table[to_device(key_indices[:, 0].copy(), device)]
        neighbor_rows = table[to_device(key_indices[:, 1:].copy(), device)]
        weights, degrees = to_device(batch.weights, device), x.new_zeros(len(nodes), 1)
        return self.network.compute_next_rows(
            len(self.network.layers) - 1, self_rows, neighbor_rows, weights, degrees
        )

    def _recompute_memories(self, timeline: Timeline, rows: Tensor, versions: IndexArray) -> Tensor:
        """Returns `rows` with the memories `versions`, whose last update is repeated with gradients."""
        messages = timeline.build_messages(versions)
        memories = to_device(timeline.memory[messages.versions], rows.device)
        previous_rows = functional.pad(memories, (rows.shape[1] - memories.shape[2], 0))
        weights = to_device(messages.weights, rows.device)
        unused_degrees = rows[:, :1]
        return self.network.compute_next_rows(
            0, rows + previous_rows[:, 0], previous_rows[:, 1:], weights, unused_degrees
        )


def _count_training_events(times: Array, validation_fraction: float) -> int:
    """Returns the number of events before the validation set, which starts at a change of time."""
    validation_count = int(validation_fraction * len(times))
    cutoff = times[-validation_count] if validation_count >= MIN_VALIDATION_EVENTS else np.inf
    training_count = int(np.searchsorted(times, cutoff))
    if not training_count:
        raise InputError(
            "no event is left for training: the validation set (`validation_share` is "
            f"{validation_fraction}) "
            f"starts at time {cutoff}, and none of the {len(times):,} events is earlier; "
            "check the --time column"
        )
    return training_count
