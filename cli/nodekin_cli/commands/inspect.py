"""The `inspect` command."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from nodekin_cli.options.tables import TableOptions, add_table_options
from nodekin_cli.options.threads import add_threads_option


@add_threads_option
@add_table_options
def inspect_tables(
    tables: TableOptions,
    write_config: Annotated[
        Path | None, Option(metavar="FILE", help="Write a config file that reads the tables this way.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show how tables are read: counts, degrees, column kinds, and ids that have no row."""
    import msgspec

    from nodekin_api import inspection

    result = inspection.inspect_tables(write_config=write_config, **tables.to_keywords())
    print(json.dumps(msgspec.to_builtins(result.summary), indent=1) if as_json else result.description)
