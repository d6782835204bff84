"""The `ingest` command."""

from nodekin_cli.options.connection import ConnectionOptions, add_connection_options
from nodekin_cli.options.tables import TableOptions, add_table_options
from nodekin_cli.options.threads import add_threads_option
from nodekin_cli.options.writes import CreateMissingOption, IdempotencyKeyOption, IncrementOption
from nodekin_cli.output import print_status_messages


@add_threads_option
@add_table_options
@add_connection_options
def ingest_tables(
    tables: TableOptions,
    increment: IncrementOption = False,
    create_missing: CreateMissingOption = True,
    idempotency_key: IdempotencyKeyOption = None,
    *,
    connection: ConnectionOptions,
) -> None:
    """Stream tables into a running server. They are read in full before the first write."""
    from nodekin_api.ingestion import ingest

    with connection.open_client() as client, print_status_messages():
        result = ingest(
            client,
            increment=increment,
            create_missing=create_missing,
            idempotency_key=idempotency_key,
            **tables.to_keywords(),
        )
    print(
        f"ingested {result.node_count:,} nodes ({result.created_node_count:,} new) "
        f"and {result.edge_count:,} edges"
    )
    if result.event_count:
        print(
            f"sent {result.event_count:,} events, of which the server skipped {result.skipped_event_count:,}"
        )
