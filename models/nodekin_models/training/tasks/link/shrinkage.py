"""Selects `Spectrum.shrinkage` by the teacher's NDCG on the validation nodes, without training a network.

On a small or sparse graph the components with small singular values are mostly noise. On a large or clustered
graph they carry most of the information.
"""

import numpy as np

from nodekin_graph.adjacency import Links
from nodekin_graph.arrays import IndexArray
from nodekin_models.config import Recipe
from nodekin_models.data.splits import Scenario
from nodekin_models.data.svd import DEFAULT_SHRINKAGE, SHRINKAGE_POWERS, Spectrum
from nodekin_models.data.targets import select_distinct_neighbors, split_neighbors
from nodekin_models.metrics.ranking import ScoreFunction, compute_ranking_metrics
from nodekin_models.training.tasks.link.prediction_task import PredictionTask

MAX_CANDIDATE_COUNT = 10_000  # only the candidates with the highest degrees are ranked, to bound the cost
MAX_QUERY_COUNT = 300
MAX_INPUT_FRACTION = 0.9
MIN_RELATIVE_GAIN = 0.005  # in NDCG, for a value to replace DEFAULT_SHRINKAGE


def select_shrinkage(spectrum: Spectrum, scenario: Scenario, recipe: Recipe) -> float:
    """Returns the best shrinkage for the query nodes of `scenario`. `spectrum` is that of its split."""
    scenario = _build_selection_scenario(scenario, np.random.default_rng([recipe.seed, 3]))
    scores = {
        shrinkage: _compute_teacher_ndcg(spectrum._replace(shrinkage=shrinkage), scenario, recipe)
        for shrinkage in SHRINKAGE_POWERS
    }
    best_shrinkage = max(scores, key=scores.__getitem__)
    is_better = scores[best_shrinkage] > (1 + MIN_RELATIVE_GAIN) * scores[DEFAULT_SHRINKAGE]
    return best_shrinkage if is_better else DEFAULT_SHRINKAGE


def _build_selection_scenario(scenario: Scenario, rng: np.random.Generator) -> Scenario:
    """Returns a scenario of bounded size in which each query has a random fraction of its edges as input.

    A few input edges would always favor a higher shrinkage than suits a stored node.
    """
    query_nodes, slot = scenario.query_nodes[:MAX_QUERY_COUNT], scenario.split.channel.slot
    links = Links.concatenate([scenario.context, scenario.ground_truth])
    links = links.select(np.argsort(links.destinations, kind="stable"))
    links = links.select(links.destinations < len(query_nodes))
    degrees = np.bincount(select_distinct_neighbors(links, slot).destinations, minlength=len(query_nodes))
    input_counts = (degrees * rng.uniform(0, MAX_INPUT_FRACTION, len(degrees))).astype(np.int64).clip(min=1)
    context, ground_truth = split_neighbors(links, slot, input_counts, rng)
    candidates = np.flatnonzero(scenario.candidate_mask)
    sorted_candidates = candidates[np.argsort(-scenario.split.adjacency.lengths[candidates], kind="stable")]
    candidate_mask = scenario.candidate_mask.copy()
    candidate_mask[sorted_candidates[MAX_CANDIDATE_COUNT:]] = False
    return scenario._replace(
        query_nodes=query_nodes, context=context, ground_truth=ground_truth, candidate_mask=candidate_mask
    )


def _compute_teacher_ndcg(spectrum: Spectrum, scenario: Scenario, recipe: Recipe) -> float:
    task = PredictionTask(scenario.split, scenario.split.channel, spectrum, recipe)
    teacher = task.teacher
    assert teacher

    def create_score_function(_: Scenario, candidates: IndexArray) -> ScoreFunction:
        scales = np.ones(len(candidates), np.float32)
        if task.target_rates is not None:
            scales *= np.sqrt(task.target_rates[candidates])
        scores = teacher.compute_scores(scenario.context, len(scenario.query_nodes), candidates, scales)
        return lambda start, stop: scores[start:stop]

    return compute_ranking_metrics(scenario, create_score_function).ndcg
