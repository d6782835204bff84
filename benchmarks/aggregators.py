"""Compares GraphSAGE's four aggregators on unseen nodes with the raw features and with PyG."""

import json
import tempfile
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import torch
from torch.nn import functional

import nodekin_api
from benchmarks import pyg_aggregators
from benchmarks.measurement import format_percentages, print_header, print_row
from benchmarks.processes import run_job_groups
from benchmarks.recipes import evaluate_accuracy, get_table_keywords, read_embeddings, train_model
from nodekin_graph.labels import VALIDATION_MARKS
from nodekin_graph.parsing import to_matrix, to_vector_array

MODEL_NAMES = ("sage", "sage-gcn", "sage-pool", "sage-lstm")
WIDTH = 128


class Dataset(NamedTuple):
    """A graph with one label per node."""

    x: np.ndarray  # [node count, feature count]
    labels: np.ndarray  # the class index of each node
    splits: np.ndarray  # "train", "val" or "test" for each node
    edge_index: np.ndarray  # [2, edge count]


def _read_cora(data_directory):
    def normalize_split(split_value):
        if split_value in VALIDATION_MARKS:
            return "val"
        return "test" if split_value == "test" else "train"

    nodes = pq.read_table(data_directory / "cora/nodes.parquet")
    edges = pyarrow.csv.read_csv(data_directory / "cora/edges.csv")
    index_by_id = {str(node_id): index for index, node_id in enumerate(nodes["id"].to_pylist())}
    return Dataset(
        to_matrix(nodes["x"].combine_chunks()),
        np.unique(nodes["label"].to_pylist(), return_inverse=True)[1],
        np.array([normalize_split(split_value) for split_value in nodes["split"].to_pylist()]),
        np.array(
            [
                [index_by_id[str(endpoint_id)] for endpoint_id in column.to_pylist()]
                for column in edges.columns[:2]
            ]
        ),
    )


def _read_twitch(data_directory):
    """Returns one graph with two disconnected parts: ENGB for training and validation, and DE for testing."""
    feature_lists, labels, splits, edge_indexes = [], [], [], []
    for language in ("ENGB", "DE"):
        directory = data_directory / "twitch" / language
        features = json.loads((directory / f"{language}.json").read_text())
        targets = pyarrow.csv.read_csv(directory / f"{language}_target.csv")
        edges = pyarrow.csv.read_csv(directory / f"{language}_edges.csv")
        label_by_id = dict(zip(targets["new_id"].to_pylist(), targets["mature"].to_pylist()))
        node_ids = range(len(features))
        edge_indexes.append(np.array(edges.columns) + len(feature_lists))
        feature_lists += [features[str(node_id)] for node_id in node_ids]
        labels += [label_by_id[node_id] for node_id in node_ids]
        if language == "DE":
            splits += ["test"] * len(node_ids)
        else:
            splits += ["train" if node_id % 8 else "val" for node_id in node_ids]
    feature_count = 1 + max(max(feature_list, default=0) for feature_list in feature_lists)
    x = np.zeros((len(feature_lists), feature_count), np.float32)
    for node, feature_list in enumerate(feature_lists):
        x[node, feature_list] = 1
    return Dataset(x, np.array(labels, np.int64), np.array(splits), np.hstack(edge_indexes))


def _reduce_features(dataset):
    """Replaces the features by WIDTH principal components, which are fitted without the test nodes."""
    torch.manual_seed(0)
    training_x = torch.tensor(dataset.x[dataset.splits != "test"])
    components = torch.pca_lowrank(training_x, WIDTH, niter=4)[2]
    return dataset._replace(x=((torch.tensor(dataset.x) - training_x.mean(0)) @ components).numpy())


def _write_tables(directory, dataset):
    x, labels, splits, (sources, targets) = dataset
    directory.mkdir(parents=True, exist_ok=True)
    node_columns = {"id": np.arange(len(x)), "x": to_vector_array(x), "label": labels, "split": splits}
    pq.write_table(pa.table(node_columns), directory / "nodes.parquet")
    pq.write_table(pa.table({"source": sources, "target": targets}), directory / "edges.parquet")


def _fit_logistic_regression(x, y, class_count, penalty):
    """Returns the weights. The last column of `x` is the constant 1, whose weights have no L2 penalty."""
    weights = torch.zeros(x.shape[1], class_count, requires_grad=True)

    def compute_loss():
        weights.grad = None
        loss = functional.cross_entropy(x @ weights, y) + penalty * weights[:-1].square().sum()
        loss.backward()
        return loss

    torch.optim.LBFGS([weights], max_iter=60, line_search_fn="strong_wolfe").step(compute_loss)
    return weights


def score_linear_probe(embeddings, dataset):
    """Returns the test accuracy of a logistic regression whose penalty is chosen on the validation nodes."""
    x, y = torch.as_tensor(embeddings), torch.from_numpy(dataset.labels)
    is_train, is_validation, is_test = (dataset.splits == name for name in ("train", "val", "test"))
    x = functional.pad((x - x[is_train].mean(0)) / (x[is_train].std(0) + 1e-6), (0, 1), value=1)
    correct_masks = []
    for penalty in (1, 0.1, 0.01, 0.001):
        weights = _fit_logistic_regression(x[is_train], y[is_train], int(y.max()) + 1, penalty)
        correct_masks.append(((x @ weights).argmax(1) == y).numpy())
    return max(correct_masks, key=lambda is_correct: is_correct[is_validation].mean())[is_test].mean()


def _score_nodekin(table_directory, dataset, task, train_options):
    table_keywords = get_table_keywords(
        f"graphsage-{task}", table_directory / "nodes.parquet", table_directory / "edges.parquet"
    )
    with tempfile.TemporaryDirectory() as directory:
        model_directory = train_model(table_keywords, directory, train_options)
        if task == "label":
            return evaluate_accuracy(model_directory, table_keywords)
        output_path = Path(directory, "embeddings.parquet")
        nodekin_api.export_embeddings(model_directory, **table_keywords, output=output_path, device="cpu")
        return score_linear_probe(read_embeddings(output_path), dataset)


def _score_pyg(dataset, task, train_options):
    outputs = pyg_aggregators.train_and_predict_nodes(dataset, task, **train_options)
    if task == "label":
        return (outputs.argmax(1) == dataset.labels)[dataset.splits == "test"].mean()
    return score_linear_probe(outputs, dataset)


def compare_aggregators(options):
    """Prints the test accuracy of each aggregator, unsupervised and supervised, in nodekin and in PyG."""
    datasets = {
        "cora": _reduce_features(_read_cora(options.data)),
        "twitch": _reduce_features(_read_twitch(options.data)),
    }
    for dataset_name, dataset in datasets.items():
        _write_tables(options.work / dataset_name, dataset)
    seed_count = options.seeds or 5
    jobs_by_key = {}
    for dataset_name, task, model_name in product(datasets, ("walk", "label"), MODEL_NAMES):
        options_by_seed = [
            {"model": model_name, "seed": seed, "device": options.device} for seed in range(seed_count)
        ]
        jobs_by_key[dataset_name, task, model_name] = [
            *(
                (_score_nodekin, options.work / dataset_name, datasets[dataset_name], task, train_options)
                for train_options in options_by_seed
            ),
            *((_score_pyg, datasets[dataset_name], task, train_options) for train_options in options_by_seed),
        ]
    print_header("Accuracy on unseen nodes", "data set", "task", "model", "nodekin", "PyG")
    for dataset_name, dataset in datasets.items():
        print_row(dataset_name, "", "raw features", f"{100 * score_linear_probe(dataset.x, dataset):.1f}", "")
    for key, accuracies in run_job_groups(jobs_by_key):
        print_row(*key, *map(format_percentages, (accuracies[:seed_count], accuracies[seed_count:])))
