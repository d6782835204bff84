"""Classification of whole graphs, and global attention."""

from dataclasses import replace

import numpy as np
import pytest

from nodekin import FailedPreconditionError
from nodekin_graph.errors import InputError
from nodekin_models.recipe import parse_recipe
from nodekin_models.training.tasks.base import TrainingJob
from nodekin_models.training.tasks.graph_label import GraphTask
from nodekin_models.training.trainer import CPU, train
from nodekin_tables.config import EdgeTable, NodeTable, Tables
from nodekin_tables.loader import load_graph
from tests.conftest import serve_and_connect
from tests.support.cli_runner import run_cli_checked
from tests.support.fixtures import assert_close, write_csv
from tests.support.synthetic_graphs import RING_SKIPS, write_planted_groups, write_skip_link_rings

SMALL_OPTIONS = {"task": "graph", "dim": 16, "layers": 1, "learning_rate": 0.02}


@pytest.fixture(scope="module")
def rings(tmp_path_factory):
    return load_graph(write_skip_link_rings(tmp_path_factory.mktemp("csl"), copies=10), with_labels=True)


@pytest.mark.parametrize(
    ("encoding", "min_accuracy", "max_accuracy"),
    [([], 0, 0.3), (["random-walk"], 1, 1), (["laplacian"], 1, 1)],
)
def test_only_encodings_distinguish_the_skip_link_rings(rings, encoding, min_accuracy, max_accuracy):
    training_outcome = train(rings, parse_recipe(SMALL_OPTIONS | {"encoding": encoding, "epochs": 40}))
    assert min_accuracy <= training_outcome.validation["accuracy"] <= max_accuracy


def test_graph_embeddings_in_training_equal_those_in_serving(rings):
    recipe = parse_recipe(
        SMALL_OPTIONS | {"model": "graphormer", "encoding": ["random-walk"], "pooling": "sum"}
    )
    task = GraphTask(TrainingJob(rings, np.ones(rings.count, bool), recipe, CPU, None))
    graph_indices = task._objective.training_indices[:5]
    assert_close(task._embed_graphs(graph_indices).detach(), task._embed_for_inference(graph_indices))


def test_a_classifier_trained_on_a_graph_table_predicts_the_label_of_a_new_graph(tmp_path):
    tables, skips = write_skip_link_rings(tmp_path, copies=4), RING_SKIPS * 4
    write_csv(
        tmp_path / "rings.csv",
        "ring,kind,part",
        [(index, skip, "test" if index >= 30 else "") for index, skip in enumerate(skips)],
    )
    table_options = f"--nodes {tables.nodes[0].file} --edges {tables.edges[0].file} --ignore skip"
    table_options += " --graph ring --graphs rings.csv --label kind --split part"
    model_options = "--task label --encoding laplacian --dim 16 --layers 1 --learning-rate 0.05 --epochs 80"
    run_cli_checked(f"train {table_options} {model_options} --out m", tmp_path)
    assert "10 test graphs: accuracy 1.000" in run_cli_checked(f"evaluate m {table_options}", tmp_path)
    ring = (
        np.empty((41, 0)),
        [[*range(41)] * 2, [(index + step) % 41 for step in (1, 9) for index in range(41)]],
    )
    with serve_and_connect(tmp_path / "m") as client:
        assert client.predict_graphs([ring])[0].label == "9"
        with pytest.raises(FailedPreconditionError, match="call predict_graphs"):
            client.predict([])


@pytest.mark.parametrize(
    ("nodes", "edges", "message"),
    [
        ("a,1,x\nb,2,y", "a,b", "joins two graphs"),
        ("a,1,x\nb,,y", "a,a", "'b' has no value in 'g'"),
        ("a,1,x\nb,1,y", "a,b", "node 'b' has the label 'y', but node 'a' of the same graph has 'x'"),
    ],
)
def test_connected_unassigned_or_inconsistently_labeled_graphs_are_rejected(tmp_path, nodes, edges, message):
    (tmp_path / "n.csv").write_text(f"id,g,kind\n{nodes}\n")
    (tmp_path / "e.csv").write_text(f"from,to\n{edges}\n")
    tables = Tables(
        (NodeTable(str(tmp_path / "n.csv")),), (EdgeTable(str(tmp_path / "e.csv")),), graph="g", label="kind"
    )
    with pytest.raises(InputError, match=message):
        train(load_graph(tables, with_labels=True), parse_recipe(SMALL_OPTIONS))


@pytest.mark.parametrize(("task", "attention"), [("label", "linear"), ("link", "coarse")])
def test_the_attention_summary_is_computed_only_from_training_nodes(tmp_path, task, attention):
    def train_summary(graph):
        recipe = {"model": "gps", "task": task, "attention": attention, "dim": 8, "layers": 1, "epochs": 1}
        training_outcome = train(
            replace(graph, held_out=np.arange(300) >= 280), parse_recipe(recipe | {"encoding": ["laplacian"]})
        )
        return training_outcome.bundle.network.layers[0].attention.summary.numpy()

    graph = write_planted_groups(tmp_path)
    vectors = graph.columns[0]["x"].combine_chunks()
    changed_columns = graph.columns[0].set_column(
        0, "x", vectors.take(np.where(np.arange(300) >= 280, 0, np.arange(300)))
    )
    summary = train_summary(graph)
    assert summary.any()
    np.testing.assert_array_equal(train_summary(replace(graph, columns=[changed_columns])), summary)
