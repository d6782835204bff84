"""The options of `recommend` that filter, rank and select its hits."""

import json
import re
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Option

from nodekin_cli.options.groups import expand_option_group
from nodekin_graph.errors import InputError, quote_value

_COMPARISONS = {">": "gt", ">=": "gte", "<": "lt", "<=": "lte"}


@dataclass(frozen=True)
class RuleOptions:
    """The options that correspond to keyword arguments of `Client.recommend`."""

    rerank: Annotated[bool, Option(help="Order the hits with the model's ranker, if it has one.")] = True
    keep_neighbors: Annotated[
        bool, Option("--keep-neighbors", help="Allow the query's neighbors as hits.")
    ] = False
    excluded_relations: Annotated[
        list[str] | None,
        Option(
            "--exclude-relation", metavar="NAME", help="Exclude only this relation's neighbors. Repeatable."
        ),
    ] = None
    negative: Annotated[
        list[str] | None, Option(metavar="ID", help="Avoid hits that resemble this node. Repeatable.")
    ] = None
    boost: Annotated[
        list[str] | None,
        Option(metavar="CONDITION:AMOUNT", help="Add AMOUNT to the score of each match. Repeatable."),
    ] = None
    max_per: Annotated[
        list[str] | None, Option(metavar="COLUMN=N", help="Allow N hits for each value. Repeatable.")
    ] = None
    diversity: Annotated[float, Option(min=0, max=1, help="How much to prefer dissimilar hits.")] = 0.0
    new: Annotated[int, Option(min=0, help="Reserve this many of the hits for new nodes.")] = 0
    max_new: Annotated[int | None, Option(min=0, help="Allow at most this many new nodes as hits.")] = None
    offset: Annotated[int, Option(min=0, help="Skip this many hits.")] = 0

    def to_arguments(self) -> dict[str, Any]:
        """Returns the keyword arguments for `Client.recommend`."""
        return {
            "rerank": self.rerank,
            "exclude_neighbors": self.excluded_relations or not self.keep_neighbors,
            "negative": self.negative,
            "boost": list(map(_parse_boost, self.boost or ())),
            "max_per": dict(map(_parse_group_limit, self.max_per or ())),
            "diversity": self.diversity,
            "new": self.new,
            "max_new": self.max_new,
            "offset": self.offset,
        }


add_rule_options = expand_option_group("rules", RuleOptions)


def parse_filter(condition_texts: list[str], option_name: str) -> dict[str, Any]:
    """Returns the client's `where` argument for the conjunction of `condition_texts`."""
    where: dict[str, Any] = {}
    for text in condition_texts:
        if text.lstrip().startswith("{"):
            where.setdefault("$and", []).append(_parse_json_filter(text, option_name))
            continue
        if not (match := re.fullmatch(r"(.+?)\s*(>=|<=|!=|=|>|<)\s*(.+)", text)):
            raise InputError(
                f"{option_name} must be a column, one of = != < <= > >=, and a value; got {quote_value(text)}"
            )
        column, symbol, value = match.groups()
        conditions = where.setdefault(column, {})
        if symbol == "!=" or (symbol == "=" and "|" not in value):
            conditions.setdefault("all" if symbol == "=" else "not_in", []).extend(value.split("|"))
            continue
        operator, operand = ("in", value.split("|")) if symbol == "=" else (_COMPARISONS[symbol], value)
        if conditions.setdefault(operator, operand) != operand:
            raise InputError(
                f"{option_name} {quote_value(text)} conflicts with an earlier condition; expected at most "
                f"one `{symbol}` condition on the column {quote_value(column)}"
            )
    return where


def _parse_json_filter(text: str, option_name: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise InputError(f"{option_name} {quote_value(text)} is not valid JSON: {error}") from None


def _parse_boost(text: str) -> tuple[dict[str, Any], float]:
    if not (match := re.fullmatch(r"(.+):\s*([+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?)", text)):
        raise InputError(
            f"--boost must have the form CONDITION:AMOUNT, such as brand=acme:0.5, got {quote_value(text)}"
        )
    return parse_filter([match[1]], "--boost"), float(match[2])


def _parse_group_limit(text: str) -> tuple[str, int]:
    if not (match := re.fullmatch(r"(.+)=(\d{1,9})", text)):
        raise InputError(f"--max-per must have the form COLUMN=N, such as brand=2, got {quote_value(text)}")
    return match[1], int(match[2])
