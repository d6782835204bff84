from nodekin_cli.output import format_baseline_verdict, format_evaluation, format_score_table
from nodekin_models.evaluation.result import EvaluationResult, ReplaySummary, Score

SCENARIOS = {
    "unseen [b]user[/b]": {"model": {"recall": Score(0.5, 0.01)}, "EASE": {"recall": Score(0.75, 0)}},
    "new items": {
        "model": {"recall": Score(0.25, 0), "new_shown": Score(0.1, 0), "new_wanted": Score(0.2, 0)}
    },
}


def test_score_tables_are_aligned_plain_text():
    assert format_score_table(SCENARIOS, "recall", with_std=True).splitlines() == [
        "                    model         EASE",
        "unseen [b]user[/b]  0.500 ±0.010  0.750 ±0.000",
        "new items           0.250 ±0.000  -",
    ]
    assert format_score_table(SCENARIOS, "new_shown", with_std=False).splitlines() == [
        "           model  EASE  ground truth",
        "new items  0.100  -     0.200",
    ]
    assert format_score_table(SCENARIOS, "ndcg", with_std=False) == ""


def test_the_summary_names_each_scenario_in_which_a_baseline_scores_highest():
    expected = "The model loses to EASE for unseen [b]user[/b]: Recall@20 0.500 against 0.750."
    assert format_baseline_verdict(SCENARIOS, 20) == expected


def test_a_replay_has_a_separate_cutoff_and_the_embedding_is_not_a_baseline():
    scores = {"model": {"recall": Score(0.5, 0)}, "embedding only": {"recall": Score(0.75, 0)}}
    replay = ReplaySummary("by time", 10, ["replay"])
    result = EvaluationResult(
        "id", {}, "by nodes", 20, 1, {"known": scores, "replay": scores}, replay, ["A note."]
    )
    lines = format_evaluation(result).splitlines()
    assert [line for line in lines if line.startswith(("Protocol", "Recall"))] == [
        *("Protocol: by nodes.", "Recall@20", "Protocol: by time.", "Recall@10")
    ]
    assert lines[-2:] == ["The model matches or exceeds every baseline.", "A note."]
