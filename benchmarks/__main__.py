"""Runs the named benchmarks, or all that need no GPU, and prints Markdown tables. See docs/benchmarks.md."""

import argparse
from pathlib import Path
from pkgutil import resolve_name

# Each value is MODULE:FUNCTION. A module is imported only when one of its benchmarks runs.
BENCHMARKS = {
    "side-by-side": "side_by_side:compare_servers",
    "search": "search:compare_indexes",
    "training-memory": "training:measure_training_memory",
    "new-nodes": "latency:measure_unseen_nodes",
    "each-model": "local_models:measure_unseen_nodes",
    "one-call": "latency:measure_single_call",
    "rules": "rules:measure_rule_latency",
    "top-k": "top_k:compare_top_k_export",
    "whole-graph": "local_models:measure_full_graph",
    "recall": "large_store:measure_index_recall",
    "memory": "large_store:measure_memory",
    "movielens": "movielens:measure_unseen_user_recall",
    "quality": "quality:compare_with_baselines",
    "ranking": "ranking:compare_rankings",
    "ranker-latency": "ranker_cost:measure_latency",
    "ranker-training": "ranker_cost:measure_training_time",
    "ranker-memory": "ranker_cost:measure_memory",
    "papers": "published_results:measure_citation_accuracy",
    "lookup": "published_results:measure_dictionary_lookup",
    "aggregators": "aggregators:compare_aggregators",
    "clusters": "published_results:compare_samplers",
    "csl": "small_graphs:measure_csl_accuracy",
    "molecules": "small_graphs:measure_molecule_accuracy",
    "transformer-links": "transformer_quality:measure_link_prediction",
    "transformer-node": "transformer_speed:measure_unseen_node",
    "growth": "transformer_speed:measure_cost_growth",
    "drift": "transformer_quality:measure_encoding_drift",
    "temporal": "temporal:measure_average_precision",
    "temporal-live": "temporal:measure_serving",
    "events": "event_stream:report_event_stream",
    "late-events": "temporal_stream:report_late_events",
    "stream-cpu": "temporal_stream:report_stream_cpu",
    "retraining": "retraining:measure_retraining",
    "training-step": "training:measure_epoch_time",
    "http": "http_latency:measure_http_latency",
    "writes": "writes:measure_writes",
    "reads-under-load": "writes:measure_reads_under_load",
    "live-recall": "writes:measure_recall_after_updates",
    "kills": "writes:measure_crash_recovery",
    "hub-writes": "hubs:measure_hub_writes",
    "overload": "production:measure_overload",
    "malformed": "production:send_malformed_requests",
    "soak": "production:run_soak_test",
    "keys": "production:measure_auth_and_metrics_overhead",
    "csv": "production:measure_csv_loading",
    "workers": "scaling:measure_workers",
    "replicas": "scaling:measure_replicas",
    "ray": "scaling:measure_ray_export",
    "sweep": "sweep:run_sweep",
    "gpu": "gpu:compare_on_gpu",
    "gpu-serving": "gpu_serving:measure_gpu_serving",
}


def load_benchmark(name):
    """Imports and returns the function of the benchmark `name`, which takes the parsed options."""
    return resolve_name(f"benchmarks.{BENCHMARKS[name]}")


def build_parser():
    """Returns the parser of the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=BENCHMARKS, metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument(
        "--work",
        type=Path,
        default=Path("build/benchmarks"),
        help="the directory that caches generated graphs, models and stores",
    )
    parser.add_argument(
        "--data", type=Path, default=Path("../shared/data"), help="the directory of the public data sets"
    )
    parser.add_argument(
        "--peer-python", default=".peers/bin/python", help="a Python interpreter that has PyG and pyg-lib"
    )
    parser.add_argument(
        "--seeds",
        type=int,
        help="the number of seeds (default: 3 for `quality` and `temporal`, 5 for the published results), "
        "or of folds for `csl` and NCI1",
    )
    parser.add_argument(
        "--seconds",
        type=float,
        help="the duration of each load in `side-by-side`, `gpu-serving`, `overload`, `soak` and `events`",
    )
    parser.add_argument("--device", default="cpu", help="the training device for the published results")
    parser.add_argument(
        "--gpu-nodes", type=int, default=10_000_000, help="the node count of the full graph in `gpu`"
    )
    parser.add_argument(
        "--nodes", type=int, action="append", help="a node count for `sweep` and `events`; repeatable"
    )
    parser.add_argument("--epochs", type=int, default=1, help="the epoch count of each training in `sweep`")
    parser.add_argument("--models", action="append", help="a model for `sweep` and `gpu-serving`; repeatable")
    parser.add_argument("--datasets", action="append", help="a data set for `ranking`; repeatable")
    parser.add_argument("--scenarios", choices=("replay", "nodes"), help="the half of `ranking` to run")
    return parser


if __name__ == "__main__":
    options = build_parser().parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    for name in options.names or [name for name in BENCHMARKS if not name.startswith("gpu")]:
        load_benchmark(name)(options)
