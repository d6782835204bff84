"""Validation and conversion of the arguments that several public functions take."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import msgspec

from nodekin_graph.errors import InputError, format_list, quote_value

type AnyPath = str | os.PathLike[str]

DATABASE_SCHEMES = ("postgresql://", "postgres://")


def to_path(path: AnyPath) -> Path:
    """Returns `path` with a leading `~` expanded, as a shell would expand it."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises for a file such as ~a.csv)


def to_builtin(value: Any) -> Any:
    """Converts paths, numpy values and sequences of them to the built-in types that msgspec validates."""
    if isinstance(value, os.PathLike):
        return str(to_path(value))
    if isinstance(value, list | tuple):
        return [to_builtin(element) for element in value]
    return value.tolist() if hasattr(value, "tolist") else value


def to_list(value: Any) -> list[Any]:
    """Returns the elements of a list or tuple, or else a list that contains only `value`."""
    return list(value) if isinstance(value, list | tuple) else [value]


def validate_keywords(function_name: str, keywords: Iterable[str], valid_keywords: Collection[str]) -> None:
    """Raises TypeError, as Python does, for a keyword that is not in `valid_keywords`."""
    for keyword in keywords:
        if keyword not in valid_keywords:
            prefix_keywords = [
                name for name in valid_keywords if keyword.startswith(f"{name}_")
            ]  # id_column is id
            similar_keywords = (
                get_close_matches(keyword, valid_keywords, 1, 0.8)
                or prefix_keywords
                or get_close_matches(keyword, valid_keywords, 1)
            )
            suggestion = f"Did you mean {similar_keywords[0]!r}? " if similar_keywords else ""
            raise TypeError(
                f"{function_name}() got an unexpected keyword argument {keyword!r}. "
                f"{suggestion}help({function_name}) describes the valid ones"
            )


def validate_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raises InputError unless the argument `name` is one of `choices`."""
    if value not in choices:
        raise InputError(f"{name} must be one of {format_list(choices)}, got {quote_value(value)}")


def validate_minimum(name: str, value: int, minimum: int) -> None:
    """Raises InputError if the argument `name` is less than `minimum`."""
    if value < minimum:
        raise InputError(f"{name} must be at least {minimum}, got {value}")


def validate_database_url(option: str, url: str) -> None:
    """Raises InputError unless `url` is a PostgreSQL URL. The message omits it, to hide a password."""
    if not url.startswith(DATABASE_SCHEMES):
        raise InputError(
            f"{option} must have the form postgresql://USER@HOST:PORT/NAME, but has another scheme or none"
        )


@contextmanager
def wrap_validation_errors(source: str, suffix: str = "") -> Iterator[None]:
    """Raises msgspec's ValidationError as an InputError that names the `source` of the invalid value."""
    try:
        yield
    except msgspec.ValidationError as error:
        raise InputError(f"{source}: {str(error).replace('`$.', '`')}{suffix}") from None


def convert_settings[T](settings: Mapping[str, Any], struct_type: type[T], source: str) -> T:
    """Returns `settings` as a validated `struct_type`, all of whose fields must have defaults."""
    for name, value in settings.items():  # one at a time, because msgspec's messages omit the value
        with wrap_validation_errors(
            source, f", got {value!r}" if isinstance(value, str | int | float) else ""
        ):
            msgspec.convert({name: value}, struct_type)
    return msgspec.convert(settings, struct_type)
