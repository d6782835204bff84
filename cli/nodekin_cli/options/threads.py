"""The --threads option of the commands that compute."""

import functools
import inspect
from typing import Annotated, Any

from typer import Option

from nodekin_cli.options.groups import Command, set_parameters
from nodekin_graph.threads import MAX_THREADS, THREADS_VARIABLE, configure_thread_pools

_HELP = "Compute threads of each process. Default: the CPUs that its affinity mask and cgroup quota allow."
ThreadCount = Annotated[int | None, Option(min=1, max=MAX_THREADS, envvar=THREADS_VARIABLE, help=_HELP)]


def add_threads_option(command: Command) -> Command:
    """Returns `command` with a --threads option, which is applied before the command imports any library."""

    @functools.wraps(command)
    def run_command(threads: int | None, **arguments: Any) -> None:
        configure_thread_pools(threads)
        command(**arguments)

    option = inspect.Parameter(
        "threads", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=ThreadCount
    )
    set_parameters(run_command, [*inspect.signature(command).parameters.values(), option])
    return run_command
