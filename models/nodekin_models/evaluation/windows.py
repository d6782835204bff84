"""Divides the end of an event log into windows, each with the scenarios that its events define."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nodekin_graph.adjacency import Links
from nodekin_graph.arrays import BoolArray, IndexArray
from nodekin_graph.errors import InputError
from nodekin_graph.graph import Graph, convert_edges_to_links
from nodekin_models.data.event_log import EventLog
from nodekin_models.data.splits import QUERY_COUNT, GraphSplit, Scenario
from nodekin_models.data.targets import compute_pair_keys, get_channel_links

FIRST_INTERACTIONS = "replay, first interactions"
WITH_REPEATS = "replay, with repeats"
REPLAYED_FRACTION = 0.2  # of the target events
MIN_REPEAT_FRACTION = 0.01  # of the replayed target events, for the scenario with repeats
# The baselines are tuned on as many earlier windows as it takes to reach the query count.
MAX_TUNING_WINDOWS = 8
TUNING_QUERY_COUNT = 750
# The limits of a quick replay: its tuning windows, and its queries in one window and for tuning.
QUICK_TUNING_WINDOWS = 2
QUICK_QUERY_COUNT = 300


class Window(NamedTuple):
    """One period of a replay. A method may read `past`, and the queries and contexts of the scenarios."""

    past: GraphSplit
    additions: Graph  # the events of the period
    scenarios: list[Scenario]  # each `context` holds the items that are excluded from the hits
    start_time: float


class ReplayPlan:
    """The windows of a replay, which have about equally many target events. Equal times share a window.

    Args:
        log: The events.
        window_count: The number of windows, unless there are too few distinct times.
        start_time: Only later events are replayed. By default, the last REPLAYED_FRACTION are.
        query_mask: The nodes that may be queried, except in the tuning windows; by default, all.
        quick: Whether to use fewer queries and fewer tuning windows.
    """

    def __init__(
        self,
        log: EventLog,
        window_count: int,
        start_time: float | None = None,
        query_mask: BoolArray | None = None,
        quick: bool = False,
    ) -> None:
        self.log = log
        self._query_mask = log.full_split.visible if query_mask is None else query_mask
        self._max_query_count = QUICK_QUERY_COUNT if quick else QUERY_COUNT
        tuning_window_count = QUICK_TUNING_WINDOWS if quick else MAX_TUNING_WINDOWS
        times = log.select_target_events().times
        start = int((1 - REPLAYED_FRACTION) * len(times))
        if start_time is not None:
            start = int(np.searchsorted(times, start_time, "right"))
        if start == len(times) or times[start] == times[0]:
            raise InputError(
                f"the {len(times):,} events of the evaluated relation have {len(np.unique(times)):,} "
                "distinct times; expected some both before and in the replayed part. Check the --time column"
            )
        events_per_window = (len(times) - start) / window_count
        positions = (start + events_per_window * np.arange(-tuning_window_count, window_count)).astype(
            np.int64
        )
        boundaries = np.unique(times[positions.clip(min=len(times) // 4)])
        self.start_time = float(times[start])
        self.time_span = self.start_time - float(times[0])
        self.event_count = int(np.count_nonzero(times >= self.start_time))
        self._tuning_boundaries = boundaries[
            (boundaries > times[0]) & (boundaries <= self.start_time)
        ].tolist()
        self._boundaries = [*boundaries[boundaries >= self.start_time].tolist(), np.inf]
        self.window_count = len(self._boundaries) - 1
        self.has_repeats = self._compute_repeat_fraction() >= MIN_REPEAT_FRACTION

    def iterate_windows(self) -> Iterator[Window]:
        """Yields the replayed windows in time order. Each call yields the same queries."""
        return (self._build_window(period, self._query_mask) for period in pairwise(self._boundaries))

    def list_tuning_windows(self) -> list[Window]:
        """Returns the latest windows before `start_time`."""
        windows, query_count = [], 0
        for period in reversed(list(pairwise(self._tuning_boundaries))):
            windows.append(window := self._build_window(period, self.log.full_split.visible))
            query_count += max((len(scenario.query_nodes) for scenario in window.scenarios), default=0)
            if query_count >= min(TUNING_QUERY_COUNT, self._max_query_count):
                break
        return windows

    def _compute_repeat_fraction(self) -> float:
        """Returns the fraction of the replayed target events whose pair has an earlier event."""
        schema, events, targets = (
            self.log.full_split.graph.schema,
            self.log.events,
            self.log.select_target_events(),
        )
        targets = targets.select(targets.times >= self.start_time)
        keys, first_rows = np.unique(compute_pair_keys(schema, events), return_index=True)
        first_times = events.times[first_rows[np.searchsorted(keys, compute_pair_keys(schema, targets))]]
        return float(np.mean(first_times < targets.times))

    def _build_window(self, period: tuple[float, float], query_mask: BoolArray) -> Window:
        start_time, stop_time = period
        past_split, added_graph = (
            self.log.select_past(start_time),
            self.log.select_period(start_time, stop_time),
        )
        item_mask = past_split.get_type_mask(past_split.channel.neighbor)
        ground_truth = Links.create_unweighted(*get_channel_links(added_graph, past_split.channel))
        ground_truth = ground_truth.select(
            query_mask[ground_truth.destinations] & item_mask[ground_truth.neighbors]
        )
        nodes = np.unique(ground_truth.destinations)
        # The sample is by id hash, so that it is the same for every method and seed.
        nodes = nodes[np.argsort(past_split.graph.ids.hashes[nodes])[: self._max_query_count]]
        ground_truth = ground_truth.select(np.isin(ground_truth.destinations, nodes))
        neighbor_groups = [
            convert_edges_to_links(graph.schema, graph.edges)
            for graph in (past_split.graph, past_split.graph.to_excluded_graph())
        ]
        neighbor_links = Links.concatenate(
            [links.select(np.isin(links.destinations, nodes)) for links in neighbor_groups]
        )
        exclusions = {FIRST_INTERACTIONS: neighbor_links}
        if self.has_repeats:
            exclusions[WITH_REPEATS] = Links.concatenate([])
        scenarios = [
            _build_scenario(
                name, past_split, excluded_links, ground_truth.remove_pairs(excluded_links), item_mask
            )
            for name, excluded_links in exclusions.items()
        ]
        scenarios = [scenario for scenario in scenarios if len(scenario.query_nodes)]
        return Window(past_split, added_graph, scenarios, start_time)


def _build_scenario(
    name: str, past_split: GraphSplit, excluded_links: Links, ground_truth: Links, item_mask: BoolArray
) -> Scenario:
    """Returns the scenario of the nodes that have ground truth. The links' destinations are node indexes."""
    query_nodes: IndexArray = np.unique(ground_truth.destinations)
    excluded_links = excluded_links.select(np.isin(excluded_links.destinations, query_nodes))
    excluded_links, ground_truth = (
        links._replace(destinations=np.searchsorted(query_nodes, links.destinations))
        for links in (excluded_links, ground_truth)
    )
    return Scenario(name, past_split, query_nodes, False, excluded_links, ground_truth, item_mask)
