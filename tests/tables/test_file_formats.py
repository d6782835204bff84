"""Each variant of a file gives the same graph as the standard CSV file, or an error that names an option."""

import csv
import datetime
import io
import re

import numpy as np
import openpyxl
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodekin_graph.errors import InputError
from nodekin_tables.config import EdgeTable, Tables
from nodekin_tables.loader import load_graph
from tests.tables.conftest import get_contents

NODES = "id,tool,size\n007,C#,1.5\n7,NA,\n-5,café,3\nuser-1,#1,4\n"
EDGES = "from,to,w\n007,7,2.5\nNA,-5,1\n7,user-1,3\n"
VARIANTS = {
    "tabs": lambda text: text.replace(",", "\t"),
    "bars": lambda text: text.replace(",", "|"),
    "double colons": lambda text: text.replace(",", "::"),
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "spaces after commas": lambda text: text.replace(",", ", "),
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "old mac": lambda text: text.replace("\n", "\r"),
    "empty rows": lambda text: "\n" + text.replace("\n", "\n\n") + ",\n",
    "trailing commas": lambda text: text.replace("\n", ",\n"),
    "trailing commas below the header": lambda text: text.replace("\n", ",\n").replace(",\n", "\n", 1),
    "no last newline": lambda text: text.rstrip(),
    "all quoted": lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text),
    "a title": lambda text: "Our export\n" + text,
    "a padded title": lambda text: "Our export,,\nby:,sales,\n,,\n" + text,
    "comments": lambda text: "# made today, by us, here\n#3 rows\n" + text,
    "the header as a comment": lambda text: "# the graph\n# " + text,
    "a sep line": lambda text: "sep=;\n" + text.replace(",", ";"),
}


@pytest.mark.parametrize("transform", VARIANTS.values(), ids=VARIANTS)
def test_format_variant_gives_the_same_graph(load_tables, transform):
    assert get_contents(load_tables(transform(NODES), transform(EDGES), weight="W")) == get_contents(
        load_tables(NODES, EDGES, weight="w")
    )


@pytest.mark.parametrize(
    "text",
    [
        "1,2\n3,4\n",
        "1 2\n3 4\n",
        "  1    2\r\n  3\t4 \r\n",
        "1::2::5::978300760\n3::4::3::978302109\n",
        "# Directed graph\n# Nodes: 4 Edges: 2\n# FromNodeId\tToNodeId\n1\t2\n3\t4\n",
        "% sym unweighted\n% 2 4 4\n1 2\n3 4\n",
        "1 2\n# more\n3 4\n",
        "%%MatrixMarket matrix coordinate pattern general\n% made today\n4 4 2\n1 2\n3 4\n",
        "Id,Source,Target\n0,1,2\n1,3,4\n",
        'source, target\n"1", "2"\n"3", "4"\n',
        "source,target\n------,------\n1,2\n3,4\n",
        "A list of edges\n\nsource target\n1 2\n3 4\n",
    ],
)
def test_first_edge_is_not_read_as_a_header(load_tables, text):
    assert get_contents(load_tables(edges=text, directed=True))[2] == [{("1", "2"): 1, ("3", "4"): 1}]


@pytest.mark.parametrize(
    ("nodes", "edges", "message", "options", "standard_tables"),
    [
        (NODES.encode("cp1252"), None, "--charset nodes.csv=", {"charset": "windows-1252"}, (NODES, None)),
        (NODES.encode("utf-16"), None, "--charset", {"charset": "utf-16"}, (NODES, None)),
        (NODES + "Total,,8.5\n", None, "--skip-last nodes.csv=1", {"skip_last": 1}, (NODES, None)),
        (NODES + ",,\nSource: our shop,,\n", None, "--skip-last", {"skip_last": 1}, (NODES, None)),
        (NODES + "(4 rows)\n\n", None, "--skip-last", {"skip_last": 1}, (NODES, None)),
        ("id,a\nx,1\ny,1\nsum,2\n", None, "=0", {"skip_last": 0}, ("id,a\nx,1\ny,1\nsum,2\nz,3\n", None)),
        ("Shop,\nsku,colour\nx,red\n", None, "--skip-rows", {"skip_rows": 1}, ("sku,colour\nx,red\n", None)),
        ("id;a\nx;1.234\n", None, "--decimal", {"decimal": ","}, ("id,a\nx,1234\n", None)),
        ('id,a\nx,"1,234"\n', None, "--decimal", {"decimal": "."}, ("id,a\nx,1234\n", None)),
        ('id,a\nx,"3,5"\n', None, "--decimal", {"decimal": ","}, ("id,a\nx,3.5\n", None)),
        ("id,d\nx,01/02/2024\n", None, "--date-order", {"date_order": "dmy"}, ("id,d\nx,2024-02-01\n", None)),
        ("id,d\nx,24/03/15\n", None, "--date-order", {"date_order": "ymd"}, ("id,d\nx,2024-03-15\n", None)),
        (
            None,
            "Made,today\nfrom,to\n1,2\n",
            "--skip-rows edges.csv=1",
            {"skip_rows": 1},
            (None, "a,b\n1,2\n"),
        ),
        (None, "0,1\n2,3\n", "--header", {"header": False}, (None, "a,b\n0,1\n2,3\n")),
        (None, "0,1\n2,3\n", "--header", {"header": True}, (None, "a,b\n2,3\n")),
        (None, "u1,i1\nu2,i2\n", "--header edges.csv=no", {"header": False}, (None, "a,b\nu1,i1\nu2,i2\n")),
        (None, "ann,bo,5\ncy,di,3\n", "--header", {"header": False}, (None, "a,b\nann,bo\ncy,di\n")),
        (None, "#go,#c\n#c,#d\n", "--header", {"header": False}, (None, "a,b\n#go,#c\n#c,#d\n")),
        (None, "a~b\n1~2\n", "--delimiter", {"delimiter": "~"}, (None, "a,b\n1,2\n")),
    ],
)
def test_ambiguous_file_error_names_the_option_that_resolves_it(
    load_tables, nodes, edges, message, options, standard_tables
):
    with pytest.raises(InputError, match=message):
        load_tables(nodes, edges)
    expected = load_tables(*standard_tables, skip_last=int(options.get("skip_last") == 0))
    assert get_contents(load_tables(nodes, edges, **options)) == get_contents(expected)


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        ("from,to\n1,2\nfrom,to\n3,4\n", "row 3.*repeats the header"),
        ("source,target\n1.5,2.0\n2,3.0\n1.0,4.0\n", "the ids 2.0 and 2 would be different nodes"),
        ("1.000000000000000000e+00 2.000000000000000000e+00\n", "written as a float"),
        ("id,buyer,sku\n1,ann,pen\n2,bo,ink\n", "'id' holds row numbers"),
        ("AO94,B004,5.0\nAMO2,0528,1.0\nA3N7,0528,3.0\n", "may have no header"),
        ("ann@x.org,shoes\nbo@x.org,hat\n", "may have no header"),
        ("Exported on,2024-03-01\nfollower,followed\na,b\n", "may have no header"),
        ("a,b\n1,2\n# the end, at last\n", "--skip-last"),
        ('a\tb\tc\nx\t"Hello\t1\ny\tz\t5\nz\t12"\t2\n', "a quote is opened"),
        ("a,b\n1.23457E+17,2\n", "spreadsheet has rounded"),
        ("# first\n# buyer,sku\nann,pen\nbo,ink\n", "row 2 or row 3 may be the header"),
    ],
)
def test_table_that_would_add_or_merge_nodes_is_rejected(load_tables, edges, message):
    with pytest.raises(InputError, match=message):
        load_tables(edges=edges)


def test_saved_read_options_apply_only_to_the_same_checksum(load_tables):
    schema = load_tables(edges="u1,i1\nu2,i2\n", header=False).schema
    assert len(load_tables(edges="u1,i1\nu2,i2\n", known_schema=schema).edges[0].sources) == 2
    assert get_contents(load_tables(edges="user,item\nu2,i2\n", known_schema=schema))[0] == ["u2", "i2"]


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ("movie title\nRocky 2\nAlien 3\n", ["Rocky 2", "Alien 3"]),
        ("id\nSmith; J\nDoe; K\n", ["Smith; J", "Doe; K"]),
        ("#\tname\n1\tann\n", ["1"]),
        ("band,albums\nBlur,9\nSum 41,8\n", ["Blur", "Sum 41"]),
        ("id,version\na,1.2.10\nb,2.4.11\n", ["a", "b"]),
    ],
)
def test_values_that_resemble_another_format_are_unchanged(load_tables, text, ids):
    graph = load_tables(text)
    assert get_contents(graph)[0] == ids
    assert "date" not in [column.kind for column in graph.schema.node_types[0].columns]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id\tprice\tsold\na\t1,5\t1.234\n", "'1.234' has an ambiguous decimal mark"),
        ("Customers, March 2024\ncustomer,age\nann,30\nbo,41\n", "--skip-rows nodes.csv=1"),
    ],
)
def test_other_cells_can_make_a_value_ambiguous(load_tables, text, message):
    with pytest.raises(InputError, match=message):
        load_tables(text)


def test_pandas_index_is_read_and_pandas_json_layouts_are_rejected(load_tables, tmp_path):
    frame, path = pandas.DataFrame({"age": [30, 41]}, index=["ann", "bo"]), tmp_path / "nodes.parquet"
    for variant in (frame, frame.rename_axis("who"), frame.reset_index(names="who").set_axis([5, 9])):
        variant.to_parquet(path)
        assert get_contents(load_tables(path))[:2] == (["ann", "bo"], {"age": [30, 41]})
    frame.set_axis(pandas.RangeIndex(1, 3, name="who")).to_parquet(path)
    assert get_contents(load_tables(path))[0] == ["1", "2"]
    for text in (frame.to_json(orient="records"), frame.to_json(), '{"id": [1, 2], "age": [30, 41]}'):
        with pytest.raises(InputError, match="lines=True"):
            load_tables(text, suffix=".json")


def test_column_names_match_regardless_of_case_and_spaces(load_tables):
    schema = load_tables("id,unit_price\nx,1\n").schema
    assert get_contents(load_tables(" Unit Price ,ID\n2,y\n", known_schema=schema))[:2] == (
        ["y"],
        {"unit_price": [2]},
    )
    assert schema.node_types[0].get_column("Unit Price").name == "unit_price"


def test_workbook_equals_csv(load_tables, tmp_path):
    workbook, path = openpyxl.Workbook(), tmp_path / "nodes.xlsx"
    rows = [
        ["id", "added", "size"],
        ["007", datetime.date(2024, 3, 1), 1.5],
        [7, datetime.datetime(2024, 3, 2, 9)],
    ]
    for row in [["Our export"], [], *rows]:
        workbook.active.append(row)
    workbook.save(path)
    csv_text = io.StringIO()
    csv.writer(csv_text).writerows([*row, ""][:3] for row in rows)
    assert get_contents(load_tables(path)) == get_contents(load_tables(csv_text.getvalue()))
    workbook.create_sheet("Old").append(["id"])
    workbook.save(path)
    with pytest.raises(InputError, match=r"--sheet nodes\.xlsx="):
        load_tables(path)
    assert get_contents(load_tables(path, sheet="Sheet"))[0] == ["007", "7"]


def test_parquet_directory_is_read_with_its_partition_keys(load_tables, tmp_path):
    table = pa.table({"id": ["a", "b", "c"], "shop": ["007", "7", None], "size": [1, 2, 3]})
    pq.write_to_dataset(table, directory := tmp_path / "parts", partition_cols=["shop"])
    (directory / "_SUCCESS").write_text("done")
    assert get_contents(load_tables(directory))[:2] == (
        ["a", "b", "c"],
        {"size": [1, 2, 3], "shop": ["007", "7", None]},
    )
    (directory / "more.csv").write_text("id\nd\n")
    with pytest.raises(InputError, match=r"more\.csv is not Parquet"):
        load_tables(directory)


@pytest.mark.parametrize(
    "ids", ["007\n7\n", "id\n007\n7\n", np.array(["007", "7"])], ids=["text", "header", "npy"]
)
def test_npy_file_takes_its_ids_from_a_sidecar_file(load_tables, tmp_path, ids):
    np.save(path := tmp_path / "x.npy", np.eye(2))
    with pytest.raises(InputError, match=r"x\.ids\.txt.*--first-id x\.npy=0"):
        load_tables(path)
    assert get_contents(load_tables(path, first_id=0))[0] == ["0", "1"]
    if isinstance(ids, str):
        (tmp_path / "x.ids.txt").write_text(ids)
    else:
        np.save(tmp_path / "x.ids.npy", ids)
    assert get_contents(load_tables(path))[:2] == (["007", "7"], {"x": [[1, 0], [0, 1]]})
    np.save(tmp_path / "y.npy", np.eye(2))
    (tmp_path / "y.ids.csv").write_text(",id\n0,a\n1,b\n")
    assert get_contents(load_tables(tmp_path / "y.npy"))[0] == ["a", "b"]
    np.save(path, np.eye(4))
    with pytest.raises(InputError, match="4 rows, but"):
        load_tables(path)
    np.save(path, np.array([{"a": 1}]))
    with pytest.raises(InputError, match="cannot be read"):
        load_tables(path)


def test_tables_with_other_columns_are_joined_by_id(load_tables):
    tables = ["id,a\nx,1\ny,2\n", "key,b\nz,30\nx,10\n"]
    graph = load_tables(tables)
    assert get_contents(graph)[:2] == (["x", "y", "z"], {"a": [1, 2, None], "b": [10, None, 30]})
    with pytest.raises(InputError, match="ingest the tables separately"):
        load_tables(tables, known_schema=graph.schema, partial=True)
    with pytest.raises(InputError, match="'x' is repeated"):
        load_tables([tables[0], "id,a\nx,5\n"])


def test_id_and_label_columns_are_features_only_on_request(load_tables):
    text = "key,imdbId,shop_id,x,y,label\n" + "".join(
        f"n{index},{index},{index % 3},1,2,{index % 2}\n" for index in range(30)
    )

    def get_feature_names(graph):
        return [column.name for column in graph.schema.node_types[0].columns if column.feature]

    assert get_feature_names(graph := load_tables(text)) == ["shop_id", "x", "y"]
    assert ["imdbId" in note or "label" in note for note in graph.sources[0].notes] == [True, True]
    assert get_feature_names(load_tables(text, kinds={"label": "category"})) == ["shop_id", "x", "y", "label"]


@given(
    st.lists(
        st.tuples(*[st.sampled_from(["0", "1", "2", "10", "01", "+1", "-0", " 1", "x", "99"])] * 2),
        min_size=1,
    )
)
def test_integer_id_fast_path_gives_the_same_graph(tmp_path_factory, pairs):
    (path := tmp_path_factory.getbasetemp() / "edges.csv").write_text(
        "a,b\n" + "".join(f"{source},{target}\n" for source, target in pairs)
    )
    ids, _, edges = get_contents(load_graph(Tables(edges=(EdgeTable(str(path)),), directed=True)))
    assert ids == list(dict.fromkeys(cell.strip() for column in zip(*pairs) for cell in column))
    assert set(edges[0]) == {(source.strip(), target.strip()) for source, target in pairs}
