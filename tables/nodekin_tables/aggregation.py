"""Aggregates the rows of a relation into one edge for each pair of nodes."""

from collections.abc import Sequence

import numpy as np

from nodekin_graph.arrays import Array, BoolArray
from nodekin_graph.errors import InputError, quote_value
from nodekin_graph.graph import Edges, merge_duplicate_edges, select_max_by_key
from nodekin_graph.ids import IdTable
from nodekin_graph.schema import Relation, Schema


def aggregate_rows(
    schema: Schema, relation: Relation, ids: IdTable, rows: Edges, times: Array | None
) -> tuple[Edges, BoolArray | None]:
    """Returns one edge for each pair in `rows`, and a mask of those below `min_weight`, if any are."""
    is_symmetric = schema.is_symmetric(relation)
    if relation.weight_column and relation.aggregate in ("max", "last"):
        edges = select_max_by_key(rows, rows.weights if relation.aggregate == "max" else times, is_symmetric)
    else:
        edges = merge_duplicate_edges(rows, bool(relation.weight_column), is_symmetric)
    if not relation.min_weight:
        return edges, None
    is_below_min_weight = edges.weights < np.float32(relation.min_weight)
    if relation.aggregate is None and len(edges.sources) < len(rows.sources):
        max_weights = select_max_by_key(rows, rows.weights, is_symmetric).weights
        passes_only_by_sum = ~is_below_min_weight & (max_weights < np.float32(relation.min_weight))
        if passes_only_by_sum.any():
            raise _make_ambiguous_sum_error(relation, ids, edges, int(passes_only_by_sum.argmax()))
    return edges, is_below_min_weight if is_below_min_weight.any() else None


def _make_ambiguous_sum_error(relation: Relation, ids: IdTable, edges: Edges, index: int) -> InputError:
    source, target = ids.get_ids(np.array([edges.sources[index], edges.targets[index]]))
    return InputError(
        f"relation {quote_value(relation)}: the pair {quote_value(source)}, {quote_value(target)} reaches "
        f"--min-weight {relation.min_weight:g} only because its rows sum to {edges.weights[index]:g}. "
        "Pass --aggregate sum for counts, or --aggregate max or --aggregate last for ratings"
    )


def concatenate_times(relation: Relation, times: Sequence[Array | None]) -> Array | None:
    """Concatenates the times of a relation's tables. Returns None unless every table has times."""
    available_times = [values for values in times if values is not None]
    if relation.aggregate == "last" and 0 < len(available_times) < len(times):
        raise InputError(
            f"relation {quote_value(relation)}: --aggregate last needs a time in all of its tables or in "
            f"none, but {len(available_times)} of its {len(times)} tables have one"
        )
    return np.concatenate(available_times) if available_times and len(available_times) == len(times) else None
