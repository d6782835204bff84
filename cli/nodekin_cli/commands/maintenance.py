"""The `backup`, `dump`, `check` and `trim-log` commands."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nodekin_cli.options.connection import CredentialOptions, add_credential_options
from nodekin_cli.options.threads import add_threads_option
from nodekin_graph.errors import InputError

StoreArgument = Annotated[Path, Argument(help="A store. A server may be running on it.")]


def back_up_store(
    store: StoreArgument,
    output_directory: Annotated[Path, Option("--out", metavar="DIRECTORY", help="A new or empty directory.")],
) -> None:
    """Copy a consistent snapshot of a store. The copy is itself a store."""
    from nodekin_server.store import maintenance

    position = maintenance.back_up_store(store, output_directory)
    print(f"wrote {output_directory}, as of write {position}")


@add_credential_options
def dump_store(
    output_directory: Annotated[Path, Option("--out", metavar="DIRECTORY", help="A new or empty directory.")],
    store: Annotated[Path | None, Argument(help="A store. A server may be running on it.")] = None,
    address: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Dump from a running server, with the admin role.")
    ] = None,
    *,
    credentials: CredentialOptions,
) -> None:
    """Write a store's graph as Parquet tables and a graph.toml, from which `build` makes an equal store."""
    from nodekin_api import dumping

    if (store is None) == (address is None):
        actual_sources = "neither" if store is None else "both"
        raise InputError(f"expected either a store directory or --address, but got {actual_sources}")
    with ExitStack() as stack:
        source = stack.enter_context(credentials.connect_to(str(address))) if store is None else store
        position = dumping.dump_store(source, output_directory=output_directory)
    print(f"wrote {output_directory}, as of write {position}")


@add_threads_option
def check_store(store: StoreArgument) -> None:
    """Verify a store, and rebuild its derived files if any is corrupt."""
    from nodekin_server.store import maintenance

    result = maintenance.check_store(store)
    if result.repaired:
        print(result.repaired)
    print(f"{store} is valid, as of write {result.position}")


def trim_log(
    backup: Annotated[Path, Argument(help="The oldest backup that a replica may still start from.")],
    log: Annotated[
        str, Option(metavar="URL", envvar="NODEKIN_LOG", help="The database with the shared log.")
    ],
) -> None:
    """Remove the writes that a backup contains from the replicas' shared log."""
    from nodekin_api.arguments import validate_database_url

    validate_database_url("--log", log)
    from nodekin_server.store.replica import trim_shared_log

    removed_count, position = trim_shared_log(backup, log)
    print(f"removed {removed_count:,} writes; the log continues from write {position}")
