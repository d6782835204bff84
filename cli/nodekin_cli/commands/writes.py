"""The commands that change the store of a running server."""

import dataclasses
import json
import sys
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from nodekin_cli.options.connection import ConnectionOptions, add_connection_options
from nodekin_cli.options.nodes import NodeOptions, RelationOption, TypeOption, add_node_options
from nodekin_cli.options.writes import CreateMissingOption, IdempotencyKeyOption, IncrementOption
from nodekin_graph.errors import InputError, quote_value

if TYPE_CHECKING:
    from nodekin import Written

EndIdsArgument = Annotated[
    list[str], Argument(metavar="SOURCE TARGET...", help="Two node ids for each edge.")
]
EndTypesOption = Annotated[str | None, Option(metavar="SOURCE:TARGET", help="The types of the two ends.")]
EventTimeOption = Annotated[
    str | None, Option(help="The edges' time, a number or an ISO date. Default: the store's clock.")
]


@add_connection_options
@add_node_options
def upsert_node(
    node_id: Annotated[str, Argument(metavar="ID", help="The node's id.")],
    *,
    type_name: TypeOption = None,
    node: NodeOptions,
    time: EventTimeOption = None,
    connection: ConnectionOptions,
) -> None:
    """Store a node, or set its features and add edges to it. Print its embedding."""
    with connection.open_client() as client:
        result = client.upsert([node.to_node(type_name, node_id, time)])
    print(
        json.dumps({"position": result.position, "created": result.created, "embedding": result[0].tolist()})
    )


@add_connection_options
def add_edges(
    end_ids: EndIdsArgument,
    types: EndTypesOption = None,
    relation: RelationOption = None,
    weight: Annotated[float | None, Option(help="The weight of each edge.")] = None,
    time: EventTimeOption = None,
    increment: IncrementOption = False,
    create_missing: CreateMissingOption = True,
    idempotency_key: IdempotencyKeyOption = None,
    *,
    connection: ConnectionOptions,
) -> None:
    """Add edges, and create their nodes if they do not exist."""
    pairs = _to_pairs(end_ids)
    weights = None if weight is None else [weight] * len(pairs)
    with connection.open_client() as client:
        result = client.add_edges(
            pairs,
            _parse_types(types),
            relation=relation,
            weights=weights,
            times=time,
            increment=increment,
            create_missing=create_missing,
            idempotency_key=idempotency_key,
        )
    _print_result(result)


@add_connection_options
def remove_edges(
    end_ids: EndIdsArgument,
    types: EndTypesOption = None,
    relation: RelationOption = None,
    time: Annotated[
        str | None, Option(help="Remove only the event at this time, a number or an ISO date.")
    ] = None,
    *,
    connection: ConnectionOptions,
) -> None:
    """Remove edges with all of their events, or one event of each."""
    with connection.open_client() as client:
        _print_result(
            client.remove_edges(_to_pairs(end_ids), _parse_types(types), relation=relation, times=time)
        )


@add_connection_options
def delete_nodes(
    ids: Annotated[list[str], Argument(help="The nodes' ids.")],
    type_name: TypeOption = None,
    time: Annotated[
        str | None, Option(help="No event up to this time recreates the nodes. Default: the store's clock.")
    ] = None,
    *,
    connection: ConnectionOptions,
) -> None:
    """Delete nodes, with their features, edges and events."""
    with connection.open_client() as client:
        _print_result(client.delete(ids, type_name, time=time))


@add_connection_options
def add_column(
    name: Annotated[str, Argument(help="The column's name.")],
    kind: Annotated[str, Argument(help="number, category, tags, text, date or vector.")],
    type_name: TypeOption = None,
    width: Annotated[int, Option(min=0, help="The length of a vector.")] = 0,
    filter_only: Annotated[
        bool, Option("--filter-only", help="Never use the column as a feature in `train --store`.")
    ] = False,
    *,
    connection: ConnectionOptions,
) -> None:
    """Add a column to a node type of a running server's store."""
    with connection.open_client() as client:
        _print_result(client.add_column(type_name, name, kind, width=width, filter_only=filter_only))


@add_connection_options
def flush_writes(connection: ConnectionOptions) -> None:
    """Wait until every embedding reflects the writes so far."""
    with connection.open_client() as client:
        print(f"the embeddings are up to date as of write {client.flush().position}")


@add_connection_options
def write_checkpoint(connection: ConnectionOptions) -> None:
    """Write a checkpoint now, which removes deleted data from the disk."""
    with connection.open_client() as client:
        print(f"the checkpoint contains {client.checkpoint().checkpoint_position} writes")


@add_connection_options
def roll_out_model(
    name: Annotated[str, Argument(help="A model inside the server's --models directory.")],
    force: Annotated[bool, Option("--force", help="Accept a model that scored clearly worse.")] = False,
    *,
    connection: ConnectionOptions,
) -> None:
    """Switch a running server to another model, with no downtime."""
    with connection.open_client() as client:
        server_info = client.rollout(name, force=force)
    if server_info.comparison:
        print(server_info.comparison, file=sys.stderr)  # scripts read the new id from standard output
    print(f"serving model {server_info.model}")


@add_connection_options
def roll_back_model(connection: ConnectionOptions) -> None:
    """Return to the model that was served before the last rollout."""
    with connection.open_client() as client:
        print(f"serving model {client.rollback().model}")


def _to_pairs(end_ids: list[str]) -> list[tuple[str, str]]:
    if len(end_ids) % 2:
        raise InputError(
            f"expected an even number of ids, a source and a target for each edge, got {len(end_ids)}"
        )
    return list(zip(end_ids[::2], end_ids[1::2]))


def _parse_types(text: str | None) -> tuple[str, str] | None:
    if text is None:
        return None
    source, separator, target = text.partition(":")
    if not separator:
        raise InputError(f"--types must have the form SOURCE:TARGET, got {quote_value(text)}")
    return source, target


def _print_result(result: Written) -> None:
    print(json.dumps(dataclasses.asdict(result)))
