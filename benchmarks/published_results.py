"""Reproduces published results with exported models."""

import json
import resource
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks.measurement import format_percentages, print_header, print_row
from benchmarks.processes import run_job_groups
from benchmarks.recipes import evaluate_accuracy, get_table_keywords, measure_test_accuracy
from nodekin_api.table_arguments import resolve_tables
from nodekin_export import save_model
from nodekin_graph.parsing import to_vector_array
from nodekin_models.recipe import parse_recipe
from nodekin_models.training import trainer

PUBLISHED_ACCURACIES = {  # in percent, by recipe and data set
    ("gat-cora", "cora"): 83.0,
    ("gat-pubmed", "pubmed"): 79.0,
    ("gcn-citations", "cora"): 81.5,
    ("gcn-citations", "pubmed"): 79.0,
}


def _build_seed_jobs(options, function, table_keywords, **train_options):
    return [(function, table_keywords, train_options | {"seed": seed}) for seed in range(options.seeds or 5)]


def measure_citation_accuracy(options):
    """Prints the test accuracy of GAT and GCN on Cora and PubMed, next to the published accuracy."""
    jobs_by_key = {}
    for recipe_name, dataset_name in PUBLISHED_ACCURACIES:
        directory = options.data / dataset_name
        table_keywords = get_table_keywords(recipe_name, directory / "nodes.parquet", directory / "edges.csv")
        jobs_by_key[recipe_name, dataset_name] = _build_seed_jobs(
            options, measure_test_accuracy, table_keywords, device=options.device
        )
    print_header("Test accuracy on the Planetoid splits", "recipe", "data set", "nodekin", "published")
    for key, accuracies in run_job_groups(jobs_by_key):
        print_row(*key, format_percentages(accuracies), PUBLISHED_ACCURACIES[key])


def _write_lookup_tables(directory, key_count, graph_count):
    """Writes the DictionaryLookup graphs, and returns the paths of the node table and the edge table."""
    rng = np.random.default_rng(0)
    values = np.stack([rng.permutation(key_count) for _ in range(graph_count)])
    one_hot = np.eye(key_count, dtype=np.float32)
    # The axes are the graph, key (0) or query (1), the node, name (0) or value (1), and the one-hot code.
    x = np.zeros((graph_count, 2, key_count, 2, key_count), np.float32)
    x[:, :, :, 0] = one_hot
    x[:, 0, :, 1] = one_hot[values]
    ids = np.arange(graph_count * 2 * key_count).reshape(graph_count, 2, key_count)
    is_key = np.indices(ids.shape)[1] == 0
    graph_indexes = ids // (2 * key_count)
    node_columns = {
        "id": ids.ravel(),
        "x": to_vector_array(x.reshape(ids.size, -1)),
        "label": pa.array(np.stack([values] * 2, axis=1).ravel(), mask=is_key.ravel()),
        "split": np.array(["train"] * 7 + ["val"] + ["test"] * 2)[graph_indexes % 10].ravel(),
    }
    key_indexes = np.arange(key_count)
    edge_columns = {
        "source": ids[:, 0, key_indexes.repeat(key_count)].ravel(),
        "target": ids[:, 1, np.tile(key_indexes, key_count)].ravel(),
    }
    directory.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(node_columns), nodes_path := directory / "nodes.parquet")
    pq.write_table(pa.table(edge_columns), edges_path := directory / "edges.parquet")
    return nodes_path, edges_path


def measure_dictionary_lookup(options, key_count=10, graph_count=1000):
    """Prints the accuracy of GATv2 and GAT on DictionaryLookup (Brody, Alon and Yahav 2022).

    In each graph, every query node aggregates from every key node, and its label is the value of the key
    with the same name.
    """
    table_paths = _write_lookup_tables(options.work / "lookup", key_count, graph_count)
    table_keywords = get_table_keywords("dictionary-lookup", *table_paths)
    jobs_by_model = {
        name: _build_seed_jobs(
            options, measure_test_accuracy, table_keywords, device=options.device, model=name
        )
        for name in ("gatv2", "gat")
    }
    print_header(f"DictionaryLookup, k = {key_count}, one head", "model", "test accuracy")
    for model_name, accuracies in run_job_groups(jobs_by_model):
        print_row(model_name, format_percentages(accuracies))


def _read_sampler_datasets(data_directory):
    """Returns a node table without splits and the path of the edge table, by data set."""
    facebook_directory = data_directory / "facebook_page_page"
    features = json.loads((facebook_directory / "facebook_features.json").read_text())
    targets = pyarrow.csv.read_csv(facebook_directory / "facebook_target.csv")
    tags = [list(map(str, features[str(page_id)])) for page_id in targets["id"].to_pylist()]
    return {
        "pubmed": (
            pq.read_table(data_directory / "pubmed/nodes.parquet").drop_columns("split"),
            data_directory / "pubmed/edges.csv",
        ),
        "facebook_page_page": (
            pa.table({"id": targets["id"], "tags": tags, "label": targets["page_type"]}),
            facebook_directory / "facebook_edges.csv",
        ),
    }


def _measure_accuracy_and_memory(table_keywords, train_options):
    """Returns the test accuracy, and the peak RSS in MB at the end of training on the CPU.

    It calls the trainer directly, because the peak of `nodekin_api.train` would include the ONNX export.
    """
    table_set = resolve_tables(**table_keywords)
    recipe = parse_recipe({**table_set.train_settings, **train_options})
    bundle = trainer.train(table_set.load_graph(with_labels=True), recipe).bundle
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    with tempfile.TemporaryDirectory() as directory:
        model = save_model(*bundle, Path(directory, "model"))
        return evaluate_accuracy(model.directory, table_keywords), peak_megabytes


def compare_samplers(options):
    """Prints the accuracy and the peak memory of GCN with full-batch training and with Cluster-GCN."""
    rng = np.random.default_rng(0)
    jobs_by_key = {}
    for name, (node_table, edges_path) in _read_sampler_datasets(options.data).items():
        splits = rng.choice(["train", "val", "test"], len(node_table), p=[0.75, 0.05, 0.2])
        nodes_path = options.work / f"{name}.parquet"
        pq.write_table(node_table.append_column("split", [splits]), nodes_path)
        table_keywords = get_table_keywords("cluster-gcn", nodes_path, edges_path)
        for sampler in ("full", "cluster"):
            jobs_by_key[name, sampler] = _build_seed_jobs(
                options, _measure_accuracy_and_memory, table_keywords, sampler=sampler
            )
    print_header("GCN on unseen test nodes", "data set", "sampler", "accuracy", "peak memory")
    for key, results in run_job_groups(jobs_by_key, new_process_per_job=True):
        accuracies, peak_megabytes = zip(*results)
        print_row(*key, format_percentages(accuracies), f"{max(peak_megabytes):,.0f} MB")
