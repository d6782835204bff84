"""The recall of the CPU indexes, measured against exact search."""

from contextlib import nullcontext

import numpy as np
import pytest

from nodekin_graph.similarity import METRICS
from nodekin_server.index import tuning
from nodekin_server.index.ivf import InvertedFile
from nodekin_server.index.pq import QuantizedVectors
from nodekin_server.index.search import Index
from nodekin_server.index.tuning import MAX_EXACT_NODES, TuningQueries, build_index, compute_recall
from nodekin_server.index.updater import IndexUpdater
from tests.support.index_checks import (
    FIRST_NODE,
    build_exclusions,
    check_any_k,
    check_changes,
    check_filters,
    check_k_above_the_size,
    check_recall,
    force_index_kind,
    generate_clustered_vectors,
    search_index,
)

IVF_NODE_COUNT = 25_000
NODE_COUNTS = {"exact": 500, "pq": 6000, "ivf": IVF_NODE_COUNT}


def build_tuned_index(vectors, queries, metric="dot", first_node=0):
    query_group = TuningQueries(queries, build_empty_exclusions(queries))
    return build_index(vectors, first_node, len(vectors), [query_group], metric)


def build_empty_exclusions(queries):
    return build_exclusions(np.empty((len(queries), 0), np.int64))


def build_test_index(index_kind, metric):
    embeddings = generate_clustered_vectors(FIRST_NODE + NODE_COUNTS[index_kind], 1)
    with pytest.MonkeyPatch.context() as monkeypatch:
        force_index_kind(monkeypatch, index_kind)
        index = build_tuned_index(embeddings, generate_clustered_vectors(1000, 2), metric, FIRST_NODE)
    assert index.kind == index_kind
    assert index.recall >= 0.98
    return embeddings, index


def replace_vectors(updater, embeddings, nodes, vectors):
    embeddings[nodes] = vectors
    updater.record_changes(embeddings, nodes, np.full(len(nodes), np.inf, np.float32))
    while updater.has_pending:
        updater.encode_batch(embeddings, nullcontext())


@pytest.fixture(
    scope="module",
    params=[(index_kind, metric) for index_kind in ("ivf", "pq") for metric in METRICS],
    ids="-".join,
)
def approximate_case(request):
    """Embeddings and their tuned approximate index."""
    return build_test_index(*request.param)


@pytest.mark.parametrize(
    ("k", "excluded_count"), [(1, 0), (10, 0), (100, 0), (10, 50), (10, 3000), (3000, 0)]
)
def test_recall_holds_for_any_k_and_with_the_nearest_excluded(approximate_case, k, excluded_count):
    check_any_k(*approximate_case, k, excluded_count)


def test_k_above_the_index_size_returns_every_node_once(approximate_case):
    check_k_above_the_size(*approximate_case)


def test_quantization_clips_no_vector_except_the_outliers():
    vectors = np.random.default_rng(0).standard_normal((60_000, 4), np.float32)
    inverted_file = InvertedFile.build(vectors, 0, np.empty(0, np.int64), "dot")
    codec, centered_vectors = inverted_file._index.sq, vectors - inverted_file.mean
    assert np.abs(codec.decode(codec.compute_codes(centered_vectors)) - centered_vectors).max() < 10 / 255


def test_frequently_missed_node_is_pinned(monkeypatch):
    force_index_kind(monkeypatch, "ivf")
    vectors, queries = generate_clustered_vectors(IVF_NODE_COUNT, 1), generate_clustered_vectors(1000, 2)
    vectors[:, 0], queries[:, 0] = 0, 100
    vectors[7] = vectors.mean(axis=0) + np.eye(16)[0]  # a small norm, but the top hit of every query
    index = build_tuned_index(vectors, queries)
    assert index.inverted
    assert (search_index(index, vectors, queries, 10, build_empty_exclusions(queries)).nodes[:, 0] == 7).all()


@pytest.mark.parametrize("index_kind", ["ivf", "pq"])
def test_identical_vectors_return_k_hits(monkeypatch, index_kind):
    force_index_kind(monkeypatch, index_kind)
    vectors = np.ones((NODE_COUNTS[index_kind], 4), np.float32)
    index = build_tuned_index(vectors, vectors[:4])
    hits = search_index(index, vectors, vectors[:4], 10, build_empty_exclusions(vectors[:4]))
    assert hits.counts.tolist() == [10] * 4


def test_scores_within_rounding_error_are_ties_that_need_no_retry(monkeypatch):
    force_index_kind(monkeypatch, "ivf")
    rng = np.random.default_rng(0)
    vectors = generate_clustered_vectors(IVF_NODE_COUNT, 1)
    vectors[5000:] = vectors[0] + rng.normal(0, 1e-4, (IVF_NODE_COUNT - 5000, 16))
    queries = vectors[-100:]
    index, depths, search_adaptively = (
        build_tuned_index(vectors, queries, "cosine"),
        [],
        Index._search_adaptively,
    )

    def record_depth(*arguments):
        depths.append(arguments[-1].depth)
        return search_adaptively(*arguments)

    monkeypatch.setattr(Index, "_search_adaptively", record_depth)
    hits = search_index(index, vectors, queries, 10, build_empty_exclusions(queries))
    assert (index.kind, len(depths)) == ("ivf", 1)
    assert hits.scores.min() > 1 - 1e-6


@pytest.mark.parametrize("budget_name", ["GROUND_TRUTH_SCANS", "TUNING_SCANS"])
def test_a_build_that_exceeds_its_cost_budget_is_exact(monkeypatch, budget_name):
    monkeypatch.setattr(tuning, budget_name, 1e-4)
    vectors = generate_clustered_vectors(IVF_NODE_COUNT, 1)
    index = build_tuned_index(vectors, vectors[:100])
    assert (index.kind, index.record_cost) == ("exact", None)


def test_a_build_chooses_the_cheapest_index():
    queries = generate_clustered_vectors(200, 2)
    for node_count, expected_kind in ((MAX_EXACT_NODES, "exact"), (8000, "pq"), (100_000, "ivf")):
        assert build_tuned_index(generate_clustered_vectors(node_count, 1), queries).kind == expected_kind
    # Without clusters, an inverted file must scan most of its lists.
    vectors = np.random.default_rng(0).standard_normal((IVF_NODE_COUNT, 32), np.float32)
    assert build_tuned_index(vectors, vectors[:200]).kind == "pq"


@pytest.mark.parametrize("index_kind", ["ivf", "pq"])
def test_a_replaced_vector_keeps_one_code(index_kind):
    embeddings, index = build_test_index(index_kind, "l2")
    updater, nodes = IndexUpdater(index), np.arange(FIRST_NODE, len(embeddings))
    for seed in (7, 8, 9):
        replace_vectors(updater, embeddings, nodes, generate_clustered_vectors(len(nodes), seed))
    assert index.approximate_index.entry_count == len(nodes)
    assert not updater.needs_rebuild
    assert len(index.pinned_nodes) < 700
    check_recall(embeddings, index, True, 0.985)


@pytest.mark.parametrize("index_kind", ["ivf", "pq"])
def test_vectors_from_another_distribution_are_found_and_cause_a_rebuild(index_kind):
    embeddings, index = build_test_index(index_kind, "l2")
    updater, nodes = IndexUpdater(index), np.arange(len(embeddings) // 4, len(embeddings))
    replace_vectors(updater, embeddings, nodes, embeddings[nodes] + 20)
    queries = embeddings[-100:]
    actual, expected = (
        search_index(searched_index, embeddings, queries, 10, build_empty_exclusions(queries))
        for searched_index in (index, Index(index.start, index.stop, "l2"))
    )
    assert compute_recall(actual, expected).mean() >= 0.985
    assert updater.needs_rebuild


def test_a_quantized_file_of_other_nodes_is_rejected(tmp_path):
    vectors = generate_clustered_vectors(300, 1)[:, :15]  # an odd dimension is padded
    index = QuantizedVectors.build(vectors, 0, np.empty(0, np.int64), "dot")
    index.write(tmp_path / "index")
    read_index = QuantizedVectors.read(tmp_path / "index", index.mean, "dot", range(300))
    np.testing.assert_array_equal(read_index.find_candidates(vectors, 30), index.find_candidates(vectors, 30))
    with pytest.raises(ValueError, match=r"expected .* 15, 299\) .* got .* 15, 300\)"):
        QuantizedVectors.read(tmp_path / "index", index.mean, "dot", range(299))


@pytest.mark.parametrize("allowed_fraction", [0.9, 0.5, 0.1, 0.01, 0.0002])
@pytest.mark.parametrize("correlated", [False, True])
def test_recall_holds_under_filters(approximate_case, allowed_fraction, correlated):
    check_filters(*approximate_case, allowed_fraction, correlated)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("index_kind", NODE_COUNTS)
def test_recall_holds_as_vectors_are_added_drift_and_are_replaced(index_kind, metric):
    check_changes(*build_test_index(index_kind, metric))
