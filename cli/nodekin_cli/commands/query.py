"""The commands that read from a server: `embed`, `recommend`, `predict`, `explain`, `get` and `info`."""

import dataclasses
import json
from typing import Annotated, Any, Literal

from typer import Argument, Option

from nodekin_cli.options.connection import ConnectionOptions, add_connection_options
from nodekin_cli.options.groups import expand_option_group
from nodekin_cli.options.nodes import NodeOptions, TimeOption, TypeOption
from nodekin_cli.options.rules import RuleOptions, add_rule_options, parse_filter
from nodekin_graph.errors import InputError, quote_value


@dataclasses.dataclass(frozen=True)
class QueryOptions(NodeOptions):
    """The stored nodes, or the one unseen node, of a read."""

    ids: Annotated[
        list[str] | None, Argument(help="Stored nodes. Without any, the options describe an unseen node.")
    ] = None
    skip_unknown: Annotated[bool, Option("--skip-unknown", help="Ignore unknown ids.")] = False
    time: TimeOption = None

    def reject_time(self, command_name: str) -> None:
        """Raises InputError if --time was given."""
        if self.time:
            raise InputError(f"{command_name} does not support --time, but got {quote_value(self.time)}")


add_query_options = expand_option_group("query", QueryOptions)


@add_connection_options
@add_query_options
def print_embeddings(
    *, type_name: TypeOption = None, query: QueryOptions, connection: ConnectionOptions
) -> None:
    """Print embeddings from a running server, one JSON array per line."""
    nodes = query.to_queries(type_name, query.ids)
    with connection.open_client() as client:
        for embedding in client.embed(nodes, time=query.time, skip_unknown=query.skip_unknown).tolist():
            print(json.dumps(embedding))


@add_connection_options
@add_query_options
def print_predictions(
    *, type_name: TypeOption = None, query: QueryOptions, connection: ConnectionOptions
) -> None:
    """Print the labels that a running server predicts, one JSON object per node."""
    nodes = query.to_queries(type_name, query.ids)
    query.reject_time("predict")
    with connection.open_client() as client:
        for prediction in client.predict(nodes, skip_unknown=query.skip_unknown):
            print(json.dumps(prediction._asdict()))


@add_connection_options
@add_query_options
def print_explanations(
    *, type_name: TypeOption = None, query: QueryOptions, connection: ConnectionOptions
) -> None:
    """Print the aggregation weights of a node itself and of each neighbor, one JSON array per node."""
    nodes = query.to_queries(type_name, query.ids)
    query.reject_time("explain")
    with connection.open_client() as client:
        for explanation in client.explain(nodes, skip_unknown=query.skip_unknown):
            print(json.dumps([neighbor._asdict() for neighbor in explanation.neighbors]))


@add_connection_options
@add_query_options
@add_rule_options
def print_recommendations(
    hit_type: Annotated[str | None, Option("--type", help="The type to recommend.")] = None,
    query_type: Annotated[str | None, Option("--for", help="The type of the query nodes.")] = None,
    k: Annotated[int, Option("-k", "--k", help="The number of hits.")] = 10,
    where: Annotated[
        list[str] | None,
        Option(
            metavar="CONDITION", help="NAME=A, NAME=A|B, NAME!=A, NAME>=1, or a filter as JSON. Repeatable."
        ),
    ] = None,
    exclude: Annotated[list[str] | None, Option(metavar="ID", help="Exclude this node. Repeatable.")] = None,
    among: Annotated[
        list[str] | None, Option(metavar="ID", help="Rank only these nodes. Repeatable.")
    ] = None,
    metric: Annotated[
        Literal["dot", "cosine", "l2"] | None,
        Option(help="The score function. Default: the server selects it from the two types."),
    ] = None,
    columns: Annotated[
        list[str] | None,
        Option("--show", metavar="COLUMN", help="Print this column with each hit. Repeatable."),
    ] = None,
    explain: Annotated[bool, Option("--explain", help="Print the reason for each hit.")] = False,
    *,
    rules: RuleOptions,
    query: QueryOptions,
    connection: ConnectionOptions,
) -> None:
    """Print recommendations from a running server, one JSON object per hit."""
    nodes = query.to_queries(query_type, query.ids)
    with connection.open_client() as client:
        hit_lists = client.recommend(
            nodes,
            hit_type,
            k,
            where=parse_filter(where or [], "--where"),
            exclude=exclude,
            among=among,
            metric=metric,
            time=query.time,
            columns=columns,
            explain=explain,
            skip_unknown=query.skip_unknown,
            **rules.to_arguments(),
        )
    for node, hits in zip(nodes, hit_lists):
        for hit in hits:
            record: dict[str, Any] = {"for": node.id} if query.ids else {}
            record |= {"type": hit.type, "id": hit.id, "score": round(hit.score, 6)}
            if columns:
                record["columns"] = hit.columns
            if hit.reason:
                record["reason"] = hit.reason._asdict()
            print(json.dumps(record))


@add_connection_options
def print_records(
    ids: Annotated[list[str], Argument(help="The nodes' ids.")],
    type_name: TypeOption = None,
    neighbors: Annotated[bool, Option(help="Print the nodes' edges too.")] = True,
    *,
    connection: ConnectionOptions,
) -> None:
    """Print the stored values and edges of nodes, one JSON object per node, or null if it is absent."""
    with connection.open_client() as client:
        for record in client.get(ids, type_name, neighbors=neighbors):
            fields = record and record._asdict() | {
                "neighbors": [edge._asdict() for edge in record.neighbors]
            }
            print(json.dumps(fields, default=str))  # an exact number may be a Decimal


@add_connection_options
def print_info(connection: ConnectionOptions) -> None:
    """Print a running server's model, node types and state as JSON."""
    with connection.open_client() as client:
        fields = dataclasses.asdict(client.info())
    print(json.dumps({name: value for name, value in fields.items() if name != "schema"}, indent=2))
