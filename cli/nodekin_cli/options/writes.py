"""The options that `add-edges` and `ingest` share."""

from typing import Annotated

from typer import Option

IncrementOption = Annotated[
    bool, Option("--increment", help="Add each weight to the stored one, instead of replacing it.")
]
CreateMissingOption = Annotated[
    bool, Option(help="Create an edge's nodes if they do not exist, or else reject the write.")
]
IdempotencyKeyOption = Annotated[
    str | None, Option(metavar="KEY", help="Repeating the command with the same key changes nothing.")
]
