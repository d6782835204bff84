"""Random event tables, and temporal models with random weights."""

import functools

import msgspec
import numpy as np
import pytest

from nodekin_export import save_model
from nodekin_tables.config import EdgeTable, NodeTable, Tables
from nodekin_tables.loader import load_graph
from tests.devices.conftest import device  # noqa: F401
from tests.support.fixtures import ModelFixture, create_random_network, write_csv

START = 1_700_000_000  # at this magnitude, float32 cannot resolve one second
PEOPLE = [f"p{index}" for index in range(12)]
RECIPE = {
    "layers": 1,
    "spectral_rank": 0,
    "max_neighbors": 0,
    "encoding": ("signature",),
    "history": 4,
    "memory": 6,
}


def generate_random_events(event_count=120, seed=0):
    """Returns distinct (source, target, time, size) rows, sorted by time, with ties and self-edges."""
    rng = np.random.default_rng(seed)
    event_by_key = {}
    for time in np.sort(rng.integers(event_count // 2, size=event_count)).tolist():
        endpoints = rng.choice(PEOPLE, 2).tolist()
        event_by_key.setdefault(
            (*sorted(endpoints), time), (*endpoints, START + time / 2, int(rng.integers(9)))
        )
    return list(event_by_key.values())


def write_event_tables(directory, events, ages=None):
    """Writes the node and event files, and returns their `Tables`. `ages` overrides features by id."""
    directory.mkdir(exist_ok=True)
    default_ages = {node_id: 20 + len(node_id) * int(node_id[1:]) for node_id in PEOPLE}
    nodes = write_csv(directory / "people.csv", "id,age", (default_ages | (ages or {})).items())
    edges = write_csv(directory / "events.csv", "from,to,when,size", events)
    return Tables((NodeTable(nodes),), (EdgeTable(edges),), time="when", event_features=("size",))


@pytest.fixture(scope="session")
def get_temporal_fixture(tmp_path_factory):
    """A function that returns a cached `ModelFixture` of a temporal model with random weights."""

    @functools.cache
    def create_fixture(model, features=("size",), window=4.0):
        directory = tmp_path_factory.mktemp(model)
        tables = write_event_tables(directory, generate_random_events())
        tables = msgspec.structs.replace(tables, event_features=features)
        graph = load_graph(tables, temporal=True)
        network, manifest, assets = create_random_network(
            graph, model=model, window=window, windows=3, **RECIPE
        )
        return ModelFixture(
            tables, graph, network, save_model(network, manifest, assets, directory / "model")
        )

    return create_fixture
