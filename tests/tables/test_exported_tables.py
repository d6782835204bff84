"""Tests tables in the forms that databases, numpy and pandas export."""

import datetime
import subprocess
import sys
import uuid
from pathlib import Path

import numpy as np
import pandas
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from nodekin_graph.errors import InputError
from nodekin_graph.schema import Column, NodeType, Schema
from nodekin_tables.config import EdgeTable, NodeTable, Tables
from nodekin_tables.loader import load_graph
from tests.tables.conftest import get_contents

CASES = Path(__file__).with_name("cases")


@pytest.mark.parametrize(
    ("name", "end_columns"),
    [
        ("movie-first.csv", ("userId", "movieId")),
        ("order-id.csv", ("user_id", "movie_id")),
        ("time-first.csv", ("userId", "movieId")),
        ("float-ids.csv", ("userId", "movieId")),
    ],
)
def test_edge_table_has_the_pairs_that_pandas_reads(name, end_columns):
    nodes, edges = NodeTable(str(CASES / "films.csv"), "movie"), EdgeTable(str(CASES / name), "user", "movie")
    graph = load_graph(Tables((nodes,), (edges,)))
    expected = pandas.read_csv(CASES / name)[list(end_columns)].astype(int).astype(str)
    assert set(get_contents(graph)[2][0]) == set(expected.itertuples(index=False, name=None))
    assert graph.bounds[2] - graph.bounds[1] == expected[end_columns[0]].nunique()


@pytest.mark.parametrize(
    ("name", "ids", "columns"),
    [
        ("numpy-tags.csv", "a b c", {"tags": [["red", "blue"], ["red"], ["green", "blue"]]}),
        ("pg-array.csv", "a b c", {"tags": [["red", "blue"], ["red"], ["blue", "green"]]}),
        ("pg-array.csv", "a b c", {"vec": np.float32([[0.1, 0.2], [0.3, 0.4], [0.5, 0.6]]).tolist()}),
        ("decimal10-id.parquet", "1 2 3", {"price": [1, 2, 3]}),
        ("nan.parquet", "a b c", {"price": [1, None, 3]}),
        ("mysql.csv", "a b", {"title": ['He said "hi", twice', "plain text here"]}),
        (
            "unquoted.tsv",
            "tt1 tt2 tt3",
            {"primaryTitle": ["Carmencita dances", '"Rolling in the Deep Dish', "Pauvre Pierrot"]},
        ),
    ],
)
def test_node_table_loads_with_no_option(load_tables, name, ids, columns):
    actual_ids, actual_columns, _ = get_contents(load_tables(CASES / name))
    assert actual_ids == ids.split()
    assert {name: actual_columns[name] for name in columns} == columns


@pytest.mark.parametrize(
    ("nodes", "edges", "ids"),
    [
        (None, "a,b\n1.0,2\n-3.0,1\n", ["1", "-3", "2"]),
        ("id,size\n1.0,5\n1.5,6\n", "a,b\n1.0,1.0\n", ["1.0", "1.5"]),
        (None, "a,b\n5.0,x\n6.0,y\n5,x\n6,x\n", ["5", "6", "x", "y"]),  # concatenated pandas exports
        (None, "a,b\n01.0,x\n", ["01.0", "x"]),
    ],
)
def test_ids_are_integers_only_if_whole_columns_are_whole_numbers(load_tables, nodes, edges, ids):
    assert get_contents(load_tables(nodes, edges))[0] == ids


@pytest.mark.parametrize(
    ("suffix", "user_ids", "row"),
    [
        (".csv", ["1.5", "5", "5.0"], 4),
        (".csv", ["1.5", *["5"] * 2000, "5.00"], 2003),
        (".parquet", ["5", "5.0"], 2),
    ],
)
def test_both_formats_of_an_integer_are_rejected_if_they_are_not_merged(
    load_tables, tmp_path, suffix, user_ids, row
):
    frame, path = pandas.DataFrame({"user": user_ids, "item": "x"}), tmp_path / f"orders{suffix}"
    if suffix == ".csv":
        frame.to_csv(path, index=False)
    else:
        frame.to_parquet(path)
    with pytest.raises(
        InputError, match=rf"row {row}, column 'user': the ids 5\.0+ and 5 would be different"
    ):
        load_tables(edges=path)


def test_uuids_become_canonical_strings(load_tables, tmp_path):
    expected = [str(value) for value in pq.read_table(CASES / "uuid.parquet")["id"].to_pylist()]
    assert get_contents(load_tables(CASES / "uuid.parquet"))[0] == expected
    owners = pa.array([None, uuid.UUID(int=0).bytes], pa.uuid())
    pq.write_table(pa.table({"id": ["a", "b"], "owner": owners}), path := tmp_path / "owners.parquet")
    assert get_contents(load_tables(path))[1] == {"owner": [None, str(uuid.UUID(int=0))]}


@pytest.mark.parametrize(
    ("text", "ids", "columns"),
    [
        ("word,count\nmean,5\nmax,7\nsum,2\n", ["mean", "max", "sum"], {"count": [5, 7, 2]}),
        ("country,2020,2025\nfr,1,2\nde,3,4\n", ["fr", "de"], {"2020": [1, 3], "2025": [2, 4]}),
        ("pair\nA|B\nC|D\nE|F\n", ["A|B", "C|D", "E|F"], {}),
        ("1,a|b|c\n2,d|e|f\n", ["1", "2"], {"2": [["a", "b", "c"], ["d", "e", "f"]]}),
        ("id,size\n---,\nx,1\n", ["---", "x"], {"size": [None, 1]}),
        (
            'id,t\na,"{""x y"",NULL,""p,q""}"\nb,{}\nc,\n',
            ["a", "b", "c"],
            {"t": [["x y", None, "p,q"], [], None]},
        ),
        ('id,t\na,"{1,2}"\nb,{3}\n', ["a", "b"], {"t": [["1", "2"], ["3"]]}),
        ('id,t\na,"{""k"":1}"\n', ["a"], {"t": ['{"k":1}']}),
        ("id,t\na,\"['x' 'y'\n 'z']\"\n", ["a"], {"t": [["x", "y", "z"]]}),
        ('id,path,n\na,"C:\\x\\",1\nb,"D:\\",2\n', ["a", "b"], {"path": ["C:\\x\\", "D:\\"], "n": [1, 2]}),
        ('id,t,n\na,"x\\"y",\\N\nb,\\N,2\n', ["a", "b"], {"t": ['x"y', None], "n": [None, 2]}),
        (
            "id,d\na,1/13/69\nb,1/2/68\n",
            ["a", "b"],
            {"d": [datetime.datetime(1969, 1, 13), datetime.datetime(2068, 1, 2)]},
        ),
    ],
)
def test_valid_file_is_neither_rejected_nor_altered(load_tables, text, ids, columns):
    assert get_contents(load_tables(text))[:2] == (ids, columns)


@pytest.mark.parametrize(
    ("delimiter", "cell", "options", "expected"),
    [("\t", '"Open', {"quote": "none"}, '"Open'), (",", '"a \\"b\\", c"', {"escape": "\\"}, 'a "b", c')],
)
def test_quoting_beyond_the_sample_names_its_option(load_tables, delimiter, cell, options, expected):
    rows = [("id", "title", "year"), *((f"n{index}", "plain", "1") for index in range(300)), ("x", cell, "2")]
    text = "".join(delimiter.join(row) + "\n" for row in [*rows, ("y", "plain", "3")])
    with pytest.raises(InputError, match=f"--{next(iter(options))} nodes.csv="):
        load_tables(text)
    assert get_contents(load_tables(text, **options))[1]["title"][-2:] == [expected, "plain"]


@pytest.mark.parametrize(
    ("text", "option"),
    [
        ("ann,1990\nbo,1985\n", "--header"),
        ("ann,30\nbo,41\n", "--header"),
        ("Report\nsku;colour\nx;red\n", "--skip-rows"),
    ],
)
def test_ambiguous_first_row_names_its_option(load_tables, text, option):
    with pytest.raises(InputError, match=option):
        load_tables(text)


@pytest.mark.parametrize("cell", ["2024/13/01", "2024-13-01", "Mar 2024"])
def test_invalid_or_partial_date_is_rejected(load_tables, cell):
    with pytest.raises(InputError, match=r"row 3.*is not a date"):
        load_tables(f"id,d\na,2024/01/02\nb,{cell}\n", kinds={"d": "date"})


@pytest.mark.parametrize("weekday", ["", "Tues, ", "Thurs ", "Wednesday, ", "Montag, "])
@pytest.mark.parametrize(
    "day",
    ["13 Jan 2024", "13. Januar 2024", "13-janvier-24", "13th Jan. 2024", "Januar 13, 2024", "13/01/2024"],
)
def test_names_that_are_inferred_as_dates_are_parsed(load_tables, weekday, day):
    assert get_contents(load_tables(f"id\td\na\t{weekday}{day}\n"))[1] == {
        "d": [datetime.datetime(2024, 1, 13)]
    }


def test_nan_inside_a_parquet_vector_is_rejected(load_tables, tmp_path):
    pq.write_table(pa.table({"id": ["a"], "x": [[1.0, np.nan]]}), path := tmp_path / "nodes.parquet")
    with pytest.raises(InputError, match="the vector holds a NaN"):
        load_tables(path)


def test_ingest_rejects_a_column_that_was_neither_stored_nor_ignored(load_tables):
    schema = load_tables("id,price,note\na,1,x\n", ignore=("note",)).schema
    assert get_contents(load_tables("id,price,note\nb,2,y\n", known_schema=schema, partial=True))[1] == {
        "price": [2]
    }
    with pytest.raises(InputError, match=r"no column 'prise' \(did you mean 'price'\?\)"):
        load_tables("id,prise\nb,2\n", known_schema=schema, partial=True)
    with pytest.raises(InputError, match="--ignore 'cost'"):
        load_tables("id,cost\nb,2\n", known_schema=schema, partial=True)
    assert get_contents(load_tables("id,cost\nb,2\n", known_schema=schema, partial=True, ignore=("cost",)))[
        :2
    ] == (["b"], {})


def test_ingest_into_a_released_store_rejects_typos_and_warns_of_other_columns(load_tables, caplog):
    schema = Schema((NodeType("node", (Column("price", "number"),), "id"),), ())
    with pytest.raises(InputError, match="did you mean 'price'"):
        load_tables("id,prise\nb,2\n", known_schema=schema, partial=True)
    assert get_contents(load_tables("id,price,note\nb,2,y\n", known_schema=schema, partial=True))[1] == {
        "price": [2]
    }
    assert "no column 'note', so it is ignored" in caplog.text


@pytest.mark.skipif(psutil.virtual_memory().total < 15 << 30, reason="needs about 9 GiB of memory")
def test_column_may_hold_over_2_gib_of_text(load_tables, tmp_path):
    row_count, row_bytes = 2100, 1 << 20
    texts = pa.DictionaryArray.from_arrays(np.zeros(row_count, np.int32), ["x" * row_bytes])
    pq.write_table(pa.table({"id": np.arange(row_count), "body": texts}), path := tmp_path / "big.parquet")
    graph = load_tables(
        ["id,size\n7,1\nother,2\n", path], kinds={"body": "category"}
    )  # the join reorders the rows
    assert pc.sum(pc.binary_length(graph.columns[0]["body"])).as_py() == row_count * row_bytes


def test_standard_csv_does_not_import_clevercsv():
    program = (
        "import sys, nodekin_cli.main; from nodekin_api.table_arguments import resolve_tables;"
        f"edges = {{('user', 'movie'): {f'{CASES}/time-first.csv'!r}}};"
        "resolve_tables(edges=edges, time='timestamp').load_graph();"
        "print('clevercsv' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


MULTILINE_TEXTS = [
    "Red, large\nCotton, soft\nEnd",
    "Red; large | wide\nCotton; soft | thin\nEnd",
    "see C:\\data\\, 1\nline, two\nend",
    'Schr\\"odinger\nsays "hi", twice\n\\N',
    "a, b; c|d\n\nthe last paragraph",
    "first\n# a heading",
    "long, long\n" * 250 + "end",
]


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("seed", range(3 * len(MULTILINE_TEXTS)))
def test_multiline_cells_that_pandas_writes_are_unchanged(load_tables, delimiter, seed):
    """The dialect's sample of 200 lines usually ends inside a quoted cell."""
    rng = np.random.default_rng(seed)
    choices = [MULTILINE_TEXTS[seed]] if seed < len(MULTILINE_TEXTS) else [*MULTILINE_TEXTS[:-1], "plain"]
    texts = rng.choice(choices, rng.integers(100, 150)).tolist()
    content = pandas.DataFrame({"id": range(len(texts)), "text": texts}).to_csv(index=False, sep=delimiter)
    assert get_contents(load_tables(content, kinds={"text": "text"}))[1] == {"text": texts}


def test_unclosed_quote_in_the_sample_of_a_long_tsv_is_text(load_tables):
    titles = ["plain", '"Open', *["plain"] * 300]
    content = "id\ttitle\n" + "".join(f"n{index}\t{title}\n" for index, title in enumerate(titles))
    assert get_contents(load_tables(content))[1] == {"title": titles}
