"""Measures graph classification accuracy on CSL, MUTAG and NCI1. Each run uses one thread."""

import time
from dataclasses import replace
from statistics import fmean

import numpy as np
import pyarrow as pa

from benchmarks import pyg_gps
from benchmarks.measurement import format_percentages, print_header, print_row
from benchmarks.processes import run_job_groups
from nodekin_api import EdgeTable, NodeTable, Tables, load_graph
from nodekin_graph.inference.graph_batch import GraphBatch
from nodekin_graph.labels import Labels
from nodekin_models.data.labels import get_graph_labels
from nodekin_models.recipe import parse_recipe
from nodekin_models.training import trainer
from tests.support.synthetic_graphs import write_skip_link_rings

FOLD_COUNT = 10


def describe_tu_tables(data_directory, dataset_name):
    """Returns the Tables of a data set in the TUDataset text format."""

    def get_path(suffix):
        return str(data_directory / dataset_name.lower() / f"{dataset_name}_{suffix}.txt")

    return Tables(
        (NodeTable(get_path("node_labels")), NodeTable(get_path("graph_indicator"))),
        (EdgeTable(get_path("A")),),
        graph="graph_indicator",
        graphs=get_path("graph_labels"),
        label="graph_labels",
    )


def _load_fold(tables, test_fold):
    """Returns the graph with split marks, its GraphBatch, and the class and the split of each small graph.

    The folds are stratified. The fold after `test_fold` is the validation set.
    """
    graph = load_graph(tables, with_labels=True)
    batch = GraphBatch(graph)
    classes = np.unique(np.asarray(get_graph_labels(graph, batch).values.flatten()), return_inverse=True)[1]
    folds = np.argsort(np.lexsort((np.random.default_rng(0).random(len(classes)), classes))) % FOLD_COUNT
    splits = np.select([folds == test_fold, folds == (test_fold + 1) % FOLD_COUNT], ["test", "val"], "train")
    node_splits = splits[graph.groups]
    graph = replace(
        graph, labels=Labels(graph.labels.values, pa.array(node_splits)), held_out=node_splits == "test"
    )
    return graph, batch, classes, splits


def _score_nodekin(tables, test_fold, settings):
    """Returns the test accuracy, the validation accuracy and the trainer's seconds, without an export."""
    graph, batch, _, splits = _load_fold(tables, test_fold)
    start = time.perf_counter()
    training_outcome = trainer.train(graph, parse_recipe({"task": "graph"} | settings))
    seconds = time.perf_counter() - start
    test_graphs, embedder = np.flatnonzero(splits == "test"), training_outcome.task.embedder
    probabilities = embedder.predict_labels(
        batch.embed_graphs(embedder, test_graphs, training_outcome.task.inputs.get_dense_rows)
    )
    indicators = graph.labels.to_indicator_matrix(
        batch.first_nodes[test_graphs], training_outcome.bundle.manifest.labels
    )
    test_accuracy = indicators[np.arange(len(test_graphs)), probabilities.argmax(axis=1)].mean()
    return test_accuracy, training_outcome.validation["accuracy"], seconds


def _score_pyg(tables, test_fold, epoch_count):
    graph, batch, classes, splits = _load_fold(tables, test_fold)
    categories = graph.columns[0]["node_labels"].combine_chunks().dictionary_encode().indices.to_numpy()
    rows_by_graph = [
        batch.get_rows(np.array([index]), categories.__getitem__) for index in range(len(classes))
    ]
    graphs = [(rows.x, np.stack(rows.links[:2])) for rows in rows_by_graph]
    return pyg_gps.train_and_score_gps(graphs, classes, splits, epoch_count)


def _print_job_results(title, jobs_by_key):
    print_header(title, "data set", "model", "test", "validation", "seconds per fold")
    for key, results in run_job_groups(jobs_by_key):
        test_accuracies, validation_accuracies, seconds = zip(*results)
        print_row(
            *key,
            format_percentages(test_accuracies),
            format_percentages(validation_accuracies),
            f"{fmean(seconds):.0f}",
        )


def measure_csl_accuracy(options):
    """Prints the accuracy of models with and without structural encodings on circular skip-link graphs."""
    tables = write_skip_link_rings(options.work / "csl")
    folds = range(options.seeds or 3)
    variants = [  # the model and the encoding
        ("sage", ""),
        ("gps", ""),
        ("graphormer", ""),
        ("sage", "random-walk"),
        ("sage", "laplacian"),
        ("gps", "random-walk"),
    ]
    jobs_by_key = {
        ("CSL", f"{model_name} {encoding}"): [
            (_score_nodekin, tables, fold, {"model": model_name, "encoding": encoding.split()})
            for fold in folds
        ]
        for model_name, encoding in variants
    }
    _print_job_results(f"Accuracy on {len(folds)} of {FOLD_COUNT} folds", jobs_by_key)


def measure_molecule_accuracy(options):
    """Prints the accuracy of three nodekin models and of PyG's GPSConv on MUTAG and NCI1."""
    jobs_by_key = {}
    for name, fold_count, epoch_count in (("MUTAG", FOLD_COUNT, 60), ("NCI1", options.seeds or 4, 10)):
        tables = describe_tu_tables(options.data, name)
        label, folds = f"{name}, {fold_count} folds", range(fold_count)
        for model_name in ("gps", "graphormer", "sage"):
            settings = {"model": model_name, "encoding": ["degree", "random-walk"], "epochs": epoch_count}
            jobs_by_key[label, model_name] = [(_score_nodekin, tables, fold, settings) for fold in folds]
        jobs_by_key[label, "PyG's GPSConv"] = [(_score_pyg, tables, fold, epoch_count) for fold in folds]
    _print_job_results("Accuracy", jobs_by_key)
