"""The queries on which a ranker is fitted if the links have times: a replay of the end of the log."""

from collections.abc import Iterator

import numpy as np

from nodekin_graph.adjacency import Adjacency, Links, get_links
from nodekin_graph.arrays import Array, IndexArray
from nodekin_graph.events import Events
from nodekin_graph.graph import Graph
from nodekin_graph.model.ranker import RankerConfig
from nodekin_graph.ranking.interactions import TARGET, Interactions, SlotKinds
from nodekin_graph.ranking.item_table import fit_item_table
from nodekin_graph.ranking.state import RankingState
from nodekin_graph.ranking.view import RankingView
from nodekin_graph.schema import Channel
from nodekin_models.ranking.examples import QuerySet, select_entries

REPLAYED_FRACTION = 0.4  # of the events
HORIZON_FRACTION = 0.012  # of the events, which follow a prediction and are its ground truth
# Each half-life is the mean time that this fraction of the events takes, in the replayed part.
HALF_LIFE_FRACTIONS = (0.001, 0.004, 0.016, 0.064, 0.25)
MIN_DISTINCT_TIMES = 10
MIN_WINDOWS, MAX_WINDOWS = 4, 48
MAX_WINDOW_EDGES = 10_000_000  # summed over the windows, each of which filters every list
TABLE_COUNT = 2  # the item-item table is fitted this many times, so that it is about as stale as in a store
QUERY_COUNT = 6000  # of nodes, summed over the windows
ANONYMOUS_PROBABILITY = 0.15
SESSION_PROBABILITY = 0.5
MAX_SESSION_LENGTH = 12
MIN_REPEAT_FRACTION = 0.01


def select_half_lives(graph: Graph, channel: Channel) -> tuple[float, ...]:
    """Returns half-lives that suit the rate of the channel's events, or () if too few have distinct times."""
    if graph.events is None:
        return ()
    times = graph.events.times[graph.events.relations == channel.relation]
    times = times[int((1 - REPLAYED_FRACTION) * len(times)) :]
    if np.count_nonzero(np.diff(times)) < MIN_DISTINCT_TIMES:
        return ()
    # The median of a few intervals ignores a long pause, and a few times in the wrong unit.
    intervals = np.diff(np.quantile(times, np.linspace(0, 1, 6)))
    time_span = np.median(intervals[intervals > 0]) * len(intervals) / REPLAYED_FRACTION
    return tuple(float(time_span * fraction) for fraction in HALF_LIFE_FRACTIONS)


class EventReplay:
    """Yields, for each of a series of times, queries that predict the next events from the earlier ones."""

    def __init__(self, graph: Graph, config: RankerConfig, rng: np.random.Generator) -> None:
        assert graph.events is not None
        schema = graph.schema
        self._graph, self._events, self._rng = graph, graph.events, rng
        self._hashes = graph.ids.hashes[: graph.count]
        self._state = RankingState(schema, config)
        self._channel = channel = self._state.channel
        self._item_mask = graph.ids.types[: graph.count] == channel.neighbor
        self._query_lists = _TimedLists(graph, graph.build_adjacency(), graph.events)
        self._item_lists = self._query_lists
        if schema.directed:
            self._item_lists = _TimedLists(
                graph, graph.build_reversed_adjacency(), graph.events, is_transposed=True
            )
        events = Interactions.from_events(
            schema, channel, SlotKinds.from_channel(schema, channel), graph.events
        )
        # An event below `min_weight` is not to be predicted, but serving excludes its item.
        self._target_events = events.select((events.kinds == TARGET) & self._is_linked(events))
        self._first_times = _FirstTimes(events.queries << 32 | events.items, events.times)
        times = self._target_events.times
        repeat_count = np.count_nonzero(self._first_times.get_times(_to_keys(self._target_events)) < times)
        self._has_repeats = repeat_count > MIN_REPEAT_FRACTION * len(times)
        window_count = int(
            np.clip(MAX_WINDOW_EDGES // max(len(graph.events.times), 1), MIN_WINDOWS, MAX_WINDOWS)
        )
        fractions = np.linspace(1 - REPLAYED_FRACTION, 1 - HORIZON_FRACTION, window_count)
        self.times: Array = (
            np.unique(times[(fractions * len(times)).astype(np.int64)]) if len(times) else times
        )

    def iterate_queries(self) -> Iterator[QuerySet]:
        """Yields the queries of each of `times`. The next step invalidates their view."""
        event_count = 0
        for index, time in enumerate(self.times.tolist()):
            previous_count, event_count = event_count, int(np.searchsorted(self._events.times, time))
            if not event_count:
                continue
            events = self._events.select(slice(previous_count, event_count))
            self._state.add_events(events, self._hashes)
            query_lists = item_lists = self._query_lists.get_lists_before(time)
            if self._item_lists is not self._query_lists:
                item_lists = self._item_lists.get_lists_before(time)
            self._state.update_view(
                query_lists, item_lists, self._hashes, np.flatnonzero(self._item_mask), events.times[-1]
            )
            if not previous_count or index % max(MIN_WINDOWS, len(self.times) // TABLE_COUNT) == 0:
                self._state.set_table(fit_item_table(self._state.sample_table_links(self._hashes)))
            yield self._sample_queries(self._state.view, time)

    def _is_linked(self, events: Interactions) -> Array:
        if not self._graph.schema.has_min_weights:
            return np.ones(len(events.times), np.bool_)
        links = get_links(self._query_lists.lists, np.arange(self._graph.count))
        links = links.select(links.slots == self._channel.slot)
        return np.isin(_to_keys(events), links.destinations << 32 | links.neighbors)

    def _sample_queries(self, view: RankingView, time: float) -> QuerySet:
        """Returns queries of the nodes with events from `time`. Some get the first of those as a session."""
        rng, times = self._rng, self._target_events.times
        start = int(np.searchsorted(times, time))
        end_time = times[min(start + int(HORIZON_FRACTION * len(times)), len(times) - 1)]
        events = self._target_events.select(slice(start, np.searchsorted(times, end_time, "right")))
        events = events.select(np.argsort(events.queries, kind="stable"))
        nodes, starts, counts = np.unique(events.queries, return_index=True, return_counts=True)
        rows: IndexArray = rng.permutation(len(nodes))[: QUERY_COUNT // len(self.times)]
        anonymous_rows = rows[rng.random(len(rows)) < ANONYMOUS_PROBABILITY]
        session_rows = rows[(counts[rows] > 1) & (rng.random(len(rows)) < SESSION_PROBABILITY)]
        session_lengths = np.minimum(counts[session_rows], MAX_SESSION_LENGTH) ** rng.random(
            len(session_rows)
        )
        is_stored = np.concatenate([rows >= 0, anonymous_rows < 0, rng.random(len(session_rows)) < 0.5])
        rows = np.concatenate([rows, anonymous_rows, session_rows])
        lengths = np.pad(session_lengths.astype(np.int64), (len(rows) - len(session_rows), 0))
        allows_repeats = np.zeros(len(rows), np.bool_)
        if self._has_repeats:
            rows, lengths, is_stored = np.tile(rows, 2), np.tile(lengths, 2), np.tile(is_stored, 2)
            allows_repeats = np.concatenate([allows_repeats, ~allows_repeats])
        slots = np.full(len(events.items), self._channel.slot, np.uint8)
        lists = Adjacency(starts[rows], lengths, events.items, slots, np.ones(len(slots), np.float32))
        query_indexes = np.arange(len(rows))
        sessions = get_links(lists, query_indexes)
        later_lists = lists._replace(starts=starts[rows] + lengths, lengths=counts[rows] - lengths)
        ground_truth = get_links(later_lists, query_indexes)
        _, distinct_indexes = np.unique(
            ground_truth.destinations << 32 | ground_truth.neighbors, return_index=True
        )
        history = self._first_times.get_links_before(nodes[rows], time)
        excluded = Links.concatenate([sessions, history.select(is_stored[history.destinations])])
        excluded = excluded.select(~allows_repeats[excluded.destinations])
        ground_truth = ground_truth.select(distinct_indexes).remove_pairs(excluded)
        item_mask = self._item_mask & (view.item_lists.lengths > 0)  # another item may not exist yet
        return QuerySet(view, time, item_mask, nodes[rows], is_stored, sessions, excluded, ground_truth)


class _FirstTimes:
    """The time of the first event of each key, which is (node << 32) | neighbor."""

    def __init__(self, keys: IndexArray, sorted_times: Array) -> None:
        self._keys, first_indexes = np.unique(keys, return_index=True)
        self._times = sorted_times[first_indexes]

    def get_times(self, keys: IndexArray) -> Array:
        """Returns negative infinity for a key without events."""
        indexes = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        return np.where(self._keys[indexes] == keys, self._times[indexes], -np.inf)

    def get_links_before(self, nodes: IndexArray, time: float) -> Links:
        """Returns the neighbors of `nodes` with an event before `time`. Destinations index `nodes`."""
        starts, stops = np.searchsorted(self._keys, [nodes << 32, (nodes + 1) << 32])
        rows = np.arange(len(nodes)).repeat(stops - starts)
        indexes = np.arange(len(rows)) + (stops - np.cumsum(stops - starts))[rows]
        return Links.create_unweighted(rows, self._keys[indexes] & 0xFFFFFFFF).select(
            self._times[indexes] < time
        )


class _TimedLists:
    """A graph's neighbor lists, with the time of each entry's first event in its relation."""

    def __init__(self, graph: Graph, lists: Adjacency, events: Events, is_transposed: bool = False) -> None:
        schema = graph.schema
        self.lists = lists
        links = get_links(lists, np.arange(graph.count))
        links = links.reverse() if is_transposed else links
        channels = schema.channel_by_slot[graph.ids.types[links.destinations], links.slots]
        times = np.full(len(channels), -np.inf)
        for index, channel in enumerate(schema.channels):
            interactions = Interactions.from_events(
                schema, channel, SlotKinds.from_channel(schema, channel), events
            )
            interactions = interactions.select(interactions.kinds == TARGET)
            if len(interactions.times):
                selected = links.select(channels == index)
                first_times = _FirstTimes(_to_keys(interactions), interactions.times)
                times[channels == index] = first_times.get_times(
                    selected.destinations << 32 | selected.neighbors
                )
        self._times = times  # A built adjacency has no gaps, so link i is entry i.

    def get_lists_before(self, time: float) -> Adjacency:
        """Returns the lists without the entries whose first event is at or after `time`."""
        return select_entries(self.lists, self._times < time)


def _to_keys(events: Interactions) -> IndexArray:
    return events.queries << 32 | events.items
