"""The metadata keys, constants and matrix encoding that the client and the server share."""

from enum import StrEnum

import numpy as np
from numpy.typing import NDArray

from nodekin_protos import nodekin_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["Nodekin"]
MAX_MESSAGE_BYTES = 1 << 30  # gRPC's default of 4 MiB is too small for one batch of a PyG loader
MAX_FILTER_DEPTH = 8  # levels of `any_of` and `none_of`
MAX_QUERY_FILTERS = 256  # in one request, because each may scan its columns
RECOMMEND_REVISION = 1  # the value of `RecommendReply.revision`
UNSET_WEIGHT = float("-inf")  # selects the default weight in a list where other edges have weights
REQUEST_ID = "x-request-id"  # in the request metadata and in the trailing metadata
ERROR_REASON = "x-error-reason"  # in the trailing metadata of a failed call
AFTER_POSITION = "x-after-position"  # in a read's metadata: wait until this log position is applied
FRESH_POSITION = "x-fresh-position"  # in a read's metadata: wait until this log position is refreshed


class ErrorReason(StrEnum):
    """The values of ERROR_REASON, which distinguish errors that share a status code.

    An UNAVAILABLE or RESOURCE_EXHAUSTED status without one comes from gRPC itself, or from a proxy.
    """

    MODEL_MISMATCH = "MODEL_MISMATCH"  # FAILED_PRECONDITION: the request's `model` is not the server's
    WRITE_REJECTED = "WRITE_REJECTED"  # UNAVAILABLE: nothing was stored, and another replica may accept it
    BACKEND_UNAVAILABLE = "BACKEND_UNAVAILABLE"  # UNAVAILABLE: the server cannot use its log or its writer
    CAPACITY_EXCEEDED = "CAPACITY_EXCEEDED"  # RESOURCE_EXHAUSTED: a queue, a disk or a device is full


def write_matrix(message: pb.Matrix, rows: NDArray[np.float32]) -> None:
    """Writes the array `rows` [count, width] to `message` as little-endian float32 bytes."""
    message.width = rows.shape[1]
    message.data = rows.astype("<f4", copy=False).tobytes()


def read_matrix(message: pb.Matrix) -> NDArray[np.float32]:
    """Returns an array [rows, width], which may be read-only. Raises ValueError if `message` is malformed."""
    data = message.data
    if len(data) % 4 or (data and message.values):
        raise ValueError(
            f"a matrix has {len(message.values)} `values` and {len(data)} bytes of `data`; "
            "expected either `values`, or `data` with 4 bytes per float32"
        )
    values = np.frombuffer(data, "<f4") if data else np.asarray(message.values, np.float32)
    width = message.width or max(len(values), 1)
    if len(values) % width:
        raise ValueError(f"a matrix has {len(values)} values, which is not a multiple of its width {width}")
    return values.reshape(-1, width)
