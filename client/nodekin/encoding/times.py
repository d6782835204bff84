"""Converts times to the float64 values of a request."""

import datetime
from typing import Any

import numpy as np

from nodekin.errors import InvalidArgumentError
from nodekin.nodes import Time

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


def encode_time(time: Time) -> float:
    """Returns a number unchanged, and a date as Unix seconds, as in a table. The default time zone is UTC."""
    if isinstance(time, np.datetime64):
        return np.nan if np.isnat(time) else int(time.astype("M8[us]").astype(np.int64)) / 1e6
    if isinstance(time, datetime.date):
        if not isinstance(time, datetime.datetime):
            time = datetime.datetime.combine(time, datetime.time())
        aware_time = time if time.tzinfo else time.replace(tzinfo=datetime.UTC)
        return (aware_time - _EPOCH) // datetime.timedelta(microseconds=1) / 1e6
    try:
        return float(time)
    except ValueError:
        return encode_time(datetime.datetime.fromisoformat(str(time)))


def encode_times(times: Any, edge_count: int) -> list[float]:
    """Returns `edge_count` encoded times. `times` has one time per edge, or one for all."""
    if hasattr(times, "shape"):
        times = np.asarray(times).reshape(-1)
    elif not isinstance(times, list | tuple | range):
        times = [times]
    if len(times) not in (1, edge_count):
        raise InvalidArgumentError(
            f"`times` has {len(times)} entries for {edge_count} edges; expected one per edge, or one for all"
        )
    dtype_kind = times.dtype.kind if isinstance(times, np.ndarray) else "O"
    encoded_times: list[float]
    if dtype_kind == "M":
        encoded_times = np.where(
            np.isnat(times), np.nan, times.astype("M8[us]").astype(np.int64) / 1e6
        ).tolist()
    elif dtype_kind in "iuf":
        encoded_times = times.astype(np.float64).tolist()
    else:
        encoded_times = [encode_time(time) for time in times]
    return encoded_times * edge_count if len(encoded_times) == 1 else encoded_times
