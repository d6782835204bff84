"""The `export` command."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Annotated, Literal

from typer import Argument, Option

from nodekin_cli.options.connection import CredentialOptions, add_credential_options
from nodekin_cli.options.devices import BackendOption, DeviceOption
from nodekin_cli.options.groups import expand_option_group
from nodekin_cli.options.rules import RuleOptions, parse_filter
from nodekin_cli.options.tables import NewGraphOption, TableOptions, add_table_options
from nodekin_cli.options.threads import add_threads_option
from nodekin_cli.output import print_status_messages
from nodekin_graph.errors import InputError

_OUTPUT_HELP = (
    "FILE.parquet; FILE.npy or FILE.faiss, with FILE.ids.parquet; postgresql://...; with --ray, a directory."
)


@dataclass(frozen=True)
class TopKOptions(RuleOptions):
    """The options of an export of recommendations."""

    k: Annotated[
        int | None,
        Option("--top-k", min=1, help="Export this many recommendations for each node of a store."),
    ] = None
    query_type: Annotated[str | None, Option("--for", help="With --top-k, the type of the query nodes.")] = (
        None
    )
    where: Annotated[
        list[str] | None,
        Option(metavar="CONDITION", help="A filter on the hits, as in `recommend`. Repeatable."),
    ] = None
    exclude: Annotated[list[str] | None, Option(metavar="ID", help="Exclude this node. Repeatable.")] = None
    among: Annotated[list[str] | None, Option(metavar="ID", help="Rank only these nodes. Repeatable.")] = None
    metric: Annotated[
        Literal["dot", "cosine", "l2"] | None, Option(help="The score function, as in `recommend`.")
    ] = None

    def export_hits(
        self, directory: str, output: str, hit_type: str, device: DeviceOption, backend: BackendOption
    ) -> None:
        """Exports the recommendations of the store in `directory`, and prints their number."""
        from nodekin_api.recommendation_export import export_recommendations

        assert self.k
        with print_status_messages():
            result = export_recommendations(
                directory,
                output=output,
                k=self.k,
                query_type=self.query_type,
                type=hit_type,
                device=device,
                backend=backend,
                where=parse_filter(self.where or [], "--where"),
                exclude=self.exclude,
                among=self.among,
                metric=self.metric,
                **self.to_arguments(),
            )
        print(f"wrote {result.hit_count:,} hits for {result.query_count:,} nodes to {result.path}")


@add_threads_option
@add_credential_options
@add_table_options
@expand_option_group("top_k", TopKOptions)
def export_embeddings(
    tables: TableOptions,
    output: Annotated[str, Option("--out", metavar="DESTINATION", help=_OUTPUT_HELP)],
    directory: Annotated[str | None, Argument(help="A store, or a model with tables.")] = None,
    address: Annotated[str | None, Option(metavar="HOST:PORT", help="Export from a running server.")] = None,
    type_name: Annotated[
        str, Option("--type", help="The type to export, or with --top-k to recommend.")
    ] = "",
    table: Annotated[
        str | None, Option(metavar="NAME", help="The PostgreSQL table. Default: embeddings.")
    ] = None,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Embed on a Ray cluster; `local` starts one.")
    ] = None,
    parts: Annotated[
        int | None, Option(min=1, max=4096, help="With --ray, the number of parts. Default: by table size.")
    ] = None,
    new_graph: NewGraphOption = False,
    device: DeviceOption = "auto",
    backend: BackendOption = "onnx",
    *,
    top_k: TopKOptions,
    credentials: CredentialOptions,
) -> None:
    """Write every node's embedding to a file or to pgvector, or with --top-k its recommendations."""
    from nodekin_api import exporting

    if top_k.k is not None:
        if directory is None or address or table or ray or parts or new_graph or tables != TableOptions():
            raise InputError(
                "--top-k needs a store directory, and accepts neither --address, --table, --ray nor tables"
            )
        top_k.export_hits(directory, output, type_name, device, backend)
        return
    if top_k != TopKOptions():
        raise InputError("options such as --for, --where and --no-rerank need --top-k, which was not given")
    if (directory is None) == (address is None):
        actual_sources = "neither" if directory is None else "both"
        raise InputError(
            f"expected either a store or model directory, or --address, but got {actual_sources}"
        )
    with ExitStack() as stack, print_status_messages():
        result = exporting.export_embeddings(
            stack.enter_context(credentials.connect_to(str(address))) if directory is None else directory,
            output=output,
            type=type_name,
            table=table,
            ray=ray,
            parts=parts,
            new_graph=new_graph,
            device=device,
            backend=backend,
            **tables.to_keywords(),
        )
    message = f"wrote {result.embedding_count:,} embeddings to {result.destination}"
    if part_counts := result.part_counts_by_device:
        part_summary = " and ".join(
            f"{part_count} on {device_name}" for device_name, part_count in sorted(part_counts.items())
        )
        message += f", in {sum(part_counts.values())} parts: {part_summary}"
    print(message)
