"""From DataFrames to a server in one process. The CLI on the same data in files is the reference."""

import contextlib
import io
import json
import logging
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pandas
import polars
import pyarrow.csv
import pytest

import nodekin_api as api
from nodekin import Client, Node, UnavailableError
from nodekin_api.datasets import write_demo_tables
from nodekin_models.layers import LAYERS
from tests.support.cli_runner import run_cli_checked
from tests.support.fixtures import assert_same, export_by_id

TABLE_OPTIONS = "--nodes item=items.csv --edges user:item=purchases.csv"


class Workflow(NamedTuple):
    directory: Path
    tables: dict
    training: api.TrainingResult
    progress: list[api.TrainingProgress]
    build: api.BuildResult


def read_tables(directory, read_csv):
    return {
        "nodes": {"item": read_csv(directory / "items.csv")},
        "edges": {("user", "item"): read_csv(directory / "purchases.csv")},
    }


def read_embeddings(path):
    return {(row.type, row.id): row.embedding for row in pandas.read_parquet(path).itertuples()}


@pytest.fixture(scope="module")
def workflow(tmp_path_factory):
    """A model and a store from pandas tables. Creating them must print nothing."""
    write_demo_tables(directory := tmp_path_factory.mktemp("workflow"))
    tables = read_tables(directory, pandas.read_csv)
    progress = []
    with contextlib.redirect_stdout(output := io.StringIO()):
        training_result = api.train(
            **tables,
            dim=8,
            layers=1,
            epochs=1,
            on_progress=progress.append,
            output_directory=directory / "model",
        )
        build_result = api.build_store(
            str(directory / "model"), **tables, output_directory=str(directory / "store")
        )
    assert output.getvalue() == ""
    return Workflow(directory, tables, training_result, progress, build_result)


@pytest.fixture(scope="module")
def cli_embeddings(workflow):
    directory = workflow.directory
    run_cli_checked(
        f"train {TABLE_OPTIONS} --dim 8 --layers 1 --epochs 1 --no-compare --out cli-model", directory
    )
    run_cli_checked(f"export cli-model {TABLE_OPTIONS} --out cli.parquet", directory)
    return read_embeddings(directory / "cli.parquet")


def test_results_describe_the_model_and_the_store(workflow):
    training_result = workflow.training
    assert (training_result.epoch_count, training_result.recipe.dim) == (1, 8)
    assert training_result.model_directory == workflow.directory / "model"
    assert 0 < training_result.validation_metrics["score"] <= 1
    assert all({"model", "EASE"} <= set(scores) for scores in training_result.baseline_comparison.values())
    assert training_result.baseline_comparison
    assert [progress.step for progress in workflow.progress] == [
        *range(1, workflow.progress[0].step_count + 1)
    ]
    exact_indexes = {"item": None, "user": None}
    assert workflow.build == api.BuildResult(
        workflow.directory / "store", training_result.model_id, 840, exact_indexes
    )


def test_a_store_from_dataframes_matches_the_cli(workflow, cli_embeddings, tmp_path):
    result = api.export_embeddings(workflow.build.store_directory, output=tmp_path / "out.parquet")
    assert result == api.ExportResult(840, str(tmp_path / "out.parquet"))
    assert_same(read_embeddings(result.destination), cli_embeddings)


@pytest.mark.parametrize(
    "read_csv", [Path, polars.read_csv, pyarrow.csv.read_csv], ids=["path", "polars", "arrow"]
)
def test_each_table_format_gives_the_same_embeddings(workflow, cli_embeddings, tmp_path, read_csv):
    tables = read_tables(workflow.directory, read_csv)
    api.export_embeddings(workflow.training.model_directory, **tables, output=tmp_path / "out.parquet")
    assert_same(read_embeddings(tmp_path / "out.parquet"), cli_embeddings)


def test_evaluation_matches_the_cli_and_appears_in_a_report(workflow, tmp_path):
    model_directory = workflow.training.model_directory
    result = api.evaluate(model_directory, **workflow.tables, seeds=1, new_graph=True)
    output = run_cli_checked(
        f"evaluate model {TABLE_OPTIONS} --seeds 1 --new-graph --json", workflow.directory
    )
    assert json.loads(result.to_json()) == json.loads(output)
    assert list(json.loads(output)) == ["model", "how", "k", "seeds", "trials", "notes"]
    recalls = pandas.DataFrame(result.to_records()).query("method == 'model' and metric == 'recall'")
    path = api.write_report(
        model_directory, **workflow.tables, new_graph=True, evaluation=result, output=tmp_path / "report.html"
    )
    assert f"{recalls['mean'].iloc[0]:.3f}" in path.read_text()


def test_a_server_ingests_and_exports_dataframes(workflow, cli_embeddings, tmp_path):
    store = api.build_store(workflow.training.model_directory, output_directory=tmp_path / "store")
    with api.serve(store.store_directory) as server, Client(server.address, retries=0) as client:
        result = api.ingest(server.address, **workflow.tables)
        assert (result.node_count, result.created_node_count) == (840, 840)
        assert api.ingest(client, **workflow.tables).created_node_count == 0
        assert_same(export_by_id(client), cli_embeddings)
        assert (
            api.export_embeddings(client, type="item", output=tmp_path / "items.npy").embedding_count == 240
        )
        server.stop()
        with pytest.raises(UnavailableError):
            client.recommend([Node(type="user")], "item")
        with pytest.raises(api.UserError, match=server.address):
            api.ingest(client, **workflow.tables)
    api.serve(store.store_directory).stop()  # the first server has released the store's lock


def test_a_server_needs_no_torch_and_does_not_block_interpreter_exit(workflow):
    program = (
        "import gc, sys, nodekin, nodekin_api; address = nodekin_api.serve('store').address; gc.collect();"
        "print(nodekin.Client(address).info().dim, 'torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], cwd=workflow.directory, timeout=300)
    assert output == b"8 False\n"


def test_training_on_a_store_inherits_its_recipe_and_accepts_a_custom_layer(
    workflow, tmp_path, monkeypatch, caplog
):
    class CustomLayer(LAYERS["sage"]):
        pass

    monkeypatch.setitem(LAYERS, "custom", CustomLayer)
    with caplog.at_level(logging.INFO, "nodekin_api"):
        result = api.train(
            store=workflow.build.store_directory, model="custom", epochs=0, output_directory=tmp_path
        )
    assert (result.recipe.model, result.recipe.dim, result.validation_metrics) == ("custom", 8, {})
    assert "item: 240 nodes" in caplog.text
