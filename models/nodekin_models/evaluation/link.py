"""Evaluates link prediction on several splits, each with a model that was not trained on its test data."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from nodekin_graph.arrays import BoolArray
from nodekin_graph.errors import InputError, quote_value
from nodekin_graph.graph import Graph
from nodekin_graph.model.directory import Model
from nodekin_models.data.inputs import Inputs
from nodekin_models.data.splits import MIN_QUERY_NODES, TEST_FRACTION, GraphSplit, Scenario, Split
from nodekin_models.evaluation.comparison import run_tuned_baselines, tune_baselines
from nodekin_models.evaluation.runs import RankingRuns, RunMetrics
from nodekin_models.evaluation.serving import RERANK_BY_METHOD, Retrainer, Serving
from nodekin_models.metrics.ranking import TOP_K, compute_hit_metrics
from nodekin_models.metrics.scoring import group_by_split


def compute_store_metrics(serving: Serving, model: Model, scenarios: list[Scenario]) -> RunMetrics:
    """Returns the metrics of `model` with and without its ranker, from a store of each scenario's split."""
    metrics: RunMetrics = {}
    for split, split_scenarios in group_by_split(scenarios).items():
        with serving.open_store(model, split) as store:
            for scenario in split_scenarios:
                for method, rerank in RERANK_BY_METHOD.items():
                    top_nodes = store.recommend(scenario, TOP_K, rerank)
                    metrics[method, scenario.name] = compute_hit_metrics(scenario, top_nodes)
    return metrics


def evaluate_splits(
    full_split: GraphSplit,
    seed_count: int,
    serving: Serving,
    get_model: Callable[[Graph, int], Model],
    held_out: BoolArray | None = None,
    is_selected: Callable[[Scenario], bool] = lambda _: True,
) -> RankingRuns:
    """Runs the model and the baselines on one `Split` for each seed, in the scenarios that `is_selected`.

    `get_model` takes a split's training graph and its seed.
    """
    runs = RankingRuns(TOP_K)
    for seed in range(seed_count):
        rng = np.random.default_rng([seed, 2])
        split = Split(full_split, rng, held_out)
        scenarios, training_split = list(filter(is_selected, split.sample_scenarios())), split.training
        if not scenarios:
            continue
        model = get_model(dataclasses.replace(training_split.graph, held_out=~training_split.visible), seed)
        inputs = Inputs(
            training_split.graph, model.manifest.build_layout(model.assets), training_split.visible
        )
        # The baselines are tuned on a second split of the same kind, inside the training graph.
        tuned_results = tune_baselines(
            inputs, list(filter(is_selected, Split(training_split, rng).sample_scenarios()))
        )
        baseline_results = run_tuned_baselines(inputs, scenarios, tuned_results)
        runs.add_scenario_metrics(
            scenarios,
            compute_store_metrics(serving, model, scenarios)
            | {key: result.metrics for key, result in baseline_results.items()},
        )
    return runs


class LinkEvaluation:
    """Evaluates either the model itself or, if it has seen the graph, models retrained with its recipe.

    `protocol` states which of the two applies.
    """

    def __init__(self, model: Model, graph: Graph) -> None:
        if not any(len(edges.sources) for edges in graph.edges):
            raise InputError(
                "link evaluation requires edges, but the graph has none; "
                "add an edge table with --edges [SOURCE:TARGET=]FILE"
            )
        self._model = model
        self._full_split = GraphSplit.from_target(
            graph, np.ones(graph.count, np.bool_), model.manifest.target_relation
        )
        self._held_out = None
        self._retrains = False
        is_seen = model.get_seen_mask(graph)
        if not model.manifest.recipe:
            raise InputError(
                f"cannot evaluate the recommendations of the imported model {model.directory}: its manifest "
                "records neither its training nodes nor a recipe"
            )
        if not is_seen.any():
            self.protocol = "the model itself is evaluated, because it was trained on none of these nodes"
        elif graph.held_out is not None and graph.held_out.any() and not is_seen[graph.held_out].any():
            self._held_out = graph.held_out
            self.protocol = "the model itself is evaluated, on test nodes that it was not trained on"
        elif model.manifest.labels:
            raise InputError(
                f"this classification model was trained on {np.count_nonzero(is_seen):,} of the "
                f"{graph.count:,} nodes, and its recommendations can be evaluated only on other nodes; "
                "to evaluate its labels, pass --label COLUMN --split COLUMN"
            )
        else:
            self._retrains = True
            self.protocol = "the model was trained on these nodes, so each split retrains with its recipe"

    def run_seeds(self, seed_count: int, serving: Serving, log: Callable[[str], None]) -> RankingRuns:
        """Runs a split by nodes for each seed."""

        def get_model(training_graph: Graph, seed: int) -> Model:
            log(f"seed {seed}, split by nodes")
            if not self._retrains:
                return self._model
            return Retrainer.from_model(serving, self._model).train_model(training_graph, seed)

        full_split = self._full_split
        runs = evaluate_splits(full_split, seed_count, serving, get_model, self._held_out)
        if not runs.candidate_counts:
            query_type = full_split.graph.schema.type_names[full_split.channel.destination]
            raise InputError(
                "the graph is too small to evaluate: it needs at least "
                f"{math.ceil(MIN_QUERY_NODES / TEST_FRACTION)} "
                f"nodes of type {quote_value(query_type)} with 2 or more edges each, "
                "or test nodes that have edges"
            )
        return runs
