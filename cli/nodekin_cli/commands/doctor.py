"""The `doctor` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from nodekin_cli.options.threads import add_threads_option


@add_threads_option
def check_installation(
    model: Annotated[Path | None, Argument(help="The model to test. Default: a small generated one.")] = None,
) -> None:
    """Report the driver and the libraries, and test a model on the GPU with each backend."""
    from nodekin_api.diagnostics import run_diagnostics

    for line in run_diagnostics(model):
        print(line)
