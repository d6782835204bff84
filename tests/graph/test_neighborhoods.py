"""The table of model families, and what each family reports to code that is independent of families."""

from dataclasses import replace
from typing import get_args, get_type_hints

import msgspec
import numpy as np
import pytest

from nodekin_graph.device import open_cpu_embedder
from nodekin_graph.events import Events
from nodekin_graph.inference.full_graph import embed_graph
from nodekin_graph.model.directory import Model
from nodekin_graph.model.manifest import Manifest
from nodekin_graph.neighborhoods import NEIGHBORHOODS, get_neighborhood_class
from nodekin_graph.neighborhoods.attention import AttentionNeighborhood
from nodekin_graph.neighborhoods.local import LocalNeighborhood
from nodekin_graph.neighborhoods.temporal import TemporalNeighborhood
from tests.support.fixtures import create_random_network


def test_every_family_of_a_manifest_has_a_neighborhood():
    assert set(NEIGHBORHOODS) == set(get_args(get_type_hints(Manifest)["family"]))


@pytest.mark.parametrize(
    ("commit", "model_name", "expected_class", "supports_partitioning"),
    [
        ("93cbed5", "sage", LocalNeighborhood, True),
        ("1d15d0c", "sage", LocalNeighborhood, True),
        ("1d15d0c", "gps", AttentionNeighborhood, False),
        ("1d15d0c", "tgn", TemporalNeighborhood, False),
    ],
)
def test_a_released_model_selects_its_family_and_matches_no_other(
    unpack_release, commit, model_name, expected_class, supports_partitioning
):
    manifest = Model.open(unpack_release(commit) / f"{model_name}-model").manifest
    assert get_neighborhood_class(manifest) is expected_class
    assert expected_class.supports_partitioning(manifest) == supports_partitioning
    for family in NEIGHBORHOODS.keys() - {manifest.family}:
        with pytest.raises(ValueError, match=f"`family` is '{family}', but .* implies .*'{manifest.family}'"):
            get_neighborhood_class(msgspec.structs.replace(manifest, family=family))


@pytest.mark.parametrize(("encoding", "supports_partitioning"), [("degree", True), ("random-walk", False)])
def test_a_model_with_encodings_is_in_the_local_family(get_fixture, encoding, supports_partitioning):
    manifest = create_random_network(get_fixture("plain").graph, encoding=(encoding,))[1]
    assert get_neighborhood_class(manifest) is LocalNeighborhood
    assert LocalNeighborhood.supports_partitioning(manifest) == supports_partitioning


def test_a_static_model_ignores_the_events_of_a_graph(get_fixture):
    fixture = get_fixture("plain")
    embedder, graph = open_cpu_embedder(fixture.model), fixture.graph
    sources, targets, _ = graph.edges[0]
    times = np.arange(len(sources), dtype=np.float64)
    events = Events(sources, targets, np.zeros_like(sources), times, np.empty((len(times), 0), np.float32))
    np.testing.assert_array_equal(
        embed_graph(embedder, replace(graph, events=events), graph.build_adjacency())[-1],
        embed_graph(embedder, graph, graph.build_adjacency())[-1],
    )
