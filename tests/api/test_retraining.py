"""`train --store`: the warm start, and the comparison with the serving model."""

import logging
import shutil

import msgspec
import numpy as np
import pandas
import pytest
import torch

import nodekin_api as api
from nodekin import Ref
from nodekin_api.retraining import plan_retraining
from nodekin_graph.ids import pack_ids
from nodekin_graph.model.comparison import check_candidate, check_comparison
from nodekin_graph.model.directory import Model
from nodekin_graph.model.manifest import Comparison
from nodekin_models import retraining
from nodekin_models.data.holdout import select_holdout
from nodekin_models.network import Network
from nodekin_models.training.trainer import CPU
from nodekin_models.training.warm_start import get_from_scratch_reason
from tests.support.cli_runner import run_cli_checked
from tests.support.synthetic_graphs import write_planted_shop

SERVING_TIME = 800_000
NEW_USERS = [f"u{user}" for user in range(370, 400)]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A directory with a store of all purchases. Its model was trained without the last 20% and NEW_USERS."""
    write_planted_shop(directory := tmp_path_factory.mktemp("retraining"))
    purchases = pandas.read_csv(directory / "bought.csv")
    early_purchases = purchases[(purchases["when"] <= SERVING_TIME) & ~purchases["user"].isin(NEW_USERS)]
    options = {"nodes": {"item": directory / "items.csv"}, "time": "when"}
    recipe = {"dim": 16, "layers": 1, "epochs": 2, "compare": False}
    api.train(
        edges={("user", "item"): early_purchases}, **options, **recipe, output_directory=directory / "model"
    )
    api.build_store(
        directory / "model",
        edges={("user", "item"): purchases},
        **options,
        output_directory=directory / "store",
    )
    return directory


def retrain_store(store_directory, **settings):
    """Returns the plan and the model of `train --store`, without the slow export."""
    with plan_retraining(store_directory, settings, from_scratch=False) as plan:
        outcome = retraining.retrain_model(*plan, lambda _: None, None, CPU)
        return plan, outcome.bundle


def get_user_vectors(assets, graph, user_ids):
    types = np.full(len(user_ids), graph.schema.get_type_index("user"), np.uint8)
    vectors = np.zeros((len(user_ids), assets.known.vectors.shape[1]), np.float32)
    assets.known.copy_vectors(graph.ids.compute_hashes(pack_ids(user_ids), types), vectors)
    return vectors


def replace_manifest_fields(model, **fields):
    return Model(model.directory, msgspec.structs.replace(model.manifest, **fields))


def test_a_warm_start_is_compared_on_held_out_events_and_then_trained_on_them(
    directory, tmp_path, monkeypatch
):
    latest_times, original_train = [], retraining.train

    def record_training_call(graph, *arguments, **options):
        latest_times.append(graph.events.times[-1])
        return original_train(graph, *arguments, **options)

    monkeypatch.setattr(retraining, "train", record_training_call)
    result = api.train(store=directory / "store", output_directory=tmp_path)
    serving_model, candidate_model = Model.open(directory / "model"), Model.open(tmp_path)
    comparison = candidate_model.manifest.comparison
    assert (result.is_warm_start, result.epoch_count, result.is_clearly_worse) == (True, 1, False)
    assert comparison == result.serving_comparison
    assert comparison.is_held_out
    assert comparison.candidate_score > 0.95 * comparison.serving_score > 0.5
    times = pandas.read_csv(directory / "bought.csv")["when"]
    assert (
        SERVING_TIME
        < latest_times[0]
        < latest_times[1]
        == candidate_model.manifest.latest_event_time
        == times.max()
    )
    assert f"latest {(times > latest_times[0]).sum():,} events" in comparison.ground_truth
    assert candidate_model.manifest.encoders == serving_model.manifest.encoders
    assert candidate_model.manifest.recipe == serving_model.manifest.recipe
    assert "not clearly worse" in check_candidate(candidate_model, serving_model.id).description
    assert check_candidate(candidate_model, "other").description.endswith(
        f"with another model, {serving_model.id}"
    )
    assert check_candidate(serving_model, candidate_model.id).description.startswith("no comparison")


def test_a_warm_start_keeps_the_weights_and_adds_vectors_only_for_existing_nodes(directory, tmp_path):
    shutil.copytree(directory / "store", tmp_path / "store")
    with api.LocalClient(tmp_path / "store") as client:
        client.delete([Ref("u0", "user"), Ref("u1", "user")])
        client.add_edges([("u1", f"i{10 * rank + 5}") for rank in range(8)], ("user", "item"))
    plan, (network, _, assets) = retrain_store(tmp_path / "store", epochs=0)
    serving_model = Model.open(directory / "model")
    torch.testing.assert_close(network.state_dict(), Network.load(serving_model).state_dict(), rtol=0, atol=0)
    old_users = [f"u{user}" for user in range(2, 12)]
    old_vectors = get_user_vectors(serving_model.assets, plan.graph, old_users)
    np.testing.assert_array_equal(get_user_vectors(assets, plan.graph, old_users), old_vectors)
    assert not get_user_vectors(assets, plan.graph, ["u0"]).any()
    # User n is in group n % 10, but u1 was created again in group 5.
    new_vectors = get_user_vectors(assets, plan.graph, ["u1", *NEW_USERS])
    nearest_groups = (
        (new_vectors @ old_vectors.T / np.linalg.norm(old_vectors, axis=1)).argmax(axis=1) + 2
    ) % 10
    assert nearest_groups.tolist() == [5, *list(range(10)) * 3]


def test_a_changed_architecture_trains_from_scratch_and_a_worse_model_is_reported(directory):
    output = run_cli_checked(
        "train --store store --spectral-rank 0 --dim 1 --epochs 0 --out worse", directory
    )
    assert "training from scratch: `dim` changed from 16 to 1" in output
    assert "will reject this model" in output
    candidate_check = check_candidate(Model.open(directory / "worse"), Model.open(directory / "model").id)
    assert candidate_check.is_clearly_worse
    assert candidate_check.description in output


def test_training_from_scratch_inherits_the_epoch_count(directory):
    with plan_retraining(directory / "store", {}, from_scratch=True) as plan:
        assert (plan.is_warm_start, plan.recipe.epochs) == (False, 2)


def test_a_model_without_a_recipe_is_neither_warm_started_nor_compared(directory):
    with plan_retraining(directory / "store", {"epochs": 0}, from_scratch=False) as (
        graph,
        recipe,
        serving_model,
        _,
    ):
        imported_model = replace_manifest_fields(serving_model, recipe={})
        assert "imported" in get_from_scratch_reason(imported_model, recipe, graph, recipe)
        assert "only 0 of" in get_from_scratch_reason(
            serving_model.without_node_vectors(), recipe, graph, recipe
        )
        manifest = retraining.retrain_model(
            graph, recipe, imported_model, False, lambda _: None, None, CPU
        ).bundle.manifest
    candidate_check = check_candidate(Model(directory, manifest), serving_model.id)
    assert not candidate_check.is_clearly_worse
    assert candidate_check.description.endswith("its training data is unknown")


def test_a_holdout_has_no_example_that_the_serving_model_was_trained_on(directory):
    with plan_retraining(directory / "store", {}, from_scratch=False) as (graph, _, serving_model, _):
        time_holdout = select_holdout(
            graph, replace_manifest_fields(serving_model, latest_event_time=990_000), None
        )
        assert (
            time_holdout.examples.times.min()
            > time_holdout.training_graph.events.times.max()
            > 990_000 - 1000
        )
        assert time_holdout.examples.times.min() > 990_000

        node_holdout = select_holdout(
            graph, replace_manifest_fields(serving_model, latest_event_time=None), None
        )
        assert set(graph.ids.get_ids(node_holdout.examples.sources)) == set(NEW_USERS)
        assert not node_holdout.training_graph.get_linked_mask()[node_holdout.examples.sources].any()

        seen_graph = node_holdout.training_graph
        in_sample_holdout = select_holdout(
            seen_graph, replace_manifest_fields(serving_model, latest_event_time=10**6), None
        )
        assert in_sample_holdout.training_graph is None
        assert in_sample_holdout.description.startswith("training data")


@pytest.mark.parametrize(
    ("candidate_score", "standard_error", "is_held_out", "is_clearly_worse"),
    [
        (0.112, 0.01, True, True),
        (0.112, 0.03, True, False),  # within the sampling noise
        (0.152, 0.0001, True, False),  # significant, but small
        (0.112, 0.01, False, False),
        (0.02, 0.01, False, True),
        (0.06, 0.015, False, True),  # a significant loss of more than half
        (0.06, 0.06, False, False),
    ],
)
def test_the_regression_threshold_tolerates_sampling_noise(
    candidate_score, standard_error, is_held_out, is_clearly_worse
):
    scores = {"candidate_score": candidate_score, "serving_score": 0.154, "standard_error": standard_error}
    comparison = Comparison(
        serving_model_id="a",
        metric="recall",
        query_count=100,
        ground_truth="",
        is_held_out=is_held_out,
        **scores,
    )
    assert check_comparison(comparison).is_clearly_worse == is_clearly_worse


@pytest.mark.parametrize(
    ("commit", "name", "expected_message"),
    [
        ("93cbed5", "sage", "training from scratch: the store's model has no `architecture.steps`"),
        *(("1d15d0c", name, "warm start") for name in ("sage", "gps", "tgn")),
    ],
)
def test_a_released_store_is_retrained_and_compared(unpack_release, caplog, commit, name, expected_message):
    with caplog.at_level(logging.INFO, "nodekin_api"):
        plan, bundle = retrain_store(unpack_release(commit) / f"{name}-store")
    assert expected_message in caplog.text
    assert bundle.manifest.comparison.serving_model_id == plan.serving_model.id
    assert not check_comparison(bundle.manifest.comparison).is_clearly_worse
