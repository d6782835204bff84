"""Expands a dataclass parameter of a command into one CLI option per field."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

Command = Callable[..., None]


def set_parameters(command: Command, parameters: list[inspect.Parameter]) -> None:
    """Sets the signature from which typer derives the options of `command`."""
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}


def expand_option_group(name: str, group_class: type) -> Callable[[Command], Command]:
    """Returns a decorator that replaces the parameter `name` with one option per field of `group_class`."""
    group_parameters = inspect.signature(group_class).parameters

    def decorate_command(command: Command) -> Command:
        @functools.wraps(command)
        def run_command(**arguments: Any) -> None:
            group = group_class(**{field: arguments.pop(field) for field in group_parameters})
            command(**{name: group}, **arguments)

        parameters: list[inspect.Parameter] = []
        for parameter in inspect.signature(command).parameters.values():
            parameters += group_parameters.values() if parameter.name == name else [parameter]
        set_parameters(
            run_command, [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
        )
        return run_command

    return decorate_command
