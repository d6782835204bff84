"""Matches an edge table to its relations, and applies the table's options to them."""

import msgspec

from nodekin_graph.errors import InputError, format_list, quote_value
from nodekin_graph.graph import MAX_WEIGHT
from nodekin_graph.schema import DEFAULT_RELATION, Relation
from nodekin_tables.config import EdgeTable, Tables


def get_relations_between(relations: list[Relation], spec: EdgeTable, directed: bool) -> list[Relation]:
    """Returns the `relations` between the two node types of `spec`, in either order unless `directed`."""
    type_pairs = [(spec.source, spec.target)] + ([] if directed else [(spec.target, spec.source)])
    return [relation for relation in relations if (relation.source, relation.target) in type_pairs]


def find_table_relations(
    relations: list[Relation], requested_relation: Relation, candidates: list[Relation], is_known_schema: bool
) -> list[Relation]:
    """Returns those of `candidates` whose saved options apply to `requested_relation`.

    In a known schema there must be at least one, and the default name matches a sole candidate.
    """
    if requested_relation.relation_column:
        matches = [relation for relation in candidates if relation.relation_column]
    else:
        matches = [relation for relation in candidates if relation.name == requested_relation.name]
    if matches or not is_known_schema:
        return matches
    if candidates and requested_relation.name == DEFAULT_RELATION:
        if requested_relation.relation_column or len(candidates) == 1:
            return candidates
        relation_column = next(filter(None, (relation.relation_column for relation in candidates)), None)
        raise InputError(
            f"the model has no relation {quote_value(requested_relation)}, but has {format_list(candidates)}"
            + (
                f", and the table lacks their relation column {quote_value(relation_column)}"
                if relation_column
                else ""
            )
            + "; pass --relation-column COLUMN, or name the relation, as in "
            f"--edges {requested_relation.source}:{candidates[0].name}:{requested_relation.target}=FILE"
        )
    raise InputError(
        f"the model has no relation {quote_value(requested_relation)}; "
        f"its relations: {format_list(relations)}"
    )


def apply_weight_options(relation: Relation, spec: EdgeTable, tables: Tables, path: str) -> Relation:
    """Returns `relation` with the `min_weight` and `aggregate` of `spec`, or else of `tables`.

    A table without weights ignores the options of `tables`, and rejects those of `spec`.
    """
    if not relation.weight_column:
        for name, value in (("min_weight", spec.min_weight), ("aggregate", spec.aggregate)):
            if value is not None:
                raise InputError(f"{path}: {name} = {value!r} needs a weight column; set `weight`")
        return relation
    min_weight = tables.min_weight if spec.min_weight is None else spec.min_weight
    if min_weight is not None:
        if not 0 <= min_weight <= MAX_WEIGHT:
            raise InputError(f"{path}: min_weight is {min_weight:g}; expected 0 to {MAX_WEIGHT:g}")
        relation = msgspec.structs.replace(relation, min_weight=min_weight)
    aggregate = spec.aggregate or tables.aggregate or relation.aggregate
    return msgspec.structs.replace(relation, aggregate=aggregate)
