"""Modified models and stores are rejected, even if their checksums were updated to match."""

import json
import os
import pickle
import shutil
import sqlite3
from contextlib import closing

import faiss
import numpy as np
import onnx
import pytest

from nodekin_graph.errors import StateError
from nodekin_graph.files.checksums import compute_checksum, write_metadata
from nodekin_server.export.files import require_export_target
from nodekin_server.index.ivf import InvertedFile
from nodekin_server.rpc.server import run_server
from nodekin_server.store.maintenance import build_store, check_store
from tests.conftest import serve_and_connect


@pytest.fixture(scope="module")
def original_store(get_fixture, tmp_path_factory):
    directory = tmp_path_factory.mktemp("original") / "store"
    build_store(directory, get_fixture("plain").model, get_fixture("plain").graph)
    with serve_and_connect(directory) as client:
        client.add_edges([("n1", "new")])
    return directory


@pytest.fixture
def store(original_store, tmp_path):
    return shutil.copytree(original_store, tmp_path / "store")


@pytest.fixture
def model_directory(store):
    return store / "checkpoint-000001" / "model"


def edit_metadata(path, modify):
    """Applies `modify` to the fields of a JSON file, and updates the file's checksum."""
    fields = json.loads(path.read_text())
    del fields["checksum"]
    modify(fields)
    write_metadata(path, fields)


def update_checksum(path):
    """Updates the checksum that the manifest or the checkpoint lists for `path`."""
    metadata_name = next(
        name for name in ("manifest.json", "checkpoint.json") if (path.parent / name).exists()
    )

    def set_checksum(fields):
        for group in ("files", "truth", "derived"):
            if path.name in fields.get(group, ()):
                fields[group][path.name] = compute_checksum(path)

    edit_metadata(path.parent / metadata_name, set_checksum)


def assert_rejected(directory, message):
    with pytest.raises(StateError, match=message), run_server(directory):
        pass


def test_an_edited_manifest_is_rejected(model_directory):
    (path := model_directory / "manifest.json").write_text(path.read_text().replace('"dot"', '"l2"'))
    assert_rejected(model_directory, r"manifest\.json is damaged")


@pytest.mark.parametrize(
    "name", ["log-000001.head", "checkpoint-000001/rows-0.npy", "checkpoint-000001/model"]
)
def test_a_symlink_that_leaves_the_directory_is_rejected(store, tmp_path, name):
    (store / name).rename(tmp_path / "outside")
    (store / name).symlink_to(tmp_path / "outside")
    assert_rejected(store, f"{name} is a link")


def test_a_named_pipe_is_rejected_without_blocking(model_directory):
    os.mkfifo(model_directory / "predict.onnx")
    assert_rejected(model_directory, "not a plain file")


def test_a_manifest_cannot_list_a_file_outside_its_directory(model_directory, tmp_path):
    (outside_path := tmp_path / "outside").write_text("x")
    edit_metadata(
        model_directory / "manifest.json",
        lambda fields: fields["files"].update({str(outside_path): compute_checksum(outside_path)}),
    )
    assert_rejected(model_directory, "outside is missing")


def test_an_onnx_graph_with_external_data_is_rejected(model_directory, monkeypatch):
    monkeypatch.chdir(model_directory)
    onnx.save(
        onnx.load("start.onnx"), "start.onnx", save_as_external_data=True, location="w", size_threshold=0
    )
    update_checksum(model_directory / "start.onnx")
    assert_rejected(model_directory, "model is damaged or altered")


def test_an_index_with_on_disk_lists_is_rejected(tmp_path):
    index, vectors = faiss.index_factory(4, "IVF2,SQ8"), np.random.default_rng(0).random((100, 4), np.float32)
    index.train(vectors)
    index.replace_invlists(inverted_lists := faiss.OnDiskInvertedLists(2, 4, str(tmp_path / "outside")))
    index.add(vectors)
    faiss.write_index(index, str(tmp_path / "index"))
    assert faiss.read_index(str(tmp_path / "index")).ntotal == inverted_lists.compute_ntotal()
    with pytest.raises(RuntimeError):
        InvertedFile.read(tmp_path / "index", vectors[0], "l2", range(100))


def test_no_pickle_is_loaded(model_directory, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for name, write_payload in (
        ("known-hashes.npy", lambda path: np.save(path, np.array([Payload()]))),
        ("start.onnx", lambda path: path.write_bytes(pickle.dumps(Payload()))),
    ):
        copied_path = shutil.copytree(model_directory, tmp_path / name)
        write_payload(copied_path / name)
        update_checksum(copied_path / name)
        assert_rejected(copied_path, "damaged or altered")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "modify", [lambda array: array[:3], lambda array: array.astype(np.float64), lambda array: array + 100]
)
def test_an_array_with_an_invalid_shape_dtype_or_range_is_rejected(original_store, tmp_path, modify):
    for path in sorted(original_store.glob("checkpoint-*/*.npy")):
        array = np.load(path)
        modified_array = modify(array)
        accepts_any_value = path.stem in ("ids-hashes", "neighbors-weights", "rows-0", "rows-1", "rows-2")
        if accepts_any_value and (modified_array.shape, modified_array.dtype) == (array.shape, array.dtype):
            continue
        copied_path = shutil.copytree(original_store, tmp_path / path.stem) / path.relative_to(original_store)
        np.save(copied_path, modified_array)
        update_checksum(copied_path)
        assert_rejected(tmp_path / path.stem, r"checkpoint-000001 is damaged or altered \(.*npy")


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE changes SET action = 'remove_edges'",
        "CREATE TRIGGER lose BEFORE INSERT ON changes BEGIN SELECT RAISE(IGNORE); END",
    ],
)
def test_a_modified_log_is_reported_by_name(store, statement):
    with closing(sqlite3.connect(store / "log-000001.sqlite")) as log, log:
        log.execute(statement)
    with pytest.raises(StateError, match=r"log-000001\.sqlite is damaged"):
        check_store(store)


def test_a_replaced_model_is_rejected(store, model_directory, get_fixture):
    shutil.rmtree(model_directory)
    shutil.copytree(get_fixture("plain", "gcn").model.directory, model_directory)
    assert_rejected(store, "not the model that this store was embedded with")


def test_nothing_is_written_inside_a_store(store, get_fixture):
    with pytest.raises(StateError, match="inside the store"):
        require_export_target(store / "out.parquet")
    with pytest.raises(StateError, match="inside the store"):
        build_store(store / "checkpoint-000002", get_fixture("plain").model, get_fixture("plain").graph)
