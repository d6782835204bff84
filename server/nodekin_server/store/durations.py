"""Durations in a store's time unit, and the options that are durations."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from nodekin_graph.errors import InputError, quote_value

DAY_SECONDS = 86_400.0
DEFAULT_CHECKPOINT_SECONDS = 600  # The interval between checkpoints, if there were writes.
_SECONDS_BY_SUFFIX = {"s": 1.0, "m": 60.0, "h": 3600.0, "d": DAY_SECONDS, "w": 7 * DAY_SECONDS}
_DURATION_PATTERN = re.compile(r"(?P<number>inf|(\d+\.?\d*|\.\d+)(e[+-]?\d+)?) *(?P<suffix>[smhdw]?)")
_UNIX_SECONDS_RANGE = (1e8, 4e9)  # From 1973 to 2096.


def infer_units_per_second(time: float) -> float | None:
    """Returns 1, 1e3, 1e6 or 1e9 if `time` is plausible as a Unix time in that unit, and otherwise None."""
    min_seconds, max_seconds = _UNIX_SECONDS_RANGE
    return next(
        (
            units_per_second
            for units_per_second in (1.0, 1e3, 1e6, 1e9)
            if min_seconds <= time / units_per_second <= max_seconds
        ),
        None,
    )


class Duration(NamedTuple):
    """A length of time, either in seconds or in the unit of a store's times."""

    value: float
    is_in_seconds: bool

    @classmethod
    def parse(cls, option: str, value: str | float) -> Duration:
        """Parses a positive number with an optional suffix, such as `30d`. Raises `InputError`."""
        match = _DURATION_PATTERN.fullmatch(str(value).strip())
        if not match or not float(match["number"]):
            raise InputError(
                f"{option} must be a positive number with the suffix s, m, h, d or w, such as 30d, or "
                f"without a suffix in the unit of the store's times; got {quote_value(value)}"
            )
        return cls(float(match["number"]) * _SECONDS_BY_SUFFIX.get(match["suffix"], 1), bool(match["suffix"]))

    def to_store_units(self, typical_time: float) -> float:
        """Returns the duration in the unit of `typical_time`, which is seconds unless it is a Unix time."""
        return self.value * (infer_units_per_second(typical_time) or 1) if self.is_in_seconds else self.value


@dataclass(frozen=True)
class EventOptions:
    """The options of a writable store that keeps events."""

    retention: Duration | None = None  # None keeps every event.
    max_lateness: Duration | None = None  # None selects a week for Unix times, and otherwise no bound.


DEFAULT_EVENT_OPTIONS = EventOptions()
