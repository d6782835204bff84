"""A deleted node's learned vector is unused immediately, and the next checkpoint removes it from disk."""

import shutil

import numpy as np
import pytest

from nodekin import Node, Ref
from nodekin_graph.ids import hash_ids
from nodekin_graph.model.directory import Model
from nodekin_server.store.maintenance import check_store
from tests.conftest import serve_and_connect
from tests.released.write_fixtures import TABLES
from tests.support.cli_runner import run_cli_checked
from tests.support.fixtures import assert_close


@pytest.fixture
def directory(unpack_release, in_process_checkpoints):
    """A directory of two trained models with known vectors, one of which also has Laplacian vectors."""
    directory = unpack_release("1d15d0c")
    run_cli_checked(
        f"train {TABLES} --weight rating --dim 8 --layers 1 --epochs 0 --no-compare --out next", directory
    )
    return directory


def uses_learned_vector(client, node_id):
    """Returns whether the id of a user changes its embedding."""
    embedding_with_id, embedding_without_id = client.embed([Node(node_id, type="user"), Node(type="user")])
    return not np.allclose(embedding_with_id, embedding_without_id, atol=1e-6)


def read_vectors(model_directory, node_id):
    """Returns the bytes of each vector that the model's files hold for a user."""
    model = Model.open(model_directory)
    type_indexes = np.array([model.manifest.schema.get_type_index("user")], np.uint8)
    hashes = hash_ids([node_id], type_indexes, model.manifest.schema.type_names)
    tables = filter(None, [model.assets.known, model.assets.basis])
    return [table.vectors[table.hashes == hashes[0]].tobytes() for table in tables]


def find_files_containing(directory, content):
    return [path for path in directory.rglob("*") if path.is_file() and content in path.read_bytes()]


@pytest.mark.parametrize("name", ["sage", "gps"])
def test_deletion_erases_the_vector_and_keeps_the_model_id(unpack_release, name):
    directory = unpack_release("1d15d0c")
    store, vectors = directory / f"{name}-store", read_vectors(directory / f"{name}-model", "u4")
    assert [any(vector) for vector in vectors] == [True] * (2 if name == "gps" else 1)
    assert all(find_files_containing(store, vector) for vector in vectors)
    with serve_and_connect(store) as client:
        model_id = client.info().model
        assert uses_learned_vector(client, "u4")
        client.delete([Ref("u4", "user")])
        assert not uses_learned_vector(client, "u4")
    with serve_and_connect(store) as client:  # The log is replayed.
        assert not uses_learned_vector(client, "u4")
        assert client.checkpoint().model == model_id
        assert not uses_learned_vector(client, "u4")
        client.delete([Ref("u6", "user")])  # The new state reuses the loaded back end.
        assert not uses_learned_vector(client, "u6")
        assert uses_learned_vector(client, "u7")
        assert_close(*client.upsert([Node("u4", type="user"), Node("never-seen", type="user")]))
    assert not any(find_files_containing(store, vector) for vector in vectors)
    assert check_store(store).repaired is None


def test_deleting_an_id_that_an_earlier_release_removed_erases_its_vector(unpack_release):
    with serve_and_connect(unpack_release("93cbed5") / "sage-store") as client:
        assert not uses_learned_vector(client, "u11")  # Its deletion is still in the log.
        assert uses_learned_vector(client, "u10")  # The checkpoint has no tombstone for it.
        assert client.delete([Ref("u10", "user")]).deleted == 0
        assert not uses_learned_vector(client, "u10")


def test_neither_a_rollout_nor_a_rollback_restores_an_erased_vector(directory):
    store = directory / "sage-store"
    vectors = [
        read_vectors(directory / name, node_id)[0]
        for name in ("sage-model", "next")
        for node_id in ("u4", "u6")
    ]
    with serve_and_connect(store, models=directory) as client:
        first_model_id = client.info().model
        client.delete([Ref("u4", "user")])
        assert client.rollout("next").model == Model.open(directory / "next").id
        assert [uses_learned_vector(client, node_id) for node_id in ("u4", "u6")] == [False, True]
        client.delete([Ref("u6", "user")])
        client.checkpoint()
        assert not any(find_files_containing(store, vector) for vector in vectors)
        assert client.rollback().model == first_model_id
        assert [node_id for node_id in ("u4", "u6", "u7") if uses_learned_vector(client, node_id)] == ["u7"]


def test_a_model_trained_on_a_recreated_node_keeps_its_vector_until_the_next_deletion(directory):
    store, neighbors = directory / "sage-store", ["i1", "i2", "i3"]
    with serve_and_connect(store, models=directory) as client:
        client.delete([Ref("u4", "user"), Ref("u6", "user")])
        client.upsert([Node(node_id, type="user", neighbors=neighbors) for node_id in ("u4", "u6")])
        shutil.rmtree(directory / "next")
        run_cli_checked("train --store sage-store --layers 1 --epochs 0 --no-compare --out next", directory)
        assert all(any(read_vectors(directory / "next", node_id)[0]) for node_id in ("u4", "u6"))
        client.delete([Ref("u6", "user")])
        client.rollout("next")
        assert [uses_learned_vector(client, node_id) for node_id in ("u4", "u6")] == [True, False]
        client.delete([Ref("u4", "user")])
        assert not uses_learned_vector(client, "u4")
