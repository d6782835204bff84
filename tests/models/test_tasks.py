"""The tasks `walk` and `label`, with each sampler."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from nodekin import FailedPreconditionError, Node, Ref
from nodekin_export import save_model
from nodekin_graph.errors import InputError
from nodekin_graph.inference.full_graph import embed_graph
from nodekin_models.data.samplers import Sampler
from nodekin_models.evaluation.label import evaluate_labels
from nodekin_models.layers import LAYERS
from nodekin_models.recipe import parse_recipe
from nodekin_models.training.tasks.base import TrainingJob
from nodekin_models.training.tasks.node_label import LabelTask
from nodekin_models.training.trainer import CPU, train
from nodekin_tables.loader import load_graph
from tests.conftest import serve_and_connect
from tests.support.cli_runner import run_cli, run_cli_checked
from tests.support.fixtures import (
    assert_close,
    create_random_network,
    generate_plain_graph,
    write_csv,
    write_plain_tables,
)
from tests.support.synthetic_graphs import write_planted_groups

MODELS_AND_SAMPLERS = [*((name, "neighbor") for name in LAYERS), ("gat", "full"), ("gcn", "cluster")]
SMALL_OPTIONS = {"dim": 32, "fanouts": (8, 4), "parts": 10, "parts_per_batch": 4, "learning_rate": 0.02}
TABLE_OPTIONS = "--nodes nodes.parquet --edges edges.csv"


def embed_all_nodes(training_outcome, graph):
    return embed_graph(training_outcome.task.embedder, graph, graph.build_adjacency(), threads=1)[-1]


def write_node_columns(tables, **columns):
    nodes = pq.read_table(tables.nodes[0].file, columns=["id", "x"])
    for name, values in columns.items():
        nodes = nodes.append_column(name, [values])
    pq.write_table(nodes, tables.nodes[0].file)
    return tables


@pytest.mark.parametrize(("model", "sampler"), MODELS_AND_SAMPLERS)
def test_labels_are_learned_from_neighbors(model, sampler, tmp_path):
    graph = write_planted_groups(tmp_path, noise=0.6)  # a node's features alone give about 50% accuracy
    recipe = {"task": "label", "model": model, "sampler": sampler, "dropout": 0, "epochs": 40}
    assert train(graph, parse_recipe(SMALL_OPTIONS | recipe)).validation["accuracy"] > 0.85


@pytest.mark.parametrize(("model", "sampler"), MODELS_AND_SAMPLERS)
def test_the_walk_task_gives_similar_embeddings_within_a_group(model, sampler, tmp_path):
    graph = write_planted_groups(tmp_path, noise=0.6)
    recipe = {"task": "walk", "model": model, "sampler": sampler, "negatives": 1, "epochs": 2}
    embeddings = embed_all_nodes(train(graph, parse_recipe(SMALL_OPTIONS | recipe)), graph)
    assert_close(np.linalg.norm(embeddings, axis=1), 1)
    nearest_nodes = np.argsort(-embeddings @ embeddings.T)[:, 1:21]
    assert np.mean(nearest_nodes % 10 == np.arange(300)[:, None] % 10) > 0.7


def test_a_full_batch_in_training_equals_serving(model_name, tmp_path):
    x, edges = generate_plain_graph()
    tables = write_node_columns(write_plain_tables(tmp_path, x, edges, label="y"), y=list("abc" * 20))
    graph, recipe = load_graph(tables, with_labels=True), {"model": model_name, "sampler": "full"}
    task = LabelTask(
        TrainingJob(graph, np.ones(60, bool), parse_recipe({"task": "label"} | recipe), CPU, None)
    )
    task.network.eval()
    first_embeddings, second_embeddings = (task._embed_seeds(np.arange(60)).detach() for _ in range(2))
    expected = embed_graph(task.embedder, graph, graph.build_adjacency())[-1]
    if model_name == "sage-lstm":  # training shuffles the neighbors; the last node has none
        assert not torch.allclose(first_embeddings, second_embeddings, atol=1e-3)
        first_embeddings, expected = first_embeddings[-1], expected[-1]
    assert_close(first_embeddings, expected)


def test_partitions_match_the_groups_and_sampling_stays_inside_them(tmp_path):
    graph, recipe = write_planted_groups(tmp_path), {"sampler": "cluster", "parts": 10, "parts_per_batch": 2}
    manifest = create_random_network(graph)[1]
    sampler = Sampler(
        graph, graph.build_adjacency(), parse_recipe(recipe), manifest, np.random.default_rng(0)
    )
    batches = sampler.split_batches(np.arange(300))
    assert sorted(np.concatenate(batches)) == list(range(300))
    assert [len(set(batch % 10)) for batch in batches] == [2] * 5
    graph = load_graph(write_plain_tables(tmp_path, *generate_plain_graph(300, 3000)))
    sampler = Sampler(
        graph, graph.build_adjacency(), parse_recipe(recipe), manifest, np.random.default_rng(0)
    )
    seeds = sampler.split_batches(np.arange(300))[0]
    sampler.restrict_to_partitions(seeds)
    assert set(sampler.sample_subgraph(seeds[:5]).nodes) <= set(seeds)


@pytest.mark.parametrize(
    ("fanouts", "expected_by_hop"), [((5, 2), [5, 2, 2]), ((2, 5), [2, 5, 5]), ((2, 3, 4, 5), [2, 3, 4])]
)
def test_fanouts_apply_outwards_from_the_batch_and_the_last_repeats(tmp_path, fanouts, expected_by_hop):
    graph, seeds = write_planted_groups(tmp_path), np.arange(3)
    recipe = parse_recipe({"task": "label", "layers": 3, "fanouts": fanouts})
    task = LabelTask(TrainingJob(graph, np.ones(graph.count, bool), recipe, CPU, None))
    subgraph = task.sampler.sample_subgraph(seeds)
    degrees = task.sampler.adjacency.lengths[subgraph.nodes]
    assert degrees.min() > max(fanouts)
    lengths_by_hop = [layer.lists.lengths for layer in reversed(subgraph.neighbor_lists)]
    assert len(lengths_by_hop[0]) == len(seeds)  # the last layer computes only the batch
    assert [set(lengths) for lengths in lengths_by_hop] == [{fanout} for fanout in expected_by_hop]


@pytest.mark.parametrize("transductive", [False, True])
def test_held_out_labels_do_not_affect_the_weights(tmp_path, transductive):
    x, edges = generate_plain_graph()
    recipe, bundles = parse_recipe({"task": "label", "dim": 8, "epochs": 3, "transductive": transductive}), []
    for test_label in ("a", "z"):
        tables = write_plain_tables(tmp_path, x, edges, label="y", split="part")
        write_node_columns(tables, y=list("ab" * 25 + test_label * 10), part=[""] * 50 + ["test"] * 10)
        bundles.append(train(load_graph(tables, with_labels=True), recipe).bundle)
    torch.testing.assert_close(*(bundle.network.state_dict() for bundle in bundles), atol=0, rtol=0)
    assert bundles[1].manifest.labels == ("a", "b")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "--label COLUMN"),
        ({"label": "same"}, "they have 1"),
        ({"label": "size"}, "not quantities"),
        ({"label": "same", "split": "mask"}, "marks no row `test`"),
    ],
)
def test_invalid_label_and_split_columns_are_rejected(tmp_path, options, message):
    tables = write_plain_tables(tmp_path, *generate_plain_graph(), **options)
    write_node_columns(tables, same=["a"] * 60, size=np.linspace(0, 1, 60), mask=[True, False] * 30)
    with pytest.raises(InputError, match=message):
        train(load_graph(tables, with_labels=True), parse_recipe({"task": "label"}))


def test_a_transductive_model_is_evaluated_only_on_its_test_nodes_and_labels(tmp_path):
    def load_labeled_graph(labels, splits):
        tables = write_plain_tables(tmp_path, *generate_plain_graph(), label="y", split="part")
        return load_graph(write_node_columns(tables, y=list(labels * 30), part=splits), with_labels=True)

    splits, recipe = [""] * 50 + ["test"] * 10, {"task": "label", "dim": 8, "layers": 1, "transductive": True}
    model = save_model(
        *train(load_labeled_graph("ab", splits), parse_recipe(recipe)).bundle, tmp_path / "model"
    )
    assert evaluate_labels(model, load_labeled_graph("ab", splits))["nodes"] == 10
    for graph, message in (
        (load_labeled_graph("ab", splits[::-1]), "was trained on"),
        (load_labeled_graph("01", splits), "none of"),
    ):
        with pytest.raises(InputError, match=message):
            evaluate_labels(model, graph)


def test_a_classifier_trained_by_the_cli_predicts_labels_of_new_nodes(tmp_path):
    write_planted_groups(tmp_path)
    nodes = pq.read_table(tmp_path / "nodes.parquet")
    nodes = nodes.append_column("part", [[""] * 250 + ["test"] * 50])
    pq.write_table(nodes, tmp_path / "nodes.parquet")
    options = "--task label --model gcn --dim 16 --learning-rate 0.05"
    assert "accuracy" in run_cli_checked(
        f"train {TABLE_OPTIONS} --label group --split part {options} --out model", tmp_path
    )
    scores = json.loads(
        run_cli_checked(f"evaluate model {TABLE_OPTIONS} --label group --split part --json", tmp_path)
    )
    assert (scores["labels"]["nodes"], scores["labels"]["accuracy"] > 0.9) == (50, True)
    run_cli_checked(f"build model {TABLE_OPTIONS} --out store", tmp_path)
    assert "holds no labels" in run_cli("train --store store --out again", tmp_path).stderr
    with serve_and_connect(tmp_path / "store") as client:
        predictions = client.predict(
            [Node(features=np.eye(10)[3]), Node(neighbors=["n7", "n17"]), Ref("n295")]
        )
        cli_prediction = json.loads(run_cli_checked(f"predict n295 --address {client.address}", tmp_path))
        assert list(client.info().labels) == [f"g{group}" for group in range(10)]
        assert client.predict([]) == []
    assert [(result.label, result.labels) for result in predictions] == [
        (name, [name]) for name in ("g3", "g7", "g5")
    ]
    assert_close([sum(result.probabilities.values()) for result in predictions], 1)
    assert cli_prediction["probabilities"] == pytest.approx(predictions[2].probabilities)


def test_a_node_may_have_several_labels_or_none(tmp_path):
    x = {f"n{node}": row for node, row in enumerate(np.random.default_rng(0).choice([-1, 1], (400, 3)))}
    tables = write_plain_tables(tmp_path, x, [("n0", "n1")], label="y")
    write_node_columns(tables, y=[[name for name, sign in zip("abc", row) if sign > 0] for row in x.values()])
    recipe = parse_recipe({"task": "label", "dim": 16, "layers": 1, "dropout": 0, "learning_rate": 0.05})
    save_model(*train(load_graph(tables, with_labels=True), recipe).bundle, tmp_path / "model")
    with serve_and_connect(tmp_path / "model") as client:
        predictions = client.predict([Node(features=row) for row in ([1, -1, 1], [-1, -1, -1], [-1, 1, -1])])
    assert [result.labels for result in predictions] == [["a", "c"], [], ["b"]]


def test_csv_labels_are_read_as_unmodified_strings(tmp_path):
    tables = write_plain_tables(tmp_path, *generate_plain_graph(), label="y")
    rows = [(f"n{node}", node, ["007", "7", "NA", ""][node % 4]) for node in range(60)]
    node_table = type(tables.nodes[0])(write_csv(tmp_path / "nodes.csv", "id,size,y", rows))
    labels = load_graph(type(tables)((node_table,), tables.edges, label="y"), with_labels=True).labels
    assert (labels.get_names(np.arange(60)), labels.is_labeled.sum()) == (("NA", "7", "007"), 45)


def test_predict_without_a_classifier_names_the_required_option(get_fixture, serve):
    with pytest.raises(FailedPreconditionError, match="--task label"):
        serve(get_fixture("plain")).predict([Ref("n1")])
