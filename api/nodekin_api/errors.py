"""Adapts the errors of the lower packages and of the client for callers of the Python API."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from nodekin_graph.errors import UserError

_OPTION_PATTERN = re.compile(r"(?<![\w'-])--(?!gpus\b)([a-z][a-z-]*)")  # --gpus is an option of Docker
# Any other option, such as --min-weight, is a keyword with the same name and value.
_KEYWORD_BY_OPTION = {
    "nodes": "nodes={TYPE: TABLE}",
    "edges": "edges={(SOURCE, TARGET): TABLE}",
    "column": "kinds={NAME: KIND}",
    "event-feature": "event_features=[COLUMN]",
    "out": "the output argument",
    "header": "header=True or header=False",
    **{
        flag: f"{flag.replace('-', '_')}=True"
        for flag in ("directed", "increment", "skip-incomplete", "new-graph", "half", "no-keys", "read-only")
    },
}


@contextmanager
def add_keyword_notes() -> Iterator[None]:
    """Adds a note to a UserError with the keyword argument for each command-line option in its message.

    A traceback shows the note. `str(error)`, which the CLI prints, does not include it.
    """
    try:
        yield
    except UserError as error:
        if options := dict.fromkeys(_OPTION_PATTERN.findall(str(error))):
            error.add_note(f"In Python, {'; '.join(map(_format_keyword_hint, options))}")
        raise


def _format_keyword_hint(option: str) -> str:
    keyword = _KEYWORD_BY_OPTION.get(option, f"{option.replace('-', '_')}=...")
    return f"--{option} is {keyword}"


@contextmanager
def wrap_client_errors() -> Iterator[None]:
    """Raises a client's NodekinError as a UserError, so that callers need to catch only one class."""
    from nodekin import NodekinError

    try:
        yield
    except NodekinError as error:
        raise UserError(str(error)) from error
