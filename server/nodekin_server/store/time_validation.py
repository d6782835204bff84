"""Validates the times of a new write against the store's clock. Log replay skips these checks."""

import time

import numpy as np

from nodekin_graph.arrays import Array
from nodekin_graph.errors import InputError
from nodekin_graph.events import Events
from nodekin_graph.temporal.history import History
from nodekin_server.commands import Change
from nodekin_server.mutable_graph.events import get_max_plausible_time
from nodekin_server.state.state import StoreState
from nodekin_server.store.durations import DAY_SECONDS, Duration, infer_units_per_second

DEFAULT_MAX_LATENESS = Duration(7 * DAY_SECONDS, is_in_seconds=True)


def validate_times(state: StoreState, change: Change, max_lateness: Duration | None) -> None:
    """Raises `InputError` for a time that is far in the future, or too late for a model with memory."""
    history = state.graph.history
    if history is None:
        return
    if change.action == "delete" and change.time is not None:
        _validate_not_far_future(history, np.array([change.time]))
    if change.action not in ("upsert", "add_edges") or (events := change.events) is None:
        return
    times = events.times[~np.isnan(events.times)]
    if len(times) < len(events.times) and history.requires_times:
        raise InputError(
            f"`times` is missing for {len(events.times) - len(times)} of {len(events.times)} events: each "
            "event of a temporal model needs a time, and a store without events has no clock to supply it"
        )
    if not len(times):
        return
    _validate_not_far_future(history, times)
    if state.replays_late_events:
        if max_lateness is None and infer_units_per_second(history.latest):
            max_lateness = DEFAULT_MAX_LATENESS
        if max_lateness is not None:
            _validate_lateness(state, change, events, max_lateness)


def _compute_max_time(earliest_time: float, latest_time: float) -> float:
    """Returns the largest time that may follow the events from `earliest_time` to `latest_time`."""
    if units_per_second := infer_units_per_second(latest_time):
        units_per_day = DAY_SECONDS * units_per_second
        return max(
            time.time() * units_per_second + units_per_day,
            latest_time + max(latest_time - earliest_time, units_per_day),
        )
    return get_max_plausible_time(max(abs(latest_time), abs(earliest_time)))


def _validate_not_far_future(history: History, times: Array) -> None:
    """Checks ascending `times` against `_compute_max_time`. An empty `history` starts at their median."""
    earliest_time, latest_time = history.earliest, history.latest
    if not history.count:
        earliest_time, latest_time = float(times.min()), float(np.quantile(times, 0.5, method="lower"))
    while (max_time := _compute_max_time(earliest_time, latest_time)) < times.max():
        if (next_latest_time := float(times[times <= max_time].max(initial=latest_time))) == latest_time:
            raise InputError(
                f"the time {times[times > max_time].min():.17g} is far in the future: the other times range "
                f"from {earliest_time:.17g} to {latest_time:.17g}, so expected at most {max_time:.17g}. "
                "Nothing was stored; check its unit, because it may be in milliseconds instead of seconds"
            )
        latest_time = next_latest_time


def _validate_lateness(state: StoreState, change: Change, events: Events, max_lateness: Duration) -> None:
    """Raises `InputError` for an event beyond `max_lateness`, unless it is skipped or already stored."""
    graph = state.graph
    assert graph.events
    clock = graph.events.history.latest
    min_time = clock - max_lateness.to_store_units(clock)
    events = events.select(events.times < min_time)
    if not len(events.times):
        return
    events = events.select(~graph.events.get_skipped_mask(change, events))
    nodes = graph.find_nodes(change.ids, change.types)
    events = events._replace(sources=nodes[events.sources], targets=nodes[events.targets])
    if len(late_times := events.times[~graph.events.history.contains_events(events)]):
        raise InputError(
            f"an event at time {late_times[0]:.17g} is too late for a model with memory: the store's clock "
            f"is {clock:.17g}, so expected at least {min_time:.17g}. Nothing was stored; serve with a larger "
            "--max-lateness, or if the clock is wrong, remove its event with remove_edges(times=...)"
        )
