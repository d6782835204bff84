"""The `report` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from nodekin_cli.options.tables import ModelArgument, NewGraphOption, TableOptions, add_table_options
from nodekin_cli.options.threads import add_threads_option
from nodekin_cli.output import print_status_messages, print_to_stderr


@add_threads_option
@add_table_options
def write_report(
    tables: TableOptions,
    model: ModelArgument,
    output: Annotated[Path, Option("--out", metavar="FILE", help="The output file.")] = Path("report.html"),
    evaluation: Annotated[
        Path | None, Option(metavar="FILE", help="The output of `nodekin evaluate --json` for this model.")
    ] = None,
    seeds: Annotated[
        int, Option(min=0, help="Without --evaluation, the number of splits. Each may need a training run.")
    ] = 1,
    new_graph: NewGraphOption = False,
) -> None:
    """Write an HTML page with a model's training curves, scores and sample recommendations."""
    from nodekin_api.report import writer

    with print_status_messages(print_to_stderr):
        path = writer.write_report(
            model,
            output=output,
            evaluation=evaluation,
            seeds=seeds,
            new_graph=new_graph,
            **tables.to_keywords(),
        )
    print(f"wrote {path}")
