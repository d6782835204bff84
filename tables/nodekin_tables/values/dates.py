"""Converts a text column of dates to ISO 8601 with dateutil, using one field order for the whole column."""

import datetime
import re
from typing import get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nodekin_graph.errors import quote_value
from nodekin_graph.parsing import CellError
from nodekin_graph.read_options import DateOrder, format_option

_ISO_OR_NUMBER = r"^([-+]?\d*\.?\d*([eE][-+]?\d+)?|\d{4}-\d\d-\d\d([T ]\d\d:[\d:.]*(Z|[+-][\d:]+)?)?)$"
# dateutil takes about 50 microseconds a value, so it parses only the distinct days, without their times.
_DAY_AND_TIME = (
    r"(?i)^(?P<day>[^:]*?)(?:(?:T|,? +)(?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:\.\d+)?)?)"
    r" ?(?P<meridiem>[ap]m)? ?(?:z|utc|gmt|(?P<zone>[+-]\d\d(?::?\d\d)?))?)?$"
)
MONTH_PREFIX = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
WEEKDAY_PREFIX = "(mon|tue|wed|thu|fri|sat|sun)"
_DEFAULT_DATES = (datetime.datetime(2000, 1, 1), datetime.datetime(2004, 3, 3))


def normalize_dates(texts: pa.ChunkedArray, path: str, order: DateOrder | None) -> pa.ChunkedArray:
    """Returns `texts` with each date in ISO 8601. Other values are unchanged.

    The field `order` is inferred if it is None. `path` is used only in errors.
    """
    is_normalized = pc.match_substring_regex(texts, _ISO_OR_NUMBER)
    if pc.all(is_normalized).as_py() is not False:
        return texts
    remaining_texts = pc.utf8_trim_whitespace(pc.if_else(is_normalized, None, texts)).cast(pa.string())
    fields = pc.extract_regex(remaining_texts.combine_chunks(), _DAY_AND_TIME)
    days = pc.struct_field(fields, "day").dictionary_encode()
    try:
        iso_days = _parse_days(days.dictionary.to_pylist(), path, order)
    except CellError as error:
        raise CellError(pc.index(days.indices, error.row).as_py(), str(error)) from None
    iso_texts = pc.binary_join_element_wise(
        pa.array(iso_days, pa.string()).take(days.indices), _format_times(fields), "T"
    )
    return pc.coalesce(iso_texts.cast(texts.type), texts)


def _parse_days(days: list[str], path: str, order: DateOrder | None) -> list[str | None]:
    """Returns the ISO date of each of `days`, or None for a value that is not a date.

    Raises CellError, with an index into `days`, if no field order fits all dates, or if several disagree.
    """
    orders = [order] if order else get_args(DateOrder)
    parsed_days = [_parse_day(day) for day in days]
    dates_by_day = {day: date_by_order for day, date_by_order in zip(days, parsed_days) if date_by_order}
    valid_date_counts = {
        field_order: sum(field_order in date_by_order for date_by_order in dates_by_day.values())
        for field_order in orders
    }
    valid_orders = [
        field_order for field_order in orders if valid_date_counts[field_order] == len(dates_by_day)
    ]
    if "dmy" in valid_orders and all("." in day for day in dates_by_day):
        valid_orders = ["dmy"]  # locales that separate the fields with dots put the day first
    best_order = max(valid_orders or orders, key=valid_date_counts.__getitem__)
    for index, date_by_order in enumerate(parsed_days):
        if date_by_order and len({date_by_order[field_order] for field_order in valid_orders}) > 1:
            problem = "has an ambiguous field order"
        elif date_by_order and best_order not in date_by_order:
            problem = f"is not a date in the field order {best_order}"
        else:
            continue
        option = format_option(path, "date-order", "dmy")
        raise CellError(index, f"{quote_value(days[index])} {problem}; set it with {option}, mdy or ymd")
    return [date_by_order.get(best_order) for date_by_order in parsed_days]


def _parse_day(day: str) -> dict[str, str]:
    """Returns the ISO date for each field order in which `day` is valid."""
    # Kind inference recognizes a name by its first three letters, but dateutil rejects `Tues` and `Januar`.
    day = re.sub(rf"(?i)\b({MONTH_PREFIX}|{WEEKDAY_PREFIX})[a-z]+", r"\1", day)
    fields = re.findall(r"\d+", day)
    orders = get_args(DateOrder)
    if len(fields) != 3:  # with a month name, the order does not matter
        date = _parse_date_in_order(day, "dmy") if len(fields) == 2 else None
        return dict.fromkeys(orders, date.isoformat()) if date else {}
    # dateutil swaps the day and the month when the requested order is impossible.
    date_by_order = {
        order: date.isoformat()
        for order in orders
        if (date := _parse_date_in_order(day, order))
        and [date.day, date.month] == [int(fields[order.index(key)]) for key in "dm"]
    }
    if len(fields[0]) == 4 and "ymd" in date_by_order:  # a leading four-digit year is unambiguous
        return dict.fromkeys(orders, date_by_order["ymd"])
    return date_by_order


def _parse_date_in_order(day: str, order: str) -> datetime.date | None:
    """Returns None unless `day` is a complete date with no time."""
    from dateutil import parser

    try:  # a field that `day` lacks comes from the default, so the two results then differ
        first_result, second_result = (
            parser.parse(day, default=default_date, dayfirst=order == "dmy", yearfirst=order == "ymd")
            for default_date in _DEFAULT_DATES
        )
    except ValueError, OverflowError:
        return None
    if first_result != second_result or first_result.time() != datetime.time():
        return None
    if not re.search(r"\d{4}", day):  # dateutil's century depends on today's date; POSIX's does not
        first_result = first_result.replace(year=1969 + (first_result.year - 1969) % 100)
    return first_result.date()


def _format_times(fields: pa.StructArray) -> pa.Array:
    """Returns the time of day on the 24-hour clock, with its UTC offset."""

    def get_field(name: str, default: str) -> pa.Array:
        values = pc.struct_field(fields, name).fill_null("")
        return pc.if_else(pc.equal(values, ""), default, values)

    hours = np.asarray(get_field("hour", "0").cast(pa.int64()))
    meridiems = pc.utf8_lower(get_field("meridiem", ""))
    hours = np.where(pc.equal(meridiems, ""), hours, hours % 12 + 12 * np.asarray(pc.equal(meridiems, "pm")))
    hour_texts = pc.utf8_lpad(pa.array(hours).cast(pa.string()), 2, "0")
    return pc.binary_join_element_wise(hour_texts, get_field("rest", ":00"), get_field("zone", ""), "")
