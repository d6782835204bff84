"""Decides when the passage of time requires a stored embedding to be computed again."""

import numpy as np

from nodekin_graph.arrays import Array, IndexArray, ensure_capacity, jit
from nodekin_graph.model.config import TemporalConfig
from nodekin_graph.temporal.entry_index import EntryIndex
from nodekin_graph.temporal.history import HistoryChange

AGE_TOLERANCE = 0.25  # by which an encoded age, a natural logarithm, may drift
BLOCK_NODES = 64  # consecutive nodes whose earliest deadlines are tracked


class DriftSchedule:
    """Gives each node two deadlines, a time and an event count, at which an age has drifted by the tolerance.

    The ages of a node's newest event are the smallest, so their logarithms drift fastest. A node that stays
    inactive is due at geometrically growing intervals, and a node without events is never due.
    """

    def __init__(self, entries: EntryIndex, config: TemporalConfig) -> None:
        self.node_count = 0  # every node that has had an event is below it
        self._entries = entries
        self._config = config
        self._event_clock = 0  # grows by at least as much as any age in events changes
        self._deadlines = np.empty((0, 2))  # by node
        self._block_deadlines = np.empty((0, 2))  # a lower bound for each block
        self.schedule_nodes(np.arange(int(entries.destinations[1 : entries.count].max(initial=-1)) + 1))

    def advance_event_clock(self, change: HistoryChange) -> None:
        """Adds the events of `change` to the event clock, except removed ones before the earliest event."""
        removed_count = int(np.count_nonzero(change.removed.times >= self._entries.history.earliest))
        self._event_clock += len(change.added_indexes) + removed_count

    def schedule_nodes(self, nodes: IndexArray) -> None:
        """Sets the deadlines of nodes that are about to be embedded."""
        self._ensure_node_capacity(int(nodes.max(initial=-1)) + 1)
        entries, config, now = self._entries, self._config, self._entries.history.now
        newest_entries = entries.get_entries_before(nodes, np.full(len(nodes), np.inf), 1)[:, 0]
        times, max_relative_drift = entries.times[newest_entries], np.expm1(AGE_TOLERANCE)
        deadlines = np.full((len(nodes), 2), np.inf)
        # The time deadline is infinite for the null entry.
        deadlines[:, 0] = now + max_relative_drift * (config.unit + now - times)
        if config.windows:  # the second age is a window index, and events leave the oldest window
            window_index = np.floor(now / config.window)
            deadlines[:, 0] = np.minimum(deadlines[:, 0], (window_index + 1) * config.window)
            deadlines[times < (window_index + 1 - config.windows) * config.window, 0] = np.inf
        else:
            event_ages = entries.history.count - entries.order.times.searchsorted(times)
            deadlines[:, 1] = np.where(
                newest_entries > 0, self._event_clock + max_relative_drift * event_ages, np.inf
            )
        self._deadlines[nodes] = deadlines
        np.minimum.at(self._block_deadlines, nodes // BLOCK_NODES, deadlines)

    def take_due_nodes(self) -> IndexArray:
        """Returns the nodes that have reached a deadline. The caller must call `schedule_nodes` on them."""
        now = self._entries.history.now
        return _take_due_nodes(self._deadlines, self._block_deadlines, now, self._event_clock)

    def _ensure_node_capacity(self, node_count: int) -> None:
        self.node_count = max(self.node_count, node_count)
        block_count = len(self._block_deadlines)
        if node_count > block_count * BLOCK_NODES:
            self._block_deadlines = ensure_capacity(self._block_deadlines, -(-node_count // BLOCK_NODES))
            self._deadlines = ensure_capacity(self._deadlines, len(self._block_deadlines) * BLOCK_NODES)
            self._block_deadlines[block_count:] = self._deadlines[block_count * BLOCK_NODES :] = np.inf


@jit
def _take_due_nodes(deadlines: Array, block_deadlines: Array, now: float, event_clock: int) -> IndexArray:
    """Returns the due nodes, and sets the bounds of their blocks from the other nodes."""
    blocks = np.flatnonzero((block_deadlines[:, 0] <= now) | (block_deadlines[:, 1] <= event_clock))
    nodes, node_count = np.empty(len(blocks) * BLOCK_NODES, np.int64), 0
    for block in blocks:
        min_time = min_clock = np.inf
        for node in range(block * BLOCK_NODES, (block + 1) * BLOCK_NODES):
            if deadlines[node, 0] <= now or deadlines[node, 1] <= event_clock:
                nodes[node_count] = node
                node_count += 1
            else:
                min_time, min_clock = min(min_time, deadlines[node, 0]), min(min_clock, deadlines[node, 1])
        block_deadlines[block, 0], block_deadlines[block, 1] = min_time, min_clock
    return nodes[:node_count]
