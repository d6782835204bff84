"""A DataFrame or an Arrow table gives the same graph as a Parquet file with the same data."""

import datetime
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nodekin_graph.errors import InputError
from nodekin_tables.config import EdgeTable, NodeTable, Tables
from nodekin_tables.frames import with_frames
from nodekin_tables.loader import load_graph

IDS = ["a", "b", "an id of more than twelve bytes"]
DATES = [datetime.datetime(2024, 3, 31), None, datetime.datetime(2024, 4, 1, 12)]
NODES = {
    "pandas": pandas.DataFrame(
        {
            "id": IDS,
            "price": [1.5, np.nan, 3],
            "weight": np.array([1, 2, np.nan], np.float32),
            "stock": pandas.array([1, None, 3], "Int64"),
            "is_new": pandas.array([True, None, False], "boolean"),
            "color": pandas.Categorical(["red", None, "blue"]),
            "brand": pandas.Series(["x", np.nan, None], dtype=object),
            "vector": [np.array([1.0, 2.0]), np.nan, np.array([3.0, 4.0])],
            "tags": [np.array(["p", "q"]), None, ["q"]],
            "added": DATES,
        }
    ),
    "polars": polars.DataFrame(
        {
            "id": IDS,
            "price": [1.5, np.nan, None],
            "color": polars.Series(["red", None, "blue"], dtype=polars.Categorical),
            "size": polars.Series(["S", "L", None], dtype=polars.Enum(["S", "L"])),
            "vector": np.arange(6, dtype=np.float32).reshape(3, 2),
            "list": [[1.0, 2.0], None, [3.0, 4.0]],
            "tags": [["p", "q"], None, ["q"]],
            "genres": polars.Series([["p"], [], None], dtype=polars.List(polars.Categorical)),
            "pair": polars.Series([["p", "q"], None, ["q", "r"]], dtype=polars.Array(polars.String, 2)),
            "empty": [None] * 3,
            "added": DATES,
        }
    ),
    "arrow": pa.table({"id": pa.chunked_array([IDS[:1], IDS[1:]]), "price": [1.5, np.nan, None]}),
    "arrow slice": pa.table({"id": ["9", "1", "2"], "tags": [["p"], ["q"], None]})[1:],
    "polars slice": polars.DataFrame({"id": IDS, "tags": [["p"], ["q"], None]})[1:],
    "polars integer ids": polars.DataFrame({"id": [2, 0, 1], "price": [1, 2, 3]}),
    "uuids": pandas.DataFrame({"id": [uuid.UUID(int=1), uuid.UUID(int=2)]}),
    "no rows": pandas.DataFrame({"id": IDS, "price": 1.0})[:0],
}


def load_nodes(frame, **options):
    with with_frames({"items": frame}):
        return load_graph(Tables((NodeTable("items"),), **options))


def get_ids(graph):
    return graph.ids.get_ids(np.arange(graph.count))


def write_parquet(frame, path):
    if isinstance(frame, polars.DataFrame):
        frame.write_parquet(path)
    else:
        pq.write_table(pa.table(frame), path)
    return str(path)


@pytest.mark.parametrize("frame", NODES.values(), ids=NODES)
def test_node_frame_equals_parquet(frame, tmp_path):
    expected = load_graph(Tables((NodeTable(write_parquet(frame, tmp_path / "items.parquet")),)))
    graph = load_nodes(frame)
    assert graph.schema == expected.schema
    assert get_ids(graph) == get_ids(expected)
    assert graph.columns == expected.columns


@pytest.mark.parametrize("create_frame", [pandas.DataFrame, polars.DataFrame, pa.table])
def test_edge_frame_is_read_with_its_options(create_frame):
    frame = create_frame({"item": ["x", "y", None], "user": [1.0, 2.0, 2.0], "count": [2, 3, 4]})
    tables = Tables(edges=(EdgeTable("orders", "user", "item"),), weight="count", skip_incomplete=True)
    with with_frames({"orders": frame}):
        graph = load_graph(tables)
    ids = get_ids(graph)
    edges = {(ids[source], ids[target]): weight for source, target, weight in zip(*graph.edges[0])}
    assert edges == {("1", "x"): 2, ("2", "y"): 3}


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_nan_is_missing(library):
    assert load_nodes(NODES[library]).columns[0]["price"].to_pylist()[:2] == [1.5, None]


@pytest.mark.parametrize(
    ("index", "expected_ids"),
    [
        (pandas.Index([7, 5], name="sku"), ["7", "5"]),
        (pandas.RangeIndex(1, 3, name="sku"), ["1", "2"]),
        (pandas.RangeIndex(1, 3, name=5), ["1", "2"]),
        (pandas.Index(["p", "q"]), ["p", "q"]),
        (pandas.Index([7, 5]), ["x", "y"]),  # row numbers that remain after filtering
        (pandas.RangeIndex(2), ["x", "y"]),
    ],
)
def test_named_or_text_index_holds_the_ids(index, expected_ids):
    graph = load_nodes(pandas.DataFrame({"code": ["x", "y"]}, index=index))
    assert get_ids(graph) == expected_ids
    assert graph.columns[0].column_names == ([] if expected_ids == ["x", "y"] else ["code"])


@pytest.mark.filterwarnings("error")
def test_column_names_become_strings():
    frame = pandas.DataFrame({"id": ["a"], 0: [1.5], 2.5: [1]})
    assert load_nodes(frame).columns[0].column_names == ["0", "2.5"]
    assert list(frame.columns) == ["id", 0, 2.5]


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        ({"id": [1]}, "items: expected a pandas DataFrame, .* got builtins.dict"),
        (np.ones((2, 2)), "items: expected .* got numpy.ndarray"),
        (pandas.Series([1]), "items: expected .* got pandas.Series"),
        (polars.LazyFrame({"id": [1]}), "items: expected .* got polars.LazyFrame"),
        (pa.chunked_array([[1]]), "items cannot be converted .* non-struct type int64"),
        (pandas.DataFrame({"id": [1, "x"]}), "items cannot be converted .* column id .* values of one type"),
        (pandas.DataFrame([[1, 2]], columns=["a", "a"]), "items cannot be converted .* unique name"),
        (polars.DataFrame({"id": [object()]}), "items, column 'id': .* the Polars type Object"),
        (pandas.DataFrame({"id": ["a", None]}), "items, row 2, column 'id': the id is empty"),
    ],
)
def test_errors_name_the_key(frame, message):
    with pytest.raises(InputError, match=f"^{message}"):
        load_nodes(frame)


def test_key_takes_precedence_over_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "items").write_text("id\nfile\n")
    graph = load_nodes(pa.table({"price": [1.5, 2.5]}), first_id=1)
    assert get_ids(graph) == ["1", "2"]
    assert graph.schema.forms == ()


def test_stream_can_be_read_twice():
    with with_frames({"items": pa.table({"id": IDS}).to_reader()}):
        assert [load_graph(Tables((NodeTable("items"),))).count for _ in range(2)] == [3, 3]


def test_frames_are_visible_only_inside_the_block_and_its_thread():
    tables = Tables((NodeTable("items"),))
    with with_frames({"items": pa.table({"id": IDS})}), ThreadPoolExecutor(1) as pool:
        with with_frames({"other": pa.table({"id": [1]})}):
            assert load_graph(tables).count == 3
        assert load_nodes(pa.table({"id": [1]})).count == 1
        assert load_graph(tables).count == 3
        with pytest.raises(InputError, match="items: no such file"):
            pool.submit(load_graph, tables).result()
    with pytest.raises(InputError, match="items: no such file"):
        load_graph(tables)


def test_arrow_table_needs_neither_pandas_nor_polars():
    code = """
import sys

class Blocker:
    def find_spec(self, name, *_):
        if name in ("pandas", "polars"):
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Blocker())
import pyarrow as pa
from nodekin_tables.frames import get_frame, with_frames
with with_frames({"items": pa.table({"id": [1]})}):
    assert get_frame("items").num_rows == 1
"""
    subprocess.run([sys.executable, "-c", code], check=True)
