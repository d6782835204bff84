"""Checks that every index must pass, with brute-force search as the reference."""

from contextlib import nullcontext

import numpy as np
from scipy.spatial.distance import cdist

from nodekin_graph.adjacency import Links, build_request_adjacency
from nodekin_server.checkpoint import builder
from nodekin_server.index import tuning
from nodekin_server.index.search import AllowedNodes
from nodekin_server.index.updater import IndexUpdater

FIRST_NODE = 100


def force_index_kind(monkeypatch, index_kind, max_exact_nodes=0):
    """Makes a build choose `index_kind` for each type of more than `max_exact_nodes` nodes."""
    for module in (tuning, builder):
        monkeypatch.setattr(module, "MAX_EXACT_NODES", np.inf if index_kind == "exact" else max_exact_nodes)
    monkeypatch.setattr(tuning, "MIN_INVERTED_NODES", 0 if index_kind == "ivf" else np.inf)
    monkeypatch.setattr(tuning, "PQ_CODE_COST", 0 if index_kind == "pq" else np.inf)
    monkeypatch.setattr(tuning, "VECTOR_COST", np.inf)


def generate_clustered_vectors(vector_count, seed):
    """Returns vectors like trained embeddings: off-center, clustered, and with widely varying norms."""
    centers = np.random.default_rng(0).standard_normal((200, 16))
    rng = np.random.default_rng(seed)
    vectors = centers[rng.integers(0, 200, vector_count)] + 0.3 * rng.standard_normal((vector_count, 16))
    return (1 + vectors * rng.lognormal(0, 0.2, (vector_count, 1))).astype(np.float32)


def build_exclusions(nodes):
    """Returns the Adjacency that excludes row i of `nodes` for query i."""
    return build_request_adjacency(
        Links.create_unweighted(np.arange(len(nodes)).repeat(nodes.shape[1]), nodes.ravel()), len(nodes)
    )


def search_index(index, embeddings, queries, k, exclusions, mask=True):
    """Returns the hits among the index's nodes that are in `mask`."""
    allowed_nodes = AllowedNodes.from_mask((np.arange(len(embeddings)) >= index.start) & mask)
    return index.search_nodes(embeddings, queries, k, exclusions, allowed_nodes)


def compute_distances(index, queries, embeddings):
    """Returns the [queries, embeddings] distance matrix in `index.metric`, where lower is better."""
    if index.metric == "dot":
        return -queries @ embeddings.T
    return cdist(queries, embeddings, {"l2": "euclidean", "cosine": "cosine"}[index.metric])


def compute_mean_recall(hits, ground_truth):
    """Returns the fraction of hits that are in their query's row of `ground_truth`."""
    return np.mean([np.isin(nodes, expected) for nodes, expected in zip(hits.nodes, ground_truth)])


def check_any_k(embeddings, index, k, excluded_count, min_recall=0.98):
    """Checks the order, uniqueness and recall of k hits when each query's best nodes are excluded."""
    queries = generate_clustered_vectors(200 if k + excluded_count < 1000 else 20, 3)
    order = FIRST_NODE + np.argsort(compute_distances(index, queries, embeddings[FIRST_NODE:]), axis=1)
    hits = search_index(index, embeddings, queries, k, build_exclusions(order[:, :excluded_count]))
    assert (hits.counts == k).all()
    assert all(
        len(set(nodes) - set(ranking[:excluded_count])) == k for nodes, ranking in zip(hits.nodes, order)
    )
    assert (np.diff(hits.scores, axis=1) <= 0).all()
    assert compute_mean_recall(hits, order[:, excluded_count : excluded_count + k]) >= min_recall


def check_k_above_the_size(embeddings, index):
    """Checks that a k above the node count returns every node that is not excluded, once."""
    hits = search_index(
        index, embeddings, generate_clustered_vectors(1, 4), 10**9, build_exclusions(np.array([[FIRST_NODE]]))
    )
    assert sorted(hits.nodes[0, : hits.counts[0]]) == list(range(FIRST_NODE + 1, len(embeddings)))


def check_recall(embeddings, index, mask, min_recall):
    """Checks the recall@10 among the nodes in `mask`."""
    queries = generate_clustered_vectors(200, 5)
    no_exclusions = build_exclusions(np.empty((200, 0), np.int64))
    mask = mask & (np.arange(len(embeddings)) >= FIRST_NODE)
    k = min(10, mask.sum())
    ground_truth = np.argpartition(
        np.where(mask, compute_distances(index, queries, embeddings), np.inf), k, axis=1
    )[:, :k]
    hits = search_index(index, embeddings, queries, 10, no_exclusions, mask)
    assert all(len(set(nodes)) == k for nodes in hits.nodes)
    assert mask[hits.nodes].all()
    assert compute_mean_recall(hits, ground_truth) >= min_recall


def check_filters(embeddings, index, allowed_fraction, correlated, min_recall=0.98):
    """Checks the recall under a filter that is random, or `correlated` with the embeddings."""
    values = embeddings[:, 0] if correlated else np.random.default_rng(0).random(len(embeddings))
    check_recall(embeddings, index, values < np.quantile(values, allowed_fraction), min_recall)


def check_changes(embeddings, index, min_recall=0.98):
    """Checks the recall while vectors are added, drift, and are replaced by unrelated ones."""
    vectors = np.concatenate([embeddings, generate_clustered_vectors(2000, 6)])
    rng = np.random.default_rng(0)
    updater = IndexUpdater(index)
    node_count = len(embeddings) - FIRST_NODE
    updater.record_changes(
        vectors, np.arange(len(embeddings), len(vectors)), np.full(2000, np.inf, np.float32)
    )
    for step in range(12):
        is_replacement = step % 4 == 0
        changed_count = node_count // 20 if is_replacement else node_count // 2
        nodes = FIRST_NODE + rng.choice(len(vectors) - FIRST_NODE, changed_count, replace=False)
        if is_replacement:
            new_vectors = generate_clustered_vectors(changed_count, step)
        else:
            new_vectors = vectors[nodes] + rng.normal(0, 0.02, (changed_count, 16))
        distances = np.linalg.norm(new_vectors - vectors[nodes], axis=1)
        vectors[nodes] = new_vectors
        updater.record_changes(vectors, nodes, distances)
        while step and updater.has_pending:
            updater.encode_batch(vectors, nullcontext())
        check_recall(vectors, index, rng.random(len(vectors)) < 0.95, min_recall)
    assert len(index.pinned_nodes) <= (512 if index.candidate_index else 2000)
