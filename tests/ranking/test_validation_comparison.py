"""The comparison with the baselines at the end of training, on the planted log of test_ranker.py."""

import pytest

from nodekin_api import train
from nodekin_api.table_arguments import resolve_tables
from nodekin_api.temporary_store import open_serving
from nodekin_models.evaluation import validation
from nodekin_models.evaluation.link import compute_store_metrics
from nodekin_models.evaluation.result import EMBEDDING_METHOD, MODEL_METHOD, select_baseline_recalls
from nodekin_models.evaluation.windows import FIRST_INTERACTIONS, WITH_REPEATS
from nodekin_models.recipe import parse_recipe
from nodekin_models.training import trainer
from nodekin_models.training.tasks.link.task import LinkTask
from tests.ranking.test_ranker import LOG, OPTIONS, load_graph, to_tables


def train_and_compare(graph, options):
    comparison = validation.ValidationComparison()
    outcome = trainer.train(graph, parse_recipe(options), on_validation=comparison.score_model)
    has_ranker = outcome.ranker.manifest is not None
    return outcome, comparison.build_result("id", outcome.validation_result.ranking, has_ranker)


def test_train_reports_both_stages_and_a_replay_without_changing_the_model(tmp_path):
    options = to_tables(LOG[:6000]) | OPTIONS
    result = train(**options, output_directory=tmp_path / "compared")
    evaluation = result.validation_evaluation
    assert [section.k for section in evaluation.list_sections()] == [20, 10]
    assert evaluation.replay.scenario_names == [FIRST_INTERACTIONS, WITH_REPEATS]
    assert "Only validation nodes are queried" in evaluation.replay.protocol
    for scores in evaluation.scenarios.values():
        assert list(scores)[:2] == [MODEL_METHOD, EMBEDDING_METHOD]
    scores = evaluation.scenarios[WITH_REPEATS]
    baseline_recalls = select_baseline_recalls(scores)
    assert set(baseline_recalls) == {"trending", "item-kNN", "EASE", "recency EASE", "own history"}
    assert scores[MODEL_METHOD]["recall"].mean > scores[EMBEDDING_METHOD]["recall"].mean > 0
    assert scores[MODEL_METHOD]["recall"].mean > baseline_recalls["EASE"] > 0
    plain_result = train(**options, compare=False, output_directory=tmp_path / "plain")
    assert (plain_result.model_id, plain_result.validation_evaluation) == (result.model_id, None)


def test_the_scores_equal_those_of_a_store(monkeypatch):
    monkeypatch.setattr(
        LinkTask, "finalize_training", lambda _: None
    )  # so that the scored weights are exported
    monkeypatch.setattr(validation, "MAX_REPLAY_EVENTS", 100)
    outcome, result = train_and_compare(load_graph(LOG[:6000]), OPTIONS)
    assert outcome.ranker.manifest
    assert result.replay is None
    assert "at most 100 events, and the graph has 6,000" in result.notes[-1]
    with open_serving() as serving:
        model, scenarios = serving.save_model(outcome.bundle), outcome.validation_result.ranking.scenarios
        served_metrics = compute_store_metrics(serving, model, scenarios)
    assert len(served_metrics) == 6
    for (method, name), metrics in served_metrics.items():
        assert result.scenarios[name][method]["ndcg"].mean == pytest.approx(metrics.ndcg, abs=2e-3)


def test_a_model_without_a_ranker_has_one_column():
    _, result = train_and_compare(load_graph(LOG[:2000]), OPTIONS | {"ranker": False})
    assert result.replay
    assert not any("ranker" in section.protocol for section in result.list_sections())
    for scores in result.scenarios.values():
        assert next(iter(scores)) == MODEL_METHOD
        assert EMBEDDING_METHOD not in scores


def test_a_temporal_model_replays_its_validation_events():
    graph = resolve_tables(None, **to_tables(LOG[:3000])).load_graph(temporal=True)
    _, result = train_and_compare(graph, {"model": "tgn", "dim": 8, "memory": 8, "epochs": 1})
    (section,) = result.list_sections()
    assert section.k == 10
    assert "trained on earlier events" in section.protocol
    scores = section.scenarios[FIRST_INTERACTIONS]
    assert scores[MODEL_METHOD]["recall"].mean > scores[EMBEDDING_METHOD]["recall"].mean
