"""The write path: validates a change, commits it through the sequencer, and applies it to the state."""

from typing import NamedTuple

from nodekin_graph.arrays import FloatArray, IndexArray
from nodekin_graph.errors import ExhaustedError, InputError, WriteRejectedError
from nodekin_graph.temporal.history import History
from nodekin_server import timing
from nodekin_server.codec.added_columns import is_column_present
from nodekin_server.commands import Change
from nodekin_server.mutable_graph.graph import NO_NODES, ChangeSummary, MutableGraph
from nodekin_server.store.checkpointer import CHECKPOINT_LOG_BYTES, CHECKPOINT_LOG_ENTRIES
from nodekin_server.store.durations import Duration
from nodekin_server.store.reader import StoreReader
from nodekin_server.store.sequencer import NOT_STORED_SUFFIX, Sequencer
from nodekin_server.store.time_validation import validate_times

MAX_QUEUED_WRITES = 96  # This leaves threads for reads.
# Writes are rejected while the log exceeds either limit, until a checkpoint truncates it.
MAX_LOG_ENTRIES = 16 * CHECKPOINT_LOG_ENTRIES
MAX_LOG_BYTES = 16 * CHECKPOINT_LOG_BYTES


class WriteResult(NamedTuple):
    """The result of a write that is durable and visible to reads."""

    summary: ChangeSummary
    position: int
    model: str  # The id of the model that computed `embeddings`.
    embeddings: FloatArray  # [targets, dim]


class Writer:
    """Runs the writes of any number of threads, one at a time and in arrival order."""

    def __init__(self, reader: StoreReader, sequencer: Sequencer, max_lateness: Duration | None) -> None:
        self._reader = reader
        self._sequencer = sequencer
        self._max_lateness = max_lateness

    def write(self, change: Change, payload: bytes, targets: IndexArray | None) -> WriteResult:
        """Logs `payload`, which is the serialized form of `change`, and then applies the change.

        `targets` are the rows of an upsert whose embeddings to return, or None for all. A write that repeats
        an idempotency key or a column returns the current position and an empty summary.
        """
        reader, sequencer = self._reader, self._sequencer
        if sequencer.is_replicated:
            reader.raise_if_stale(WriteRejectedError, NOT_STORED_SUFFIX)
        if targets is not None and targets.max() >= change.upserted_count:
            raise InputError(
                f"`targets` names row {targets.max()}, but there are only {change.upserted_count} nodes"
            )
        reader.state.embedder.layout.validate_range(change.features)
        if change.action != "expire":  # A checkpoint, which empties a full log, writes its cuts first.
            self._require_capacity()
        timing.end_stage("read")
        with sequencer.lock:
            timing.end_stage("wait")
            state = reader.state
            if _is_repeat(state.graph, change):
                return WriteResult(
                    ChangeSummary(NO_NODES), state.position, state.model.id, state.embeddings[:0]
                )
            _require_event_capacity(state.graph.history, change)
            validate_times(state, change, self._max_lateness)
            position = sequencer.commit_change(change, payload)
            timing.end_stage("log")
            with reader.refresher.lock_for_update() as state:
                summary = state.apply_change(change, position)
                timing.end_stage("apply")
                upserted_nodes = summary.named_nodes[: change.upserted_count]
                target_nodes = upserted_nodes if targets is None else upserted_nodes[targets]
                result = WriteResult(summary, position, state.model.id, state.embeddings[target_nodes])
            # Raises if another replica has just committed a conflicting write.
            _is_repeat(state.graph, change)
            return result

    def _require_capacity(self) -> None:
        """Raises `ExhaustedError` if the write queue or the log is full."""
        log = self._sequencer.local_log
        if (queued_count := len(self._sequencer.lock)) >= MAX_QUEUED_WRITES:
            raise _create_overload_error(queued_count, "writes are queued", MAX_QUEUED_WRITES)
        if log.entry_count >= MAX_LOG_ENTRIES:
            raise _create_overload_error(log.entry_count, "writes await a checkpoint", MAX_LOG_ENTRIES)
        if log.byte_count >= MAX_LOG_BYTES:
            raise _create_overload_error(log.byte_count, "log bytes await a checkpoint", MAX_LOG_BYTES)


def _is_repeat(graph: MutableGraph, change: Change) -> bool:
    """Returns whether `graph` has the column or the idempotency key of `change`.

    Raises `InputError` if a different request created that column or used that key.
    """
    if change.column:
        return is_column_present(graph.schema, *change.column)
    return change.key is not None and graph.idempotency_window.is_repeat(change.key)


def _require_event_capacity(history: History | None, change: Change) -> None:
    """Raises `ExhaustedError` if the events of `change` may overflow the indexes of `history`."""
    if history is None or change.events is None or change.action == "remove_edges":
        return
    if (event_count := len(change.events.times)) > history.free_index_count:
        raise ExhaustedError(
            f"write rejected: it has {event_count} events, but the 32-bit event index can take only "
            f"{history.free_index_count} more; nothing was stored, remove events or set --retention, "
            "and take a checkpoint"
        )


def _create_overload_error(current_count: int, description: str, limit: int) -> ExhaustedError:
    return ExhaustedError(
        f"write rejected: {current_count} {description} (limit {limit}); "
        "nothing was stored, retry with backoff"
    )
