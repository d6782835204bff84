"""The command table, and the conversion of errors to an exit status and a one-line message."""

import gc
import io
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from nodekin_cli.commands import (
    bench,
    build,
    demo,
    doctor,
    evaluate,
    export,
    ingest,
    inspect,
    maintenance,
    query,
    report,
    serve,
    train,
    writes,
)
from nodekin_cli.options.groups import Command
from nodekin_graph.errors import UserError

_COMMANDS: dict[str, Command] = {
    "demo": demo.run_demo,
    "inspect": inspect.inspect_tables,
    "train": train.train_model,
    "evaluate": evaluate.evaluate_model,
    "report": report.write_report,
    "build": build.build_store,
    "serve": serve.run_server,
    "export": export.export_embeddings,
    "embed": query.print_embeddings,
    "recommend": query.print_recommendations,
    "predict": query.print_predictions,
    "explain": query.print_explanations,
    "get": query.print_records,
    "info": query.print_info,
    "bench": bench.run_benchmark,
    "upsert": writes.upsert_node,
    "add-edges": writes.add_edges,
    "remove-edges": writes.remove_edges,
    "delete": writes.delete_nodes,
    "add-column": writes.add_column,
    "ingest": ingest.ingest_tables,
    "flush": writes.flush_writes,
    "checkpoint": writes.write_checkpoint,
    "rollout": writes.roll_out_model,
    "rollback": writes.roll_back_model,
    "backup": maintenance.back_up_store,
    "dump": maintenance.dump_store,
    "check": maintenance.check_store,
    "trim-log": maintenance.trim_log,
    "doctor": doctor.check_installation,
}
# Each option of `serve` is also an environment variable, such as NODEKIN_PORT.
_CONTEXT_SETTINGS = {"serve": {"auto_envvar_prefix": "NODEKIN"}}

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for name, command in _COMMANDS.items():
    app.command(name, context_settings=_CONTEXT_SETTINGS.get(name))(command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(version("nodekin"))
        raise typer.Exit


@app.callback(help="Embeddings and recommendations for nodes that a graph model has never seen.")
def _declare_global_options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    """Runs the command in `sys.argv`, and exits with status 1 on an error that the user can correct."""
    gc.set_threshold(100_000)  # imports and the ONNX export allocate many objects, but little garbage
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal's encoding may lack some characters
    try:
        app(prog_name="nodekin")
    except UserError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        sys.exit(f"error: {prefix}{error.strerror or error}")
