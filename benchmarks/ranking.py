"""Compares the two stages and the embedding alone with the best tuned baseline, with default settings.

`--datasets` selects data sets by name, and `--scenarios` selects the replay or the splits by nodes.
"""

import time
from collections import defaultdict
from statistics import fmean

import numpy as np

from benchmarks.datasets import TIMED_DATASETS, UNTIMED_DATASETS, load_graph
from benchmarks.measurement import print_header, print_row
from nodekin_api.evaluation import DEFAULT_WINDOW_COUNT
from nodekin_api.temporary_store import open_serving
from nodekin_models.data.event_log import EventLog
from nodekin_models.data.splits import GraphSplit
from nodekin_models.evaluation.link import evaluate_splits
from nodekin_models.evaluation.replay import REPLAY_K, Replay
from nodekin_models.evaluation.result import EMBEDDING_METHOD, MODEL_METHOD, select_baseline_recalls
from nodekin_models.evaluation.serving import Retrainer
from nodekin_models.evaluation.windows import ReplayPlan
from nodekin_models.metrics.ranking import TOP_K
from nodekin_models.recipe import parse_recipe

COLUMNS = ("data set", "scenario", "model", "embedding only", "best baseline", "ratio")


def load_full_split(prepare, options):
    """Returns the split of a whole data set that predicts its largest relation."""
    graph = load_graph(prepare(options.data, options.work))
    return GraphSplit.from_target(graph, np.ones(graph.count, bool), None)


def measure_replay(full, seed_count, retrainer):
    """Returns the scores by scenario, and the CPU seconds of the baselines and of each seed.

    No weighted data set repeats a pair, so the graph's weights are those of the events.
    """
    replay = Replay(ReplayPlan(EventLog(full), DEFAULT_WINDOW_COUNT), retrainer.serving)
    start_seconds = time.process_time()
    baseline_hits = replay.run_baselines(replay.tune_baselines())
    baseline_seconds = time.process_time() - start_seconds
    training_graph = replay.build_training_graph()
    models = (retrainer.train_model(training_graph, seed) for seed in range(seed_count))
    runs = replay.compare_models(models, baseline_hits=baseline_hits)
    seed_seconds = (time.process_time() - start_seconds - baseline_seconds) / seed_count
    return runs.aggregate_scores(), baseline_seconds, seed_seconds


def _get_target_name(scenario_name):
    """Returns the name under which a scenario's ratios are averaged, or None if it is not measured."""
    if scenario_name.startswith("known"):
        return "known nodes"
    if scenario_name.startswith("unseen") and not scenario_name.endswith(" 1 edge"):
        return f"unseen nodes,{scenario_name.partition(',')[2]}"
    return None


def _print_scores(dataset_name, scenario_name, scores_by_method, *more_cells):
    """Prints one row, and returns the ratio of the model's recall to that of the best baseline."""
    recalls = [scores_by_method[method]["recall"] for method in (MODEL_METHOD, EMBEDDING_METHOD)]
    baseline_recalls = select_baseline_recalls(scores_by_method)
    best_baseline = max(baseline_recalls, key=baseline_recalls.get)
    ratio = recalls[0].mean / baseline_recalls[best_baseline]
    print_row(
        dataset_name,
        scenario_name,
        *(f"{recall.mean:.3f} ± {recall.std:.3f}" for recall in recalls),
        f"{baseline_recalls[best_baseline]:.3f} {best_baseline}",
        f"{ratio:.2f}x",
        *more_cells,
    )
    return ratio


def _report_replays(datasets, seed_count, retrainer, options):
    """Prints the table of the replays, and returns their ratios."""
    more_columns = (
        "new items in the hits, in the ground truth",
        "all baselines",
        "CPU of baselines, of a seed",
    )
    print_header(f"Replay, Recall@{REPLAY_K}, {seed_count} seeds", *COLUMNS, *more_columns)
    ratios = []
    for name, prepare in datasets.items():
        scenarios, *seconds = measure_replay(load_full_split(prepare, options), seed_count, retrainer)
        for scenario_name, scores in scenarios.items():
            more_cells = (
                ", ".join(f"{scores[MODEL_METHOD][key].mean:.1%}" for key in ("new_shown", "new_wanted")),
                ", ".join(
                    f"{method} {recall:.3f}" for method, recall in select_baseline_recalls(scores).items()
                ),
                ", ".join(f"{value:.0f} s" for value in seconds),
            )
            ratios.append(_print_scores(name, scenario_name, scores, *more_cells))
    return {"replay": ratios}


def _report_splits(datasets, seed_count, retrainer, options):
    """Prints the table of the unseen and the known nodes, and returns the ratios of each scenario."""
    print_header(f"Splits by nodes, Recall@{TOP_K}, {seed_count} seeds", *COLUMNS)
    ratios = defaultdict(list)
    for name, prepare in datasets.items():
        runs = evaluate_splits(
            load_full_split(prepare, options),
            seed_count,
            retrainer.serving,
            retrainer.train_model,
            is_selected=lambda scenario: _get_target_name(scenario.name) is not None,
        )
        for scenario_name, scores in runs.aggregate_scores().items():
            ratios[_get_target_name(scenario_name)].append(_print_scores(name, scenario_name, scores))
    return ratios


def compare_rankings(options):
    """Prints the recall in each scenario, and the minimum and the mean of the ratios to the best baseline."""
    all_names = dict.fromkeys([*TIMED_DATASETS, *UNTIMED_DATASETS])
    names = options.datasets or all_names
    if unknown_names := sorted(set(names) - set(all_names)):
        raise SystemExit(f"--datasets must be among {', '.join(all_names)}, got {', '.join(unknown_names)}")
    reports = {"replay": (_report_replays, TIMED_DATASETS), "nodes": (_report_splits, UNTIMED_DATASETS)}
    ratios = {}
    with open_serving() as serving:
        retrainer = Retrainer(serving, parse_recipe({}))
        for kind, (report, datasets) in reports.items():
            selected = {name: prepare for name, prepare in datasets.items() if name in names}
            if selected and options.scenarios in (None, kind):
                ratios |= report(selected, options.seeds or 3, retrainer, options)
    print_header("Ratios to the best baseline", "scenario", "minimum", "mean")
    for name, values in ratios.items():
        print_row(name, f"{min(values):.2f}x", f"{fmean(values):.2f}x")
