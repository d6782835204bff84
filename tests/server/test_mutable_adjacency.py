"""Compares `MutableAdjacency` with a dictionary of links, and with a full build of that dictionary."""

import sys
import threading

import numpy as np
import pytest

from nodekin_graph.adjacency import Links, build_stored_adjacency, get_links
from nodekin_server.mutable_graph.adjacency import MutableAdjacency

NODE_COUNT = 300


def to_links(weight_by_link):
    columns = np.array(list(weight_by_link), np.int64).reshape(-1, 3).T.copy()
    weights = np.array(list(weight_by_link.values()), np.float32)
    return Links(columns[0], columns[1], columns[2].astype(np.uint8), weights)


def generate_links(rng, link_count):
    """Returns random links. Half of them belong to node 0, so that a large batch has duplicates."""
    nodes = rng.integers(0, NODE_COUNT, link_count) * (rng.random(link_count) < 0.5)
    slots = rng.integers(0, 2, link_count, np.uint8)
    return Links(nodes, rng.integers(0, NODE_COUNT, link_count), slots, rng.random(link_count, np.float32))


def list_keys(links):
    return list(zip(*(column.tolist() for column in links[:3])))


@pytest.mark.parametrize("distinct_hash_count", [2**63, 40], ids=["distinct hashes", "colliding hashes"])
@pytest.mark.parametrize("seed", range(3))
def test_batches_equal_one_link_at_a_time(seed, distinct_hash_count):
    rng, nodes = np.random.default_rng(seed), np.arange(NODE_COUNT)
    hashes = rng.integers(0, distinct_hash_count, NODE_COUNT, np.uint64)
    expected = dict.fromkeys(list_keys(generate_links(rng, 100 * seed)), 1.0)
    mutable_adjacency = MutableAdjacency(build_stored_adjacency(to_links(expected), hashes), NODE_COUNT)
    for link_count in rng.choice([0, 1, 2, 16, 17, 200, 3000], 80):
        links, expected_mask = generate_links(rng, link_count), []
        if rng.random() < 0.5:
            mask = mutable_adjacency.set_links(links, hashes)
            for key, weight in zip(list_keys(links), links.weights.tolist()):
                expected_mask.append(key not in expected)
                expected[key] = weight
        else:
            candidates = Links.concatenate([links, to_links(expected)])
            links = candidates.select(rng.integers(0, len(candidates.destinations) or 1, link_count))
            mask = mutable_adjacency.remove_links(links, hashes)
            expected_mask = [expected.pop(key, None) is not None for key in list_keys(links)]
        assert mask.tolist() == expected_mask
        actual = get_links(mutable_adjacency.adjacency, nodes)
        assert sorted(zip(list_keys(actual), actual.weights.tolist())) == sorted(expected.items())
        # The order of neighbors with equal hashes is unspecified.
        rebuilt_links = get_links(build_stored_adjacency(to_links(expected), hashes), nodes)
        np.testing.assert_array_equal(hashes[actual.neighbors], hashes[rebuilt_links.neighbors])
        np.testing.assert_array_equal(actual.slots, rebuilt_links.slots)


def test_a_bulk_removal_from_a_hub_releases_the_gil():
    """With this switch interval, the observer runs only while the main thread has released the GIL."""
    leaf_count = 1_000_000
    hashes = np.random.default_rng(0).integers(0, 2**63, leaf_count, np.uint64)
    links = Links.create_unweighted(np.zeros(leaf_count, np.int64), np.arange(leaf_count))
    mutable_adjacency = MutableAdjacency(build_stored_adjacency(to_links({}), hashes), leaf_count)
    mutable_adjacency.remove_links(links, hashes)  # This compiles the kernel, which also releases the GIL.
    assert mutable_adjacency.set_links(links, hashes).all()
    observed_lengths, start_event = [], threading.Event()
    observer = threading.Thread(
        target=lambda: start_event.wait() and observed_lengths.append(mutable_adjacency.adjacency.lengths[0])
    )
    switch_interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        observer.start()
        start_event.set()
        is_removed = mutable_adjacency.remove_links(links, hashes)
    finally:
        sys.setswitchinterval(switch_interval)
    observer.join()
    assert is_removed.all()
    assert (observed_lengths, mutable_adjacency.adjacency.lengths[0]) == ([leaf_count], 0)
