"""The time from which a ranker measures ages. A few events with wrong, late times do not advance it."""

import numpy as np

from nodekin_graph.arrays import IndexArray, jit
from nodekin_graph.ranking.event_lists import EventLists

MAX_OUTLIERS = 16  # events
GAP_HALF_LIFE = 3  # the index of the half-life that is the `max_gap` of `compute_clock`


@jit
def compute_clock(lists: EventLists, trending_items: IndexArray, store_clock: float, max_gap: float) -> float:
    """Returns `store_clock`, unless only outliers are within `max_gap` of it.

    An outlier follows all but the latest MAX_OUTLIERS events of `trending_items` by more than `max_gap`.
    The result is then the time of the latest other event, because otherwise every trend would decay to zero.
    """
    latest_times = np.full(MAX_OUTLIERS + 1, -np.inf)  # descending
    for item in trending_items:
        if item < 0:
            break
        start = lists.starts[item]
        for entry in range(start + lists.lengths[item] - 1, start - 1, -1):
            time, position = lists.times[entry], MAX_OUTLIERS
            if time <= latest_times[position]:
                break
            while position and latest_times[position - 1] < time:
                latest_times[position] = latest_times[position - 1]
                position -= 1
            latest_times[position] = time
        if store_clock <= latest_times[-1] + max_gap:
            return store_clock
    for time in latest_times:
        if -np.inf < time <= latest_times[-1] + max_gap:
            return float(time)
    return store_clock
