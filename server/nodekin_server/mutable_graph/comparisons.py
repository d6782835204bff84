"""Compares stored numbers and dates with the values of a `where` condition, at the column's precision."""

import operator
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import reduce
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nodekin_graph.arrays import Array, BoolArray
from nodekin_graph.features.exact_values import unify_chunks
from nodekin_graph.parsing import is_text
from nodekin_graph.schema import Column

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "eq": operator.eq,
    "gt": operator.gt,
    "gte": operator.ge,
    "lt": operator.lt,
    "lte": operator.le,
}
_KERNELS = {"gt": pc.greater, "gte": pc.greater_equal, "lt": pc.less, "lte": pc.less_equal}
_EXACT_LITERAL = re.compile(r"[+-]?\d+(E[+-]?\d{1,3})?")  # Any other number is a float64.
_NUMBER = r"^[+-]?\d{1,300}(\.\d+)?$"


def _to_mask(booleans: pa.Array) -> BoolArray:
    """Converts Arrow booleans to a mask, in which a null is False."""
    return np.asarray(booleans.fill_null(False).to_numpy(zero_copy_only=False))


def compare_values(operators: Sequence[str], literals: pa.Array, values: pa.Array) -> BoolArray:
    """Returns the mask of `values` that satisfy each of `operators`, such as "gt", with its literal.

    If `operators` is empty, returns the mask of those that equal one of `literals`.
    """
    if not operators:
        return _to_mask(pc.is_in(values, literals))
    return _to_mask(
        reduce(pc.and_, (_KERNELS[name](values, literal) for name, literal in zip(operators, literals)))
    )


def compare_dates(operators: Sequence[str], literals: pa.Array, values: pa.Array) -> BoolArray:
    """Runs `compare_values` on dates, which are text on both sides if either side has nanoseconds."""
    return compare_values(operators, *unify_chunks([literals, values]))


def compare_numbers(
    column: Column, operators: Sequence[str], texts: Sequence[str], literals: pa.Array, values: pa.Array
) -> BoolArray:
    """Runs `compare_values` on numbers at the precision of `column`. `literals` are `texts` as float64."""
    if column.kind == "category":  # Such a column can hold numbers, for example 16-digit integers.
        values = pc.if_else(pc.match_substring_regex(values, _NUMBER), values, None)
    rounded_values, rounded_literals = _round_to_dtype(values, column), _round_to_dtype(literals, column)
    mask = compare_values(operators, rounded_literals, rounded_values).copy()
    if is_text(values.type) and not column.dtype:
        # Rounding keeps the order, so only values that round to a literal's float need an exact comparison.
        is_tie = _to_mask(pc.is_in(rounded_values, rounded_literals))
        tied_values = values.filter(is_tie).dictionary_encode()
        exact_literals = [
            Decimal(text) if _EXACT_LITERAL.fullmatch(text) else literal
            for text, literal in zip(texts, rounded_literals.to_pylist())
        ]
        tie_matches = [
            _compare_exactly(operators, exact_literals, value) for value in tied_values.dictionary.to_pylist()
        ]
        mask[is_tie] = np.array(tie_matches, np.bool_)[tied_values.indices]
    return mask


def _compare_exactly(operators: Sequence[str], literals: Sequence[Decimal | float], value: str) -> bool:
    matches = (
        _OPERATORS[name](type(literal)(value), literal)
        for name, literal in zip(operators or repeat("eq"), literals)
    )
    return all(matches) if operators else any(matches)


def _round_to_dtype(values: pa.Array, column: Column) -> pa.Array:
    """Returns float64 values, rounded to the column's `dtype` where they are within its range."""
    float_values: Array = values.cast(pa.float64()).to_numpy(zero_copy_only=False)
    if column.dtype:
        with np.errstate(over="ignore"):
            rounded_values = float_values.astype(column.dtype)
        float_values = np.where(np.isinf(rounded_values), float_values, rounded_values)
    return pa.array(
        float_values + 0.0, mask=np.isnan(float_values)
    )  # Adding 0.0 normalizes -0.0 for `is_in`.
