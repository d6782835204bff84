"""The comparison of `train --store`, on events that are mostly about new items."""

import numpy as np
import pandas
import pytest
import torch

import nodekin_api as api
from nodekin_api.retraining import plan_retraining
from nodekin_graph.model.comparison import check_comparison
from nodekin_graph.model.manifest import Comparison
from nodekin_models import retraining
from nodekin_models.data.holdout import select_holdout
from nodekin_models.metrics.paired import compute_paired_scores
from nodekin_models.training.trainer import CPU
from tests.support.synthetic_graphs import write_planted_shop

LATEST_TIME = 10**6  # of the planted shop


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """A directory with two stores of one model. In their latest events, 200 users buy one new item.

    In "groups", 60 users also buy an old item of their group. In "noise", they buy one of another group.
    """
    write_planted_shop(directory := tmp_path_factory.mktemp("comparison"))
    purchases = pandas.read_csv(directory / "bought.csv")
    is_late = purchases["user"].isin([f"u{user}" for user in range(60)]) & ~purchases.duplicated("user")
    early_purchases, model_directory = purchases[~is_late], directory / "model"
    recipe = {"dim": 16, "layers": 1, "epochs": 2, "compare": False}
    api.train(
        edges={("user", "item"): early_purchases}, time="when", **recipe, output_directory=model_directory
    )
    trend = pandas.DataFrame({"user": [f"u{user}" for user in range(200, 400)], "item": "new"})
    noise = pandas.DataFrame([(f"u{user}", f"i{user + 105}") for user in range(60)], columns=["user", "item"])
    for name, late_purchases in {"groups": purchases[is_late], "noise": noise}.items():
        events = pandas.concat(
            [early_purchases, pandas.concat([late_purchases, trend]).assign(when=LATEST_TIME)]
        )
        api.build_store(model_directory, edges={("user", "item"): events}, output_directory=directory / name)
    return directory


def compare_warm_start(store_directory, **settings):
    with plan_retraining(store_directory, settings, from_scratch=False) as plan:
        return retraining.retrain_model(*plan, lambda _: None, None, CPU).bundle.manifest.comparison


def test_an_item_without_a_training_edge_is_not_ground_truth(stores):
    with plan_retraining(stores / "groups", {}, from_scratch=False) as (graph, _, serving_model, _):
        holdout = select_holdout(graph, serving_model, None)
        assert "latest 260 events" in holdout.description
        assert holdout.query_count == 60
        assert "new" not in graph.ids.get_ids(holdout.examples.targets)


@pytest.mark.parametrize(("store_name", "is_held_out"), [("groups", True), ("noise", False)])
def test_a_default_warm_start_is_accepted(stores, store_name, is_held_out):
    comparison = compare_warm_start(stores / store_name)
    assert check_comparison(comparison).description.startswith("the candidate is not clearly worse")
    assert comparison.is_held_out == is_held_out
    assert ("held-out data gave insufficient evidence" in comparison.ground_truth) != is_held_out


@pytest.mark.parametrize("store_name", ["groups", "noise"])
def test_a_candidate_with_random_weights_is_rejected(stores, store_name, monkeypatch):
    original_train = retraining.train

    def train_and_randomize_weights(*arguments, **options):
        outcome, generator = original_train(*arguments, **options), torch.Generator().manual_seed(0)
        for parameter in outcome.bundle.network.parameters():
            parameter.detach().normal_(generator=generator)
        # The known vectors are learned too, and a random layer preserves much of their similarity.
        np.random.default_rng(0).shuffle(outcome.bundle.assets.known.vectors)
        return outcome

    monkeypatch.setattr(retraining, "train", train_and_randomize_weights)
    assert check_comparison(compare_warm_start(stores / store_name, epochs=0)).is_clearly_worse


def test_a_single_item_cannot_dominate_the_comparison():
    queries = np.arange(200)
    items = np.where(queries < 80, 0, queries)
    candidate_hits = ((items > 0) & (queries % 4 == 0)).astype(float)
    scores = compute_paired_scores(candidate_hits, candidate_hits + (items == 0), queries, items)
    # Item 0 has the weight of 4 query nodes instead of 80, and is a single observation.
    assert scores.candidate_score == pytest.approx(30 / 124)
    assert scores.serving_score == pytest.approx(34 / 124)
    assert scores.standard_error == pytest.approx(4 / 124, rel=0.05)


def test_distinct_items_give_the_unclustered_paired_standard_error():
    first_scores, second_scores = np.random.default_rng(0).random((2, 50))
    scores = compute_paired_scores(first_scores, second_scores, np.arange(50), np.arange(50))
    assert scores == pytest.approx(
        (first_scores.mean(), second_scores.mean(), (first_scores - second_scores).std(ddof=1) / 50**0.5)
    )


@pytest.mark.parametrize(
    ("candidate_score", "serving_score", "standard_error"),
    [(0, 0, 0), (0.01, 0.01, 0), (0, 0.03, 0.015), (0.18, 0.26, 0.15)],
)
def test_low_or_noisy_scores_are_insufficient_evidence(candidate_score, serving_score, standard_error):
    comparison = Comparison(
        serving_model_id="a",
        metric="recall",
        candidate_score=candidate_score,
        serving_score=serving_score,
        standard_error=standard_error,
        query_count=100,
        ground_truth="",
    )
    comparison_check = check_comparison(comparison)
    assert not comparison_check.is_clearly_worse
    assert comparison_check.description.startswith("there is insufficient evidence")
