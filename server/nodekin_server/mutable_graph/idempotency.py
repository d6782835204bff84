"""The idempotency keys of a store's most recent writes."""

from collections import OrderedDict

import numpy as np

from nodekin_graph.arrays import HashArray
from nodekin_graph.errors import InputError
from nodekin_server.commands import RequestKey

# Log replay depends on this size, so changing it changes the store format.
WINDOW_SIZE = 100_000
NO_KEYS = np.empty((0, 2), np.uint64)


class IdempotencyWindow:
    """Maps the hash of each of the last `WINDOW_SIZE` keys to the hash of its request."""

    def __init__(self, keys: HashArray) -> None:
        """`keys` is the result of `to_array`."""
        self._request_hashes = OrderedDict[int, int](keys.tolist())

    def record_key(self, key: RequestKey) -> bool:
        """Records `key` and returns whether it is new. A full window evicts its oldest key."""
        if key.key_hash in self._request_hashes:
            return False
        self._request_hashes[key.key_hash] = key.request_hash
        if len(self._request_hashes) > WINDOW_SIZE:
            self._request_hashes.popitem(last=False)
        return True

    def is_repeat(self, key: RequestKey) -> bool:
        """Returns whether `key` is recorded. Raises `InputError` if its `request_hash` differs."""
        request_hash = self._request_hashes.get(key.key_hash)
        if request_hash not in (None, key.request_hash):
            raise InputError(
                "`idempotency_key` was already used by a write with different edges or options; "
                "nothing was changed, pass a new key for each distinct write"
            )
        return request_hash is not None

    def to_array(self) -> HashArray:
        """Returns [keys, 2]: the hashes of each key and of its request, oldest first."""
        return np.array(list(self._request_hashes.items()), np.uint64).reshape(-1, 2)
