"""The `build` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from nodekin_cli.options.devices import BackendOption, DeviceOption
from nodekin_cli.options.tables import ModelArgument, NewGraphOption, TableOptions, add_table_options
from nodekin_cli.options.threads import add_threads_option
from nodekin_cli.output import print_status_messages


@add_threads_option
@add_table_options
def build_store(
    tables: TableOptions,
    model: ModelArgument,
    output_directory: Annotated[Path, Option("--out", metavar="STORE", help="The output directory.")],
    new_graph: NewGraphOption = False,
    device: DeviceOption = "auto",
    backend: BackendOption = "onnx",
) -> None:
    """Embed and index every node of the tables into a store. Without tables, the store is empty."""
    from nodekin_api import building

    with print_status_messages():
        result = building.build_store(
            model,
            output_directory=output_directory,
            new_graph=new_graph,
            device=device,
            backend=backend,
            **tables.to_keywords(),
        )
    for type_name, recall in result.index_recalls.items():
        description = "exact" if recall is None else f"approximate, measured recall@10 {recall:.3f}"
        print(f"index of {type_name}: {description}")
    print(f"wrote {result.node_count:,} embeddings to {result.store_directory}")
