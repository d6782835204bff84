"""Compares models that are trained with the default options with the baselines, on public data sets."""

import os
import subprocess
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

from benchmarks.datasets import UNTIMED_DATASETS, to_cli_arguments
from benchmarks.measurement import print_header, print_row, time_call
from benchmarks.processes import build_cli_command
from nodekin_api.evaluation import read_evaluation
from nodekin_graph.threads import get_thread_count
from nodekin_models.evaluation.result import MODEL_METHOD, select_baseline_recalls

SINGLE_THREAD_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def _train_and_evaluate_model(name, table_arguments, work_directory, seed_count):
    """Returns the seconds of `nodekin train`, and the scores of `nodekin evaluate`. Both use one thread."""

    def run_command(*arguments):
        command = build_cli_command(*arguments, *table_arguments)
        environment = os.environ | SINGLE_THREAD_ENVIRONMENT
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, env=environment).stdout

    model_directory, result_path = work_directory / name, work_directory / f"{name}.json"
    seconds = time_call(run_command, "train", "--out", model_directory)
    result_path.write_bytes(run_command("evaluate", model_directory, "--json", "--seeds", seed_count))
    return seconds, read_evaluation(result_path).scenarios


def _print_scenario(dataset_name, scenario_name, scores_by_method):
    """Prints one row, and returns the ratio of the model's recall to that of the best baseline."""
    scores = scores_by_method[MODEL_METHOD]
    recall = scores["recall"]
    baseline_recalls = select_baseline_recalls(scores_by_method)
    best_baseline = max(baseline_recalls, key=baseline_recalls.get)
    ratio = recall.mean / baseline_recalls[best_baseline]
    print_row(
        dataset_name,
        scenario_name,
        f"{recall.mean:.3f} ± {recall.std:.3f}",
        f"{baseline_recalls[best_baseline]:.3f} {best_baseline}",
        f"{ratio:.2f}x",
        ", ".join(f"{scores[key].mean:.1%}" for key in ("new_shown", "new_wanted") if key in scores),
    )
    return ratio


def compare_with_baselines(options):
    """Prints Recall@20 in each evaluation scenario. The data sets run in parallel, on one core each."""
    seed_count = options.seeds or 3
    with ThreadPoolExecutor(get_thread_count()) as pool:
        futures = {
            name: pool.submit(
                _train_and_evaluate_model,
                name,
                to_cli_arguments(prepare_dataset(options.data, options.work)),
                options.work,
                seed_count,
            )
            for name, prepare_dataset in UNTIMED_DATASETS.items()
        }
    print_header(
        f"Recall@20, {seed_count} seeds",
        "data set",
        "scenario",
        "nodekin",
        "best baseline",
        "ratio",
        "new items in the hits, in the ground truth",
    )
    ratios_by_context, training_seconds = defaultdict(list), {}
    for name, future in futures.items():
        seconds, scenarios = future.result()
        training_seconds[name] = round(seconds)
        for scenario_name, scores_by_method in scenarios.items():
            ratio = _print_scenario(name, scenario_name, scores_by_method)
            context = scenario_name.partition(", ")[2]  # such as "3 edges"
            if scenario_name.startswith("unseen") and context:
                ratios_by_context[context].append(ratio)
    mean_ratios = {context: round(fmean(ratios), 3) for context, ratios in ratios_by_context.items()}
    print("\nUnseen nodes, mean ratio:", mean_ratios)
    print("`train` on one core, seconds:", training_seconds)
