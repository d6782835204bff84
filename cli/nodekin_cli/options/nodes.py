"""The options that describe one node in a request."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Option

from nodekin_cli.options.groups import expand_option_group
from nodekin_graph.errors import InputError, quote_value

if TYPE_CHECKING:
    from nodekin import Node, Ref

TypeOption = Annotated[str | None, Option("--type", help="The node type.")]
RelationOption = Annotated[str | None, Option(help="The relation, if the types do not determine it.")]
TimeOption = Annotated[str | None, Option("--time", help="For a temporal model, a number or an ISO date.")]


@dataclass(frozen=True)
class NodeOptions:
    """The neighbors and features of a node."""

    neighbors: Annotated[
        list[str] | None, Option("--neighbor", "-n", metavar="ID", help="A neighbor. Repeatable.")
    ] = None
    neighbor_type: Annotated[str | None, Option(help="The type of the neighbors, if it is ambiguous.")] = None
    relation: RelationOption = None
    features: Annotated[
        list[str] | None,
        Option(
            "--feature", "-f", metavar="NAME=VALUE", help="A feature, written as in a CSV cell. Repeatable."
        ),
    ] = None

    def to_node(self, type_name: str | None, node_id: str | None = None, time: str | None = None) -> Node:
        """Returns the node that the options describe. `time` is that of its edges, in an upsert."""
        from nodekin import Node, Ref

        return Node(
            node_id,
            type=type_name,
            features=dict(map(_parse_feature, self.features or ())),
            neighbors=[Ref(neighbor_id, self.neighbor_type) for neighbor_id in self.neighbors or ()],
            relations=self.relation,
            times=time,
        )

    def to_queries(self, type_name: str | None, node_ids: list[str] | None) -> list[Node | Ref]:
        """Returns the stored nodes with `node_ids` if any, else the unseen node that the options describe."""
        from nodekin import Ref

        if not node_ids:
            return [self.to_node(type_name)]
        if self.neighbors or self.features:
            raise InputError(
                "expected either the ids of stored nodes, or --neighbor and --feature for an unseen node, "
                f"but got those options and the id {quote_value(node_ids[0])}"
            )
        return [Ref(node_id, type_name) for node_id in node_ids]


add_node_options = expand_option_group("node", NodeOptions)


def _parse_feature(text: str) -> tuple[str, str]:
    name, separator, value = text.partition("=")
    if not separator:
        raise InputError(f"--feature must have the form NAME=VALUE, got {quote_value(text)}")
    return name, value
