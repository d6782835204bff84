import functools
import gc
import os
import shutil
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hypothesis import settings

from nodekin import Client
from nodekin_api import LocalClient
from nodekin_models.layers import LAYERS
from nodekin_models.recipe import TRANSFORMER_MODELS
from nodekin_server.rpc.server import Settings, run_server
from nodekin_server.store.maintenance import build_store
from tests.support.fixtures import (
    DATA,
    ModelFixture,
    generate_plain_graph,
    generate_shop_rows,
    write_plain_tables,
    write_shop_tables,
)
from tests.support.services import run_postgres

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")
torch.set_num_threads(1)
gc.set_threshold(100_000)  # the threshold that the command sets
os.environ["OMP_NUM_THREADS"] = (
    "1"  # also for subprocesses: with parallel test workers, extra threads busy-wait
)


# The PyG reference has only full attention. The other fixtures are compared with a full build.
RECIPES = {
    ("plain", "gps"): {"attention": "full"},
    ("plain", "graphormer"): {"attention": "full"},
    ("shop", "gps"): {"attention": "linear", "local": "gatv2", "set_size": 12, "encoding": ("random-walk",)},
    ("shop", "graphormer"): {"attention": "coarse", "set_size": 9, "hops": 3, "encoding": ("laplacian",)},
    ("directed", "gps"): {"local": "gcn", "set_size": 8, "encoding": ("random-walk",)},
}


@pytest.fixture(scope="session")
def get_fixture(tmp_path_factory):
    """Returns the ModelFixture of a graph and a model. Test workers share the exported models."""
    root = tmp_path_factory.getbasetemp()
    root = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "model-fixtures"

    @functools.cache
    def create_fixture(graph_name, model, seed):
        directory = root / f"{graph_name}-{model}-{seed}"
        directory.mkdir(parents=True, exist_ok=True)
        table_directory = tmp_path_factory.mktemp("tables")
        recipe = {"model": model, "seed": seed} | RECIPES.get((graph_name, model), {})
        if graph_name == "shop":
            tables = write_shop_tables(table_directory, generate_shop_rows())
            recipe |= {"max_neighbors": 4}
        elif graph_name == "directed":
            tables = write_plain_tables(table_directory, *generate_plain_graph(), directed=True)
            recipe |= {"max_neighbors": 4, "layers": 3}
        else:
            tables = write_plain_tables(table_directory, *generate_plain_graph())
        with FileLock(directory / "lock"):
            return ModelFixture.create(directory, tables, **recipe)

    return lambda graph_name, model="sage", seed=0: create_fixture(graph_name, model, seed)


@pytest.fixture(scope="session", params=LAYERS)
def model_name(request):
    return request.param


@pytest.fixture(scope="session", params=[name for name in LAYERS if name not in TRANSFORMER_MODELS])
def local_model_name(request):
    return request.param


@contextmanager
def serve_and_connect(directory, **options):
    """Serves a store or a model in this process, and yields a client of it."""
    with run_server(directory, Settings(**options)) as server, Client(server.address) as client:
        yield client


@pytest.fixture
def open_client():
    """The context manager that takes a directory and yields a client of it."""
    return serve_and_connect


def pytest_generate_tests(metafunc):
    """Runs the tests that are marked `each_client` with both `Client` and `LocalClient`.

    A test that already runs for each model uses only `Client`, because no client depends on the model.
    """
    is_per_model = {"model_name", "local_model_name"} & set(metafunc.fixturenames)
    is_marked = metafunc.definition.get_closest_marker("each_client")
    if is_marked and "open_client" in metafunc.fixturenames and not is_per_model:
        metafunc.parametrize("open_client", [serve_and_connect, LocalClient], ids=["grpc", "local"])


@pytest.fixture
def serve(tmp_path, open_client):
    """Builds a store of a fixture's model, on its tables or on others, and returns a client of it."""
    with ExitStack() as stack:

        def start_server(fixture, tables=None, **options):
            store = tmp_path / f"store-{len(list(tmp_path.glob('store-*')))}"
            build_store(store, fixture.model, fixture.load(tables) if tables else fixture.graph)
            return stack.enter_context(open_client(store, **options))

        yield start_server


@pytest.fixture
def unpack_release(tmp_path):
    """Unpacks the models and stores that a released commit wrote, and returns their directory."""

    def unpack_archive(commit):
        shutil.unpack_archive(Path(__file__).parent / "released" / f"{commit}.tar.xz", tmp_path / commit)
        return tmp_path / commit

    return unpack_archive


@pytest.fixture
def data():
    if not DATA.is_dir():
        pytest.skip("set NODEKIN_DATA to the directory of the public data sets")
    return DATA


def pytest_collection_modifyitems(items):
    """Schedules the slowest files first, to balance the load across test workers.

    While the docs' examples compile most of numba's kernels, the other workers take files that need few.
    """
    slowest_files = (
        "docs install save pyg state_machine writes durability models commands temporal ray replicas"
    )
    priorities = {f"test_{name}.py": index for index, name in enumerate(slowest_files.split())}
    items.sort(key=lambda item: priorities.get(item.path.name, len(priorities)))


@pytest.fixture(scope="session")
def postgres():
    with run_postgres() as server:
        yield server


@pytest.fixture
def store(get_fixture, tmp_path):
    build_store(tmp_path / "store", get_fixture("shop").model, get_fixture("shop").graph)
    return tmp_path / "store"
