"""The forms of the API's arguments, its errors and its documentation. No test here trains a model."""

import inspect
import re
import subprocess
import sys
import traceback

import numpy as np
import pandas
import pytest

import nodekin_api as api
from nodekin_api import EdgeTable, NodeTable, Recipe, Tables
from nodekin_api.recipe_arguments import RECIPE_KEYWORDS, merge_recipe_settings, resolve_recipe
from nodekin_api.serving import ServerOptions
from nodekin_api.table_arguments import TABLE_KEYWORDS, resolve_tables
from nodekin_cli.commands.serve import ServeOptions

RATINGS = pandas.DataFrame({"user": [1, 1, 2], "movie": ["a", "b", "a"], "stars": [5, 3, 4]})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"nodes": "n.csv", "edges": "e.csv"}, Tables((NodeTable("n.csv"),), (EdgeTable("e.csv"),))),
        (
            {"nodes": {"item": ["a.csv", NodeTable("b.csv", id="sku")]}},
            Tables((NodeTable("a.csv", "item"), NodeTable("b.csv", "item", "sku"))),
        ),
        (
            {"edges": {("u", "likes", "i"): "e.csv", ("u", "i"): RATINGS}},
            Tables(edges=(EdgeTable("e.csv", "u", "i", "likes"), EdgeTable("edges[u:i]", "u", "i"))),
        ),
        (
            {"edges": [RATINGS, EdgeTable(RATINGS, weight="stars")], "graphs": RATINGS},
            Tables(edges=(EdgeTable("edges"), EdgeTable("edges#2", weight="stars")), graphs="graphs"),
        ),
        (
            {"edges": ["data/a.csv", "b.csv"], "header": {"a.csv": False}, "delimiter": ";"},
            Tables(edges=(EdgeTable("data/a.csv", header=False), EdgeTable("b.csv")), delimiter=";"),
        ),
        (
            {"ignore": "year", "min_weight": np.float32(2), "time": None},
            Tables(ignore=("year",), min_weight=2),
        ),
    ],
)
def test_keyword_forms_resolve_to_tables(options, expected):
    assert resolve_tables(**options).tables == expected


def test_keywords_override_a_config_file_which_overrides_a_tables_value(tmp_path):
    (config := tmp_path / "graph.toml").write_text(
        "weight = 'b'\ntime = 'b'\nkinds = {x = 'text'}\nnodes = [{file = 'b.csv'}]\n"
        "[train]\ndim = 8\nseed = 1\n"
    )
    tables = Tables((NodeTable(tmp_path / "a.csv"),), directed=True, weight="a")
    table_set = resolve_tables(
        tables, config=str(config), nodes=tmp_path / "c.csv", time="c", kinds={"y": "date"}
    )
    nodes = tuple(NodeTable(str(tmp_path / f"{name}.csv")) for name in "abc")
    kinds = {"x": "text", "y": "date"}
    assert table_set.tables == Tables(nodes, directed=True, weight="b", time="c", kinds=kinds)
    settings = merge_recipe_settings(table_set, None, {"seed": np.int64(2), "fanouts": 7})
    assert resolve_recipe(settings) == Recipe(dim=8, seed=2, fanouts=(7,))


def test_a_recipe_is_used_without_task_defaults():
    recipe = resolve_recipe({"task": "label", "dropout": 0})
    assert resolve_recipe(merge_recipe_settings(resolve_tables(), recipe, {})) == recipe


@pytest.mark.parametrize(
    ("function", "arguments", "keyword", "suggestion"),
    [
        (api.train, {"output_directory": "model"}, "epoch", "epochs"),
        (api.evaluate, {"model": "model"}, "node", "nodes"),
        (api.build_store, {"model": "model", "output_directory": "store"}, "wieght", "weight"),
        (api.export_embeddings, {"source": "store", "output": "out.parquet"}, "edge", "edges"),
        (api.write_report, {"model": "model"}, "labels", "label"),
        (api.ingest, {"client": "unused"}, "confg", "config"),
        (api.inspect_tables, {}, "kind", "kinds"),
        (api.serve, {"directory": "store"}, "readonly", "read_only"),
    ],
)
def test_a_misspelled_keyword_is_rejected(function, arguments, keyword, suggestion):
    with pytest.raises(
        TypeError, match=rf"{function.__name__}\(\) .* '{keyword}'. Did you mean '{suggestion}'"
    ):
        function(**arguments, **{keyword: 1})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"edges": None}, "In Python, --edges is edges={(SOURCE, TARGET): TABLE}"),
        ({"edges": {"user": RATINGS}}, "(source, target) or (source, relation, target), got 'user'"),
        ({"nodes": {"movie": np.ones((2, 2))}}, "nodes[movie] must be a path, a pandas or Polars DataFrame"),
        ({"tables": RATINGS}, "tables must be a Tables, got DataFrame"),
        ({"recipe": {"dim": 8}}, "recipe must be a Recipe, got dict"),
        ({"dim": 0}, "Expected `int` >= 1 - at `dim`, got 0"),
        ({"device": "gpu"}, "device must be one of 'auto', 'cpu', 'cuda', got 'gpu'"),
        ({"weight": "rating"}, "edges[user:movie] has 'user', 'movie', 'stars'"),
        ({"min_weight": 4}, "--min-weight is min_weight=..."),
        ({"store": "store"}, "expected either --store or table options"),
    ],
)
def test_an_invalid_argument_raises_an_input_error_in_python_terms(options, message, tmp_path):
    with pytest.raises(api.InputError) as error_info:
        api.train(**{"edges": {("user", "movie"): RATINGS}} | options, output_directory=tmp_path / "model")
    assert message in "".join(traceback.format_exception_only(error_info.value))
    assert not list(tmp_path.iterdir())


def test_row_numbers_are_rejected_as_ids_if_another_column_matches_the_edges_better():
    movies = pandas.DataFrame({"movieId": range(20, 120), "year": 1990})
    tables = {"edges": {("user", "movie"): pandas.DataFrame({"user": "u", "movie": movies.movieId})}}
    with pytest.raises(api.InputError, match="pass --id 'movieId'"):
        api.inspect_tables(nodes={"movie": movies.reset_index()}, **tables)


@pytest.mark.parametrize(
    ("first_column", "expected_message"), [("title", "a feature"), ("index", "row numbers")]
)
def test_ingest_rejects_a_table_without_its_id_column(store, first_column, expected_message):
    with api.LocalClient(store) as client:
        with pytest.raises(api.InputError, match=f"no id column 'id'.* holds {expected_message}"):
            api.ingest(client, nodes={"item": pandas.DataFrame({first_column: ["0"], "price": [1]})})
        assert client.info().position == 0


def test_in_memory_tables_can_be_inspected_but_not_written_to_a_config(tmp_path):
    assert "movie: 2 nodes" in str(api.inspect_tables(edges={("user", "movie"): RATINGS}))
    with pytest.raises(api.InputError, match="needs every table in a file"):
        api.inspect_tables(edges=RATINGS, write_config=tmp_path / "graph.toml")


def test_serve_has_the_options_and_defaults_of_the_command():
    assert ServerOptions.from_keywords(vars(ServeOptions(port=0))) == ServerOptions()
    assert set(vars(ServeOptions())) == set(ServerOptions.__struct_fields__)


def test_docstrings_name_every_option():
    assert {*TABLE_KEYWORDS, *RECIPE_KEYWORDS} <= set(re.findall(r"\w+", api.train.__doc__))
    assert set(ServerOptions.__struct_fields__) <= set(re.findall(r"\w+", api.serve.__doc__))


def test_every_public_name_has_a_signature_and_a_static_import():
    for name in api.__all__:
        if not name.endswith("Error"):
            inspect.signature(getattr(api, name))  # notebooks call this, and it evaluates the annotations
    assert sorted(re.findall(r"import (\w+) as \1", inspect.getsource(api))) == api.__all__


def test_imports_are_deferred():
    program = (
        "import sys, nodekin_api; print('numpy' in sys.modules); from nodekin_api import build_store, train;"
        "print({'torch', 'faiss', 'grpc', 'pandas'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\nset()\n"
