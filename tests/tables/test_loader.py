"""Tests how load_graph reads ids, column kinds and edges, and how it reports invalid tables."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nodekin_graph.errors import InputError
from nodekin_tables.config import NodeTable, Tables
from nodekin_tables.loader import load_graph
from tests.tables.conftest import get_contents

NODES = "id,name,size\n007,C# one,1.5\n7,NA two,\n-5,a three,3\nuser-1,b four,4\n"
EDGES = "from,to\n007,7\nNA,-5\n"


def test_ids_are_read_verbatim_and_edges_add_nodes(load_tables):
    ids, columns, edges = get_contents(load_tables(NODES, EDGES))
    assert ids == ["007", "7", "-5", "user-1", "NA"]
    assert columns == {"name": ["C# one", "NA two", "a three", "b four"], "size": [1.5, None, 3, 4]}
    assert edges == [{("007", "7"): 1, ("-5", "NA"): 1}]


def test_concatenated_tables_keep_their_ids(load_tables):
    ids, columns, _ = get_contents(load_tables(["id,size\n2,20\n0,0\n", "size,id\n10,1\n"]))
    assert dict(zip(ids, columns["size"])) == {"2": 20, "0": 0, "1": 10}


def to_parquet(rows):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows), sink)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("is_gzipped", [False, True])
@pytest.mark.parametrize("suffix", [".parquet", ".jsonl", ".tsv"])
def test_every_format_gives_the_same_graph(load_tables, suffix, is_gzipped):
    nodes = [{"id": 1, "x": [0.5, 1.0], "tags": ["a", "b"]}, {"id": 2, "x": None, "tags": ["b"]}]
    edges = [{"a": 1, "b": "2024-01-01"}]
    file_contents = {
        ".parquet": [to_parquet(nodes), to_parquet(edges)],
        ".jsonl": ["\n".join(map(json.dumps, rows)).encode() for rows in (nodes, edges)],
        ".tsv": [b"id\tx\ttags\n1\t[0.5, 1]\ta|b\n2\t\tb\n", b"a\tb\n1\t2024-01-01\n"],
    }[suffix]
    if is_gzipped:
        file_contents = map(gzip.compress, file_contents)
        suffix += ".gz"
    graph = load_tables(*file_contents, suffix=suffix)
    columns = {"x": [[0.5, 1.0], None], "tags": [["a", "b"], ["b"]]}
    assert get_contents(graph) == (["1", "2", "2024-01-01"], columns, [{("1", "2024-01-01"): 1}])


@pytest.mark.parametrize(
    ("rows", "options", "expected"),
    [
        ("a,b,2\na,b,3\nb,a,9", {}, {("a", "b"): 1}),
        ("a,b,2\na,b,3", {"weight": "w"}, {("a", "b"): 5}),
        ("a,b,2\nb,a,2", {"weight": "w"}, {("a", "b"): 2}),
        ("a,b,2\nb,a,2\na,b,2\nb,a,3", {"weight": "w"}, {("a", "b"): 7}),
        ("a,b,2\nb,a,2", {"weight": "w", "directed": True}, {("a", "b"): 2, ("b", "a"): 2}),
    ],
)
def test_repeated_and_mirrored_edges_are_merged(load_tables, rows, options, expected):
    assert get_contents(load_tables("id\na\nb\n", "from,to,w\n" + rows, **options))[2] == [expected]


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (["1", "2.5", "-3e2", "NA"], "number"),
        (["True", "false"], "number"),
        (["01234", "90210"], "category"),
        (["9007199254740993", "5"], "category"),
        (["red", "blue", "red"], "category"),
        (["a|b", "c"], "tags"),
        (["['a', 'b']", "[]"], "tags"),
        (["The first film", "Another film"], "text"),
        (["2024-03-31", "2024-04-01T10:00:00+02:00"], "date"),
        (["0.1 0.2 0.3", "1 2 3"], "vector"),
    ],
)
def test_column_kind_is_inferred_from_the_values(load_tables, values, kind):
    graph = load_tables("id\tc\n" + "".join(f"n{index}\t{value}\n" for index, value in enumerate(values)))
    assert graph.schema.node_types[0].columns[0].kind == kind


def test_labels_splits_and_ignored_columns_are_not_features(load_tables):
    graph = load_tables(
        "k,a,y,s,b,c\n1,1,u,train,1,1\n2,2,v,Test,2,2\n", label="y", split="s", ignore=("b",), keep=("c",)
    )
    assert [(column.name, column.feature) for column in graph.schema.node_types[0].columns] == [
        ("a", True),
        ("c", False),
    ]
    assert graph.held_out.tolist() == [False, True]


def test_known_schema_supplies_the_table_options(load_tables):
    options = {"id": ("key",), "kinds": {"zip": "category"}, "weight": "w", "directed": True}
    schema = load_tables("zip,key\n10,a\n", "from,to,w\nb,a,2\n", **options).schema
    graph = load_tables("extra,ZIP,key\n5,20,a\n", "from,to,w\nb,a,3\n", known_schema=schema)
    assert get_contents(graph) == (["a", "b"], {"zip": ["20"]}, [{("b", "a"): 3}])
    with pytest.raises(InputError, match="no column 'zip'"):
        load_tables("key\na\n", known_schema=schema)
    with pytest.raises(InputError, match="--nodes node=FILE"):
        load_tables(edges="from,to,w\nb,a,3\n", known_schema=schema)


@pytest.mark.parametrize(
    ("nodes", "edges", "options", "message"),
    [
        ("id,a\n1,2\n2,3,4\n", None, {}, r"nodes.csv, row 3: 3 fields"),
        (
            "id,year\n1,1990\n2,19x4\n3,2000\n4,2001\n",
            None,
            {},
            r"row 3, column 'year': '19x4' is not a number",
        ),
        ("id,a\n1,2\n2,NaN\n", None, {}, r"row 3, column 'a'.*NaN"),
        ("id,p\n1,$4.50\n2,$3\n", None, {}, r"'\$4.50' is not a number"),
        ("id,a\n" + "".join(f"{index},1\n" for index in range(20)), "a,b\n01,02\n", {}, "such as '01'"),
        ("id,x\n1,1 2 3\n2,1 2 3\n3,1 2 3 4\n", None, {}, r"row 4.*4 numbers.*width must be 3"),
        ("id,x\n1,1 2 3\n2,1 nan 3\n", None, {}, r"row 3.*NaN"),
        ("id,a\n1,2\n1,3\n", None, {}, r"row 3.*'1' is repeated"),
        ("id,a\n,2\n", None, {}, r"row 2.*id is empty"),
        ("id,a,a\n1,2,3\n", None, {}, "more than one column named 'a'"),
        ('id,a\n1,"open\n2,b\n3,c\n', None, {}, "row 2: a quote is opened"),
        ("", None, {}, "is empty"),
        ("id,a\n1,caf\xe9\n".encode("cp1252"), None, {}, "UTF-8"),
        ("id,a\n1,2\n", None, {"label": "lable"}, "no node table has a column 'lable'"),
        (None, "u1,i1\nu2,i2\n", {}, "no header"),
        (None, "ann,bob\nbob,cy\n", {}, "no header"),
        (None, ",a,b\n0,5,6\n", {}, "row numbers"),
        (None, "a\n1\n", {}, "needs two columns"),
        (None, "a,b\n1,2\n", {"weight": "w"}, "no edge table has a column 'w'"),
        (None, "a,b,w\n1,2,nan\n", {"weight": "w"}, r"row 2, column 'w'.*NaN"),
        (None, "a,b,w\n1,2,\n", {"weight": "w"}, "weight is missing"),
        (None, "a,b,w\n1,2,-1\n", {"weight": "w"}, "negative weight, which needs a positive --min-weight"),
    ],
)
def test_invalid_table_is_rejected_with_the_cause(load_tables, nodes, edges, options, message):
    with pytest.raises(InputError, match=message):
        load_tables(nodes, edges, **options)


def test_weight_column_is_never_an_endpoint_column(load_tables):
    assert get_contents(load_tables(edges="w,from,to\n2,a,b\n", weight="w"))[2] == [{("a", "b"): 2}]


def test_missing_file_error_names_the_path():
    with pytest.raises(InputError, match=r"absent\.csv: no such file"):
        load_graph(Tables((NodeTable("absent.csv"),)))
