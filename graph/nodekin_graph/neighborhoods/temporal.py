"""Temporal models, in which a node aggregates its latest events before the time of the query."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import override

import numpy as np

from nodekin_graph.adjacency import Adjacency
from nodekin_graph.arrays import FloatArray, HashArray, IndexArray
from nodekin_graph.errors import InputError
from nodekin_graph.finite import validate_finite
from nodekin_graph.graph import Graph
from nodekin_graph.model.config import TemporalConfig
from nodekin_graph.model.manifest import Manifest
from nodekin_graph.neighborhoods.base import InvalidationTracker, Neighborhood
from nodekin_graph.neighborhoods.view import GraphView
from nodekin_graph.temporal.drift import DriftSchedule
from nodekin_graph.temporal.history import History, HistoryChange
from nodekin_graph.temporal.memory import Timeline

REPLAY_STEP_EVENTS = 256  # in one step of a refresh, for which a writer may have to wait
REPLAY_ROUND_EVENTS = 8192  # in one refresh round, in addition to the number added since the previous round


@dataclass
class TemporalState:
    """A timeline, and the staleness state of the embeddings that were computed from it."""

    timeline: Timeline
    schedule: DriftSchedule
    latest_time: float  # after the last write
    is_approximate: bool = False  # whether the events have changed since every embedding was last marked
    has_clock_decreased: bool = False  # since then
    added_count: int = 0  # of events, since the last refresh round


class TemporalNeighborhood(Neighborhood):
    """Computes from a `Timeline`.

    The stored embeddings are those just after the latest event: exactly after an exact refresh, and otherwise
    within the tolerance of a `DriftSchedule`. The other tables contain no memory.
    """

    supports_device_tables = False  # a timeline gathers rows on the host
    tunes_index_on_unseen_nodes = False

    @classmethod
    @override
    def supports_manifest(cls, manifest: Manifest) -> bool:
        return manifest.structure.temporal is not None

    @override
    def build_state(self, graph: Graph) -> TemporalState:
        assert graph.events is not None
        return self._create_state(History.from_events(graph.schema, graph.events, graph.ids.hashes))

    @override
    def save_state(self, state: TemporalState, write_memory: Callable[[FloatArray], None]) -> None:
        if state.timeline.memory.size:
            write_memory(state.timeline.memory[: state.timeline.entries.count])

    @override
    def load_state(
        self, history: History | None, map_memory: Callable[[int, int], FloatArray]
    ) -> TemporalState:
        if history is None:
            raise ValueError("the model is temporal, but the checkpoint's schema has no events")
        return self._create_state(history, map_memory)

    @property
    @override
    def replays_late_events(self) -> bool:
        return self._config.memory > 0

    @override
    def validate_search_time(self, state: TemporalState, time: float) -> None:
        if time <= state.latest_time:
            raise InputError(
                f"cannot recommend for `time` {time:.17g}: expected a time after the latest event, at "
                f"{state.latest_time:.17g}, because the index holds only the current embeddings; "
                "`embed` accepts earlier times"
            )

    @override
    def compute_next_rows(
        self, layer: int, table: FloatArray, view: GraphView, nodes: IndexArray
    ) -> FloatArray:
        if layer + 1 < len(self.manifest.row_widths):  # the memory layer changes nothing that a table holds
            return table[nodes]
        timeline: Timeline = view.family_state.timeline
        return timeline.embed_nodes(table, nodes, np.full(len(nodes), timeline.history.now))

    @override
    def requires_subgraph(
        self, *, has_store: bool, has_inline_edges: bool, has_degrees: bool, has_ids: bool
    ) -> bool:
        if has_inline_edges:
            raise InputError(
                f"the temporal model {self.manifest.architecture.model!r} aggregates stored events, so it "
                "accepts no subgraph, whole graph or inline neighbor; specify neighbors by their stored ids"
            )
        return False

    @override
    def embed_stored(
        self, tables: Sequence[FloatArray], state: TemporalState, nodes: IndexArray, time: float | None
    ) -> FloatArray:
        # The last table cannot be used even for the present, because its refresh may lag behind the events.
        times = np.full(len(nodes), state.timeline.history.now if time is None else time)
        return validate_finite(state.timeline.embed_nodes(tables[-2], nodes, times))

    @override
    def embed_unseen(
        self,
        x: FloatArray,
        adjacency: Adjacency,
        tables: Sequence[FloatArray],
        store_view: GraphView,
        hashes: HashArray | None = None,
        time: float | None = None,
    ) -> FloatArray:
        if self.encodings:
            x = self._append_unseen_encodings(x, adjacency, store_view, hashes)
        if tables:
            timeline: Timeline = store_view.family_state.timeline
            table = tables[-1]
        else:  # without a store there are no events, and only padding indexes the table
            timeline = Timeline(self.manifest, self.backend, History(self.manifest.schema))
            table = np.zeros((1, self._widths[0]), np.float32)
        return timeline.embed_unseen(x, adjacency, table, timeline.history.now if time is None else time)

    @override
    def record_write(
        self,
        tracker: InvalidationTracker,
        state: TemporalState,
        relinked: IndexArray,
        history_change: HistoryChange | None,
    ) -> None:
        super().record_write(tracker, state, relinked, history_change)
        if history_change is None or history_change.is_empty:
            return
        nodes, latest_time = state.timeline.apply_change(history_change), state.timeline.history.latest
        state.has_clock_decreased |= latest_time < state.latest_time
        state.latest_time, state.is_approximate = latest_time, True
        state.added_count += len(history_change.added_indexes)
        state.schedule.advance_event_clock(history_change)
        self._mark_embeddings(tracker, state, nodes)

    @override
    def refresh_state(
        self, tracker: InvalidationTracker, state: TemporalState, *, is_exact: bool
    ) -> Iterator[None]:
        max_replay_count = np.inf if is_exact else REPLAY_ROUND_EVENTS + state.added_count
        state.added_count = 0
        # A write during the replay sets the flag again, because this call may not cover it.
        marks_all_nodes = is_exact and state.is_approximate
        state.is_approximate &= not is_exact
        yield from self._replay_events(tracker, state, max_replay_count, restarts_pass=is_exact)
        if marks_all_nodes or state.has_clock_decreased:
            state.has_clock_decreased = False
            self._mark_embeddings(tracker, state, np.arange(state.schedule.node_count))
        else:
            self._mark_embeddings(tracker, state, state.schedule.take_due_nodes())

    @override
    def count_deferred_work(self, state: TemporalState) -> int:
        return state.timeline.replay_queue.size

    @override
    def is_approximate(self, state: TemporalState) -> bool:
        return state.is_approximate

    @override
    def find_upsert_dependencies(self, view: GraphView, nodes: IndexArray) -> list[IndexArray]:
        return []  # a node's inner rows do not depend on its neighbors

    @property
    def _config(self) -> TemporalConfig:
        assert self.manifest.structure.temporal is not None
        return self.manifest.structure.temporal

    def _create_state(
        self, history: History, map_memory: Callable[[int, int], FloatArray] | None = None
    ) -> TemporalState:
        timeline = Timeline(self.manifest, self.backend, history, map_memory)
        return TemporalState(timeline, DriftSchedule(timeline.entries, self._config), history.latest)

    def _replay_events(
        self,
        tracker: InvalidationTracker,
        state: TemporalState,
        max_event_count: float,
        *,
        restarts_pass: bool,
    ) -> Iterator[None]:
        """Replays stale versions until the end of one pass, or for about `max_event_count` events."""
        queue = state.timeline.replay_queue
        if restarts_pass or not queue.is_in_pass:
            queue.start_pass()
        while max_event_count > 0 and len(events := queue.take_events(REPLAY_STEP_EVENTS)):
            max_event_count -= len(events)
            self._mark_embeddings(tracker, state, state.timeline.replay_events(events))
            yield

    def _mark_embeddings(self, tracker: InvalidationTracker, state: TemporalState, nodes: IndexArray) -> None:
        if len(nodes):
            state.schedule.schedule_nodes(nodes)
            tracker.mark(len(self.manifest.row_widths), nodes)
