"""Tests the choice of end columns, the skipping of incomplete rows, and the aggregation of repeated rows."""

import msgspec
import numpy as np
import pandas
import pytest

from nodekin_graph.errors import InputError
from nodekin_graph.schema import Relation
from nodekin_tables.config import EdgeTable, Tables
from nodekin_tables.loader import load_graph
from tests.tables.conftest import get_contents

TYPES = ("user", "movie")


def build_csv_text(header):
    """Returns a CSV table with one row, in which each cell is `of-` and its column's name."""
    return f"{header}\n{','.join(f'of-{name}' for name in header.split(','))}\n"


def get_weights_by_pair(graph, edges):
    return dict(zip(zip(graph.ids.get_ids(edges.sources), graph.ids.get_ids(edges.targets)), edges.weights))


@pytest.mark.parametrize(
    ("types", "header", "source", "target"),
    [
        (TYPES, "movie,user", "user", "movie"),
        (("users", "movies"), "rating,Movie ID,id_user", "id_user", "Movie ID"),
        (TYPES, "film,user_id", "user_id", "film"),
        (TYPES, "movie_title,user_name,stars", "user_name", "movie_title"),
        (TYPES, "uid,mid,movie_year,user_age", "uid", "mid"),
        (TYPES, "user_id,item_id,stars", "user_id", "item_id"),
        (("user", "post"), "post_author,post_id,stars", "post_author", "post_id"),
        (("user", "user"), "friend_id,user_id", "friend_id", "user_id"),
        ((), "timestamp,dst,src", "src", "dst"),
        ((), "source,target,from,to", "source", "target"),
    ],
)
def test_header_names_select_the_endpoint_columns(load_tables, types, header, source, target):
    graph = load_tables(edges=build_csv_text(header), types=types, directed=True, header=True)
    assert get_contents(graph)[2] == [{(f"of-{source}", f"of-{target}"): 1}]


@pytest.mark.parametrize(
    ("types", "header"),
    [
        (TYPES, "film,user_id,stars"),
        (TYPES, "order,buyer,movie_id"),
        (TYPES, "movie_title,viewer"),
        (TYPES, "timestamp,person,content"),
        (("user", "user"), "message,from_user,to_user"),
        ((), "a,b,from,to"),
    ],
)
def test_header_that_contradicts_the_positions_is_rejected(load_tables, types, header):
    with pytest.raises(InputError, match=r"--source-column edges\.csv=COLUMN and --target-column"):
        load_tables(edges=build_csv_text(header), types=types, header=True)
    source, target = header.split(",")[-2:]
    graph = load_tables(
        edges=build_csv_text(header), types=types, source_column=source, target_column=target, header=True
    )
    assert get_contents(graph)[2] == [{(f"of-{source}", f"of-{target}"): 1}]


def test_saved_endpoint_columns_apply_in_either_order_of_types(load_tables):
    schema = load_tables(
        edges="n,sku,who\n7,a,b\n", types=TYPES, source_column="who", target_column="sku"
    ).schema
    for types in (TYPES, TYPES[::-1]):
        assert get_contents(load_tables(edges="who,n,sku\nd,7,c\n", types=types, known_schema=schema))[2] == [
            {("d", "c"): 1}
        ]


def test_endpoint_options_apply_only_to_tables_that_have_both_columns(tmp_path):
    (orders_path := tmp_path / "orders.csv").write_text("n,sku,who\n7,pen,ann\n")
    (brands_path := tmp_path / "brands.csv").write_text("sku,maker\npen,acme\n")
    edges = EdgeTable(str(orders_path), "user", "item"), EdgeTable(str(brands_path), "item", "brand")
    graph = load_graph(Tables(edges=edges, source_column="who", target_column="sku"))
    assert get_contents(graph)[2] == [{("pen", "acme"): 1}, {("ann", "pen"): 1}]
    with pytest.raises(InputError, match="no edge table has the end columns 'woh', 'sku'"):
        load_graph(Tables(edges=edges, source_column="woh", target_column="sku"))


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_incomplete_rows_are_skipped_and_counted_on_request(load_tables, tmp_path, caplog, suffix):
    frame = pandas.DataFrame({"a": [17850, None, 3, 3], "b": ["x", "y", " ", "NA"], "w": [1, None, None, 4]})
    path = tmp_path / f"orders{suffix}"
    if suffix == ".csv":
        frame.to_csv(path, index=False)
    else:
        frame.to_parquet(path)
    with pytest.raises(InputError, match="--skip-incomplete"):
        load_tables(edges=path)
    graph = load_tables(edges=path, skip_incomplete=True, weight="w", directed=True)
    assert get_contents(graph) == (["17850", "3", "x", "NA"], {}, [{("17850", "x"): 1, ("3", "NA"): 4}])
    assert f"orders{suffix}: skipped 2 rows" in caplog.text
    assert get_contents(load_tables(edges=path, known_schema=graph.schema)) == get_contents(graph)


def test_skipped_rows_keep_the_row_numbers_of_errors(load_tables):
    with pytest.raises(InputError, match="row 4, column 'w'"):
        load_tables(edges="a,b,w\nNA,1,1\nnan,1,1\n2,1,many\n", skip_incomplete=True, weight="w")


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize(("aggregate", "time"), [("sum", None), ("max", None), ("last", None), ("last", "t")])
def test_aggregation_equals_pandas(load_tables, aggregate, time, directed):
    rng = np.random.default_rng(0)
    endpoints = rng.choice([f"n{index}" for index in range(8)], (2, 150))
    frame = pandas.DataFrame({"from": endpoints[0], "to": endpoints[1], "t": rng.integers(0, 4, 150)})
    frame["w"] = rng.permutation(150) - 50  # distinct, so that no row mirrors another
    texts = [rows.to_csv(index=False) for rows in (frame[:70], frame[70:])]
    graph = load_tables(
        edges=texts, weight="w", min_weight=30, aggregate=aggregate, time=time, directed=directed
    )
    to_pair_key = tuple if directed else lambda pair: tuple(sorted(pair))
    frame["pair"] = [to_pair_key(pair) for pair in zip(*endpoints)]
    weights = (frame.sort_values("t", kind="stable") if time else frame).groupby("pair")["w"].agg(aggregate)
    for edges, expected in (
        (graph.edges[0], weights[weights >= 30]),
        (graph.excluded_edges[0], weights[weights < 30]),
    ):
        assert {
            to_pair_key(pair): weight for pair, weight in get_weights_by_pair(graph, edges).items()
        } == expected.to_dict()
    assert get_contents(load_tables(edges=texts, known_schema=graph.schema)) == get_contents(graph)


def test_pair_that_reaches_min_weight_only_by_the_default_sum_is_rejected(load_tables):
    ratings = "from,to,w\na,b,2\na,b,2\na,c,5\n"
    with pytest.raises(InputError, match=r"'a', 'b' reaches --min-weight 4 .* --aggregate max"):
        load_tables(edges=ratings, weight="w", min_weight=4)
    schema = load_tables(edges="from,to,w\na,b,4\na,b,2\n", weight="w", min_weight=4).schema
    with pytest.raises(InputError, match="--aggregate"):
        load_tables(edges=ratings, known_schema=schema)
    fields = {
        name: value for name, value in msgspec.to_builtins(schema.relations[0]).items() if name != "aggregate"
    }
    released_schema = msgspec.structs.replace(schema, relations=(msgspec.convert(fields, Relation),))
    assert get_contents(load_tables(edges=ratings, known_schema=released_schema))[2] == [
        {("a", "b"): 4, ("a", "c"): 5}
    ]


def test_aggregate_needs_weights_and_consistent_times(load_tables):
    with pytest.raises(InputError, match="--aggregate max needs a weight column"):
        load_tables(edges="from,to\na,b\n", aggregate="max")
    with pytest.raises(InputError, match="a time in all of its tables or in none, but 1 of its 2"):
        load_tables(
            edges=["from,to,w,t\na,b,1,1\n", "from,to,w\na,b,2\n"], weight="w", time="t", aggregate="last"
        )


def test_online_retail_loads_as_published(load_tables, data):
    path = data / "online_retail/transactions.csv.gz"
    options = {"source_column": "CustomerID", "target_column": "StockCode", "skip_incomplete": True}
    graph = load_tables(edges=path, types=("customer", "item"), **options)
    frame = pandas.read_csv(path, dtype={"CustomerID": "Int64", "StockCode": str}).dropna(subset="CustomerID")
    assert set(get_contents(graph)[2][0]) == set(zip(frame["CustomerID"].astype(str), frame["StockCode"]))
    assert graph.sources[0].skipped_row_count == 135_080


def test_deskdrop_loads_as_published(load_tables, data):
    path = data / "deskdrop/interactions.csv.gz"
    graph = load_tables(
        edges=path, types=("reader", "article"), source_column="personId", target_column="contentId"
    )
    frame = pandas.read_csv(path, dtype=str)
    assert set(get_contents(graph)[2][0]) == set(zip(frame["personId"], frame["contentId"]))
