"""Tests the parsing of localized numbers and dates."""

import datetime

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodekin_graph.errors import InputError
from nodekin_tables.values.dates import normalize_dates
from tests.tables.conftest import get_contents


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.234,5", "2.000", "7"], [1234.5, 2000, 7]),
        (["1,234.5", "2,000", ""], [1234.5, 2000, None]),
        (["1\u00a0234,5", "\u22123,25"], [1234.5, -3.25]),
        (["0,5 1,25 0", "2 -3,5 1"], [[0.5, 1.25, 0], [2, -3.5, 1]]),
    ],
)
def test_decimal_mark_is_inferred_from_the_whole_column(load_tables, cells, expected):
    text = "id;n\n" + "".join(f"n{index};{cell}\n" for index, cell in enumerate(cells))
    assert get_contents(load_tables(text))[1] == {"n": expected}


DATE_FORMATS = [
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d.%m.%Y",
    "%Y/%m/%d",
    "%-m/%-d/%y",
    "%d-%b-%y",
    "%b %-d, %Y",
    "%-d %B %Y",
]


@pytest.mark.parametrize("day", [*DATE_FORMATS, "%a, %d %b %Y", "%Y-%-m-%-d", "%Y.%m.%d", "%d-%m-%Y"])
@pytest.mark.parametrize("time", ["", " %H:%M", " %-I:%M:%S %p"])
def test_common_date_formats_are_parsed(load_tables, day, time):
    timestamps = [datetime.datetime(1999, 3, 5, 0, 7), datetime.datetime(2024, 12, 31, 12, 30)]
    text = "id\td\n" + "".join(
        f"n{index}\t{value.strftime(day + time)}\n" for index, value in enumerate(timestamps)
    )
    assert get_contents(load_tables(text))[1]["d"] == [
        value if time else value.replace(hour=0, minute=0) for value in timestamps
    ]


@given(
    st.lists(st.dates(datetime.date(1970, 1, 1), datetime.date(2060, 1, 1)), min_size=1, max_size=3),
    st.sampled_from(DATE_FORMATS),
)
def test_date_is_parsed_correctly_or_rejected(days, date_format):
    try:
        iso_dates = normalize_dates(pa.chunked_array([[day.strftime(date_format) for day in days]]), "", None)
    except InputError:
        assert "b" not in date_format.lower()
    else:
        assert iso_dates.cast(pa.timestamp("s")).cast(pa.date32()).to_pylist() == days


@pytest.mark.parametrize("cells", ["30/02/2024", "13/01/2024\ny,01/13/2024"])
def test_impossible_date_is_rejected(load_tables, cells):
    with pytest.raises(InputError, match="is not a date"):
        load_tables(f"id,d\nx,{cells}\n")
