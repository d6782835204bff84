"""Compiles a `where` filter into a function of nodes, and each condition into a predicate over values."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nodekin_graph.arrays import BoolArray, IndexArray
from nodekin_graph.errors import InputError, format_list, quote_value
from nodekin_graph.features.exact_values import parse_exact
from nodekin_graph.parsing import TEXT_TYPE, CellError, parse_numbers
from nodekin_graph.schema import Column
from nodekin_server.commands import Alternatives, Condition, Where
from nodekin_server.mutable_graph.columns import MutableColumn, Predicate
from nodekin_server.mutable_graph.comparisons import compare_dates, compare_numbers, compare_values

type Columns = Mapping[str, MutableColumn]
type NodeFilter = Callable[[Columns, IndexArray], BoolArray]  # returns the mask of the nodes that match


def compile_filter(where: Where) -> NodeFilter:
    """Compiles `where` into a `NodeFilter`. Raises `InputError` if a condition is invalid for its column."""
    return partial(_match_all, [_compile_element(element) for element in where])


def _compile_element(element: Condition | Alternatives) -> NodeFilter:
    if isinstance(element, Alternatives):
        return partial(_match_any, [compile_filter(where) for where in element.filters], element.is_negated)
    predicate: Predicate
    if element.is_null is not None:
        predicate = partial(_test_null, element.is_null)
    elif element.is_negated:
        predicate = partial(_negate_predicate, _compile_comparison(element))
    else:
        predicate = _compile_comparison(element)
    return lambda columns, nodes: columns[element.column.name].evaluate_predicate(nodes, predicate)


def _match_all(filters: list[NodeFilter], columns: Columns, nodes: IndexArray) -> BoolArray:
    mask = np.ones(len(nodes), np.bool_)
    for node_filter in filters:
        mask &= node_filter(columns, nodes)
    return mask


def _match_any(filters: list[NodeFilter], is_negated: bool, columns: Columns, nodes: IndexArray) -> BoolArray:
    mask = np.zeros(len(nodes), np.bool_)
    for node_filter in filters:
        mask |= node_filter(columns, nodes)
    return ~mask if is_negated else mask


def _test_null(is_null: bool, values: pa.Array) -> BoolArray:
    return np.asarray(values.is_null() if is_null else values.is_valid())


def _negate_predicate(predicate: Predicate, values: pa.Array) -> BoolArray:
    return ~predicate(values) & _test_null(False, values)


def _compile_comparison(condition: Condition) -> Predicate:
    column, values, bounds, *_ = condition
    _validate_condition(condition)
    operators = [operator for operator, _ in bounds]
    operand_texts = values or [text for _, text in bounds]
    is_numeric = column.kind == "number" or (column.kind == "category" and bool(bounds))
    literals = _parse_literals(column, operand_texts, is_numeric)
    if is_numeric:
        return partial(compare_numbers, column, operators, operand_texts, literals)
    if column.kind == "tags":
        return partial(_has_any_tag, literals)
    return partial(compare_dates if column.kind == "date" else compare_values, operators, literals)


def _validate_condition(condition: Condition) -> None:
    column, values, bounds, *_ = condition
    if column.kind == "vector":
        raise _create_filter_error(column, "a vector column takes no condition")
    if bounds and column.kind in ("tags", "text"):
        raise _create_filter_error(
            column, f"a {column.kind} column takes no range; give a value or a list of values"
        )
    if bounds and values:
        raise _create_filter_error(
            column, f"expected either values or bounds, got {len(values)} values and {len(bounds)} bounds"
        )
    if column.kind == "tags" and (joined_tags := [value for value in values if "|" in value]):
        raise _create_filter_error(
            column, f"{quote_value(joined_tags[0])} contains '|'; give several tags as a list"
        )


def _parse_literals(column: Column, operand_texts: Sequence[str], is_numeric: bool) -> pa.Array:
    """Parses `operand_texts` as float64 if `is_numeric`, and otherwise as values of `column`."""
    strings = pa.array(operand_texts, TEXT_TYPE)
    kind = "category" if column.kind == "tags" else column.kind
    try:
        literals = parse_numbers(strings) if is_numeric else parse_exact(strings, Column(column.name, kind))
    except CellError as error:
        if column.kind == "category":
            raise _create_filter_error(
                column, f"a category column takes no range except of numbers, and {error}"
            ) from None
        raise _create_filter_error(column, str(error)) from None
    if literals.null_count:
        raise _create_filter_error(column, f"a value is missing or empty in {format_list(operand_texts)}")
    return literals


def _create_filter_error(column: Column, cause: str) -> InputError:
    return InputError(f"`where` on {quote_value(column.name)}: {cause}")


def _has_any_tag(tags: pa.Array, tag_lists: pa.Array) -> BoolArray:
    mask = np.zeros(len(tag_lists), np.bool_)
    mask[pc.list_parent_indices(tag_lists).to_numpy()[compare_values((), tags, tag_lists.flatten())]] = True
    return mask
