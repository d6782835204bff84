"""Decides from the comparison in a model's manifest whether it is clearly worse than the serving model."""

from typing import NamedTuple

from nodekin_graph.model.directory import Model
from nodekin_graph.model.manifest import Comparison

MIN_QUERY_COUNT = 20  # with fewer query nodes, the mean difference is far from normally distributed
CRITICAL_VALUE = 1.73  # Student's t for a one-sided test at 5%, with MIN_QUERY_COUNT query nodes
# The tolerated loss, as a fraction of the serving model's score. With enough query nodes, even the difference
# between two random seeds would be significant.
HELD_OUT_MARGIN = 0.02
# Scores on training data also reward memorization, so only a large loss is evidence of a worse model.
IN_SAMPLE_MARGIN = 0.5
# Unless a model's score adds up to this many query nodes, a few chance hits would decide the test.
MIN_TOTAL_SCORE = 5


class CandidateCheck(NamedTuple):
    """The result of `check_candidate`."""

    is_clearly_worse: bool
    description: str  # one line with both scores, or with the reason that there is no comparison


def check_candidate(candidate: Model, serving_model_id: str) -> CandidateCheck:
    """Tests `candidate` against the model `serving_model_id`. Without a comparison, it is not worse."""
    comparison = candidate.manifest.comparison
    if comparison is None:
        reason = candidate.manifest.no_comparison_reason or "only `train --store` records one"
    elif comparison.serving_model_id != serving_model_id:
        reason = f"model {candidate.id} was compared with another model, {comparison.serving_model_id}"
    else:
        return check_comparison(comparison)
    return CandidateCheck(False, f"no comparison with the serving model {serving_model_id}: {reason}")


def is_conclusive(comparison: Comparison) -> bool:
    """Returns whether the candidate is significantly worse, or significantly within IN_SAMPLE_MARGIN."""
    lower_bound = comparison.candidate_score - CRITICAL_VALUE * comparison.standard_error
    is_clearly_usable = lower_bound > (1 - IN_SAMPLE_MARGIN) * comparison.serving_score
    return _is_clearly_worse(comparison) or (_has_enough_hits(comparison) and is_clearly_usable)


def check_comparison(comparison: Comparison) -> CandidateCheck:
    """Tests whether the candidate's loss is significant, by a one-sided t-test, and exceeds the margin."""
    is_clearly_worse = _is_clearly_worse(comparison)
    if is_conclusive(comparison):
        verdict = f"the candidate is {'' if is_clearly_worse else 'not '}clearly worse than"
    else:
        verdict = "there is insufficient evidence to compare the candidate with"
    difference = comparison.candidate_score - comparison.serving_score
    return CandidateCheck(
        is_clearly_worse,
        f"{verdict} the serving model "
        f"{comparison.serving_model_id}: {comparison.metric} {comparison.candidate_score:.3f} against "
        f"{comparison.serving_score:.3f} (difference {difference:+.3f}, standard error "
        f"{comparison.standard_error:.3f}) for {comparison.query_count:,} query nodes, on "
        f"{comparison.ground_truth}",
    )


def _is_clearly_worse(comparison: Comparison) -> bool:
    margin = HELD_OUT_MARGIN if comparison.is_held_out else IN_SAMPLE_MARGIN
    upper_bound = comparison.candidate_score + CRITICAL_VALUE * comparison.standard_error
    return (
        _has_enough_hits(comparison)
        and upper_bound < (1 - HELD_OUT_MARGIN) * comparison.serving_score
        and comparison.candidate_score < (1 - margin) * comparison.serving_score
    )


def _has_enough_hits(comparison: Comparison) -> bool:
    best_score = max(comparison.candidate_score, comparison.serving_score)
    return best_score * comparison.query_count >= MIN_TOTAL_SCORE
