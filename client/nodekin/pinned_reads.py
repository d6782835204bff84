"""Collects all replies of a read from one model, although replicas differ during a rollout."""

from time import monotonic
from typing import Any

from nodekin.errors import DeadlineExceededError, ModelMismatchError

# A model is considered unavailable after this many consecutive rejections.
MAX_MISMATCHES_BALANCED = 32
MAX_MISMATCHES_SINGLE = 4  # a single address can be a proxy for several replicas
MISMATCH_DELAY_SECONDS = 0.0005  # times the number of rejections, so that other replicas can connect


class PinnedRead:
    """The state of a read that is split into several requests, or that requires a given model.

    The first reply selects the model, unless `required_model` does. Later requests name it, so that a
    replica with another model rejects them without computing, and they are sent again. If the model is
    unavailable, the next reply selects another. Replies are kept per model, so switching back loses no work.

    `timeout` restarts whenever the read advances, as it applies to each request of a split read.
    """

    def __init__(self, requests: list[Any], required_model: str, timeout: float, is_balanced: bool) -> None:
        self._requests = requests
        self._required_model = self._model = required_model
        self._timeout = timeout
        self._deadline = monotonic() + timeout
        self._max_mismatches = MAX_MISMATCHES_BALANCED if is_balanced else MAX_MISMATCHES_SINGLE
        self._mismatch_count = 0
        self._replies_by_model: dict[str, dict[int, Any]] = {}
        self._index = 0  # of the next request
        self.replies: list[Any] = []  # in request order, once the read is complete

    @property
    def is_complete(self) -> bool:
        """Whether one model has replied to all requests."""
        return bool(self.replies)

    def prepare_request(self) -> tuple[Any, float]:
        """Returns the next request and its timeout in seconds."""
        if (remaining_seconds := self._deadline - monotonic()) <= 0:
            raise DeadlineExceededError(
                f"no single model replied to all {len(self._requests)} requests of the read within "
                f"timeout={self._timeout:g}; retry when the rollout has finished"
            )
        request = self._requests[self._index]
        request.model = self._model
        return request, remaining_seconds

    def add_reply(self, reply: Any) -> None:
        """Records the reply to the last request."""
        if self._model or not self._replies_by_model:  # a change of model alone is not progress
            self._deadline = monotonic() + self._timeout
        self._model = reply.model
        self._mismatch_count = 0
        replies = self._replies_by_model.setdefault(reply.model, {})
        replies[self._index] = reply
        if len(replies) == len(self._requests):
            self.replies = [replies[index] for index in range(len(replies))]
            return
        while self._index in replies:
            self._index = (self._index + 1) % len(self._requests)

    def handle_mismatch(self, error: ModelMismatchError) -> float:
        """Returns the seconds to wait before the next request. Raises if no server has the required model."""
        self._mismatch_count += 1
        if self._mismatch_count < self._max_mismatches:
            return MISMATCH_DELAY_SECONDS * (self._mismatch_count - 1)
        if self._required_model:
            error.args = (f"{error}. Embed the queries again, or pass their model's id as `model=`",)
            raise error
        self._model = ""
        return 0
