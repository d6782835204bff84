"""Errors that a user can correct. Their messages are shown to the user unchanged."""

from collections.abc import Iterable


class UserError(Exception):
    """The base class. A message names the actual value, the expected value and the remedy."""


class InputError(UserError):
    """A table, an option or a request is invalid."""


class UnknownNodeError(InputError):
    """No stored node has the requested id."""


class StateError(UserError):
    """The input is valid, but a directory, a port or a device is not in the required state."""


class ModelMismatchError(StateError):
    """A request requires a model other than the one that is being served."""


class ExhaustedError(UserError):
    """The disk or a queue is full. The call had no effect, and a retry may succeed."""


class CallTimeoutError(UserError):
    """The deadline of the current call passed while it was waiting."""


class UnavailableError(UserError):
    """A required service, such as a database, does not respond."""


class WriteRejectedError(UnavailableError):
    """A write was definitely not stored, so the client may send it to another replica."""


def quote_value(value: object, limit: int = 60) -> str:
    """Formats a user's value for a message: escaped, and cut to `limit` characters to fit a gRPC status."""
    text = str(value)
    return repr(text if len(text) <= limit else text[:limit] + "...")


def format_list(values: Iterable[object], limit: int = 12) -> str:
    """Formats the first `limit` of `values` for a message, or returns "none" if there are no values."""
    names = [quote_value(value) for value in values]
    if not names:
        return "none"
    return ", ".join(names[:limit]) + (", ..." if len(names) > limit else "")
