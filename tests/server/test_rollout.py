"""A rollout switches a running store to another model, and a rollback switches it back."""

import errno
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from nodekin import FailedPreconditionError, InvalidArgumentError, Node, Ref, reads
from nodekin_graph.files.checksums import write_metadata
from nodekin_graph.model.manifest import MANIFEST_FILE, Comparison
from nodekin_server.store.generations import Generation
from tests.support.fixtures import assert_close, assert_same
from tests.support.reference_store import ReferenceStore, embed_stored_nodes

pytestmark = pytest.mark.each_client


@pytest.fixture
def models_directory(get_fixture, tmp_path):
    for name, fixture in (("next", get_fixture("shop", "gat")), ("other", get_fixture("plain"))):
        shutil.copytree(fixture.model.directory, tmp_path / "models" / name)
    return tmp_path / "models"


def test_a_significantly_worse_model_is_rolled_out_only_if_forced(
    get_fixture, serve, models_directory, in_process_checkpoints
):
    fixture, candidate = get_fixture("shop"), get_fixture("shop", "gat").model
    client = serve(fixture, models=models_directory)
    assert client.rollout("next").comparison.startswith("no comparison")
    assert client.rollback().comparison is None
    scores = {"candidate_score": 0.1, "serving_score": 0.2, "standard_error": 0.01, "query_count": 100}
    comparison = Comparison(
        serving_model_id=fixture.model.id, metric="recall", ground_truth="edges", **scores
    )
    write_metadata(
        models_directory / "next" / MANIFEST_FILE, replace(candidate.manifest, comparison=comparison)
    )
    with pytest.raises(FailedPreconditionError, match=r"is clearly worse.*0\.100 against 0\.200.*--force"):
        client.rollout("next")
    assert client.info().model == fixture.model.id
    info = client.rollout("next", force=True)
    assert info.model == candidate.id
    assert "is clearly worse" in info.comparison


def test_a_rollout_under_reads_and_writes_loses_no_write_and_mixes_no_models(
    get_fixture, serve, models_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(reads, "SPLIT_NODES", 1)
    old_fixture, new_fixture = get_fixture("shop"), get_fixture("shop", "gat")
    reference, stop_event = ReferenceStore(), threading.Event()
    client = serve(old_fixture, models=models_directory)
    queries = [Node(type="user", features={"age": age}) for age in range(20, 30)]

    def send_reads():
        replies = []
        while not stop_event.is_set():
            replies.append(client.embed(queries))
        return [*replies, client.embed(queries)]

    def send_writes():
        for index in range(100_000):
            reference.add_edge("viewed", f"u{index % 300}", str(index % 37))
            client.add_edges([(f"u{index % 300}", str(index % 37))], relation="viewed")
            if stop_event.is_set():
                return

    with ThreadPoolExecutor(2) as pool:
        read_future, write_future = pool.submit(send_reads), pool.submit(send_writes)
        try:
            info = client.rollout("next")
        finally:
            stop_event.set()
    write_future.result()
    assert (info.model, info.previous_model) == (new_fixture.model.id, old_fixture.model.id)
    assert info.position > info.checkpoint_position  # The new generation had to replay writes.
    expected = {fixture.model.id: serve(fixture).embed(queries) for fixture in (old_fixture, new_fixture)}
    assert {reply.model for reply in read_future.result()} == set(expected)
    for reply in read_future.result():
        assert_close(reply, expected[reply.model])
    client.flush()
    assert_same(
        embed_stored_nodes(client, list(reference.nodes)), reference.compute_embeddings(new_fixture, tmp_path)
    )
    assert client.rollout("next").previous_model == old_fixture.model.id

    shutil.rmtree(models_directory)
    assert (
        client.rollback().model == client.recommend([Ref("1", "user")], "item").model == old_fixture.model.id
    )
    assert_same(
        embed_stored_nodes(client, list(reference.nodes)), reference.compute_embeddings(old_fixture, tmp_path)
    )
    with pytest.raises(FailedPreconditionError, match="no earlier model"):
        client.rollback()


def test_a_rollout_loads_only_a_compatible_model_from_the_models_directory(
    get_fixture, serve, models_directory
):
    fixture, outside_directory = get_fixture("shop"), get_fixture("shop", "gat").model.directory
    (models_directory / "link").symlink_to(outside_directory)
    shutil.copytree(outside_directory, models_directory.parent / "sibling")
    client = serve(fixture, models=models_directory)
    for name in (str(outside_directory), "../sibling", "link", "absent", "", "a\0b"):
        with pytest.raises(InvalidArgumentError, match="holds no model named"):
            client.rollout(name)
    with pytest.raises(InvalidArgumentError, match="the store has 'item', 'user'"):
        client.rollout("other")
    (models_directory / "next" / "start.onnx").write_bytes(b"")
    with pytest.raises(FailedPreconditionError, match=r"start\.onnx is damaged"):
        client.rollout("next")
    assert client.info().model == fixture.model.id
    with pytest.raises(FailedPreconditionError, match="--models"):
        serve(fixture).rollout("next")


def test_a_rollout_that_fails_after_the_rename_keeps_the_new_backend(
    get_fixture, serve, models_directory, tmp_path, monkeypatch, in_process_checkpoints
):
    make_current, new_fixture, reference = (
        Generation.make_current,
        get_fixture("shop", "gat"),
        ReferenceStore(),
    )

    def make_current_and_fail(generation):
        make_current(generation)
        raise OSError(errno.EIO, "Input/output error")

    client = serve(get_fixture("shop"), models=models_directory)
    with monkeypatch.context() as patch:
        patch.setattr(Generation, "make_current", make_current_and_fail)
        with pytest.raises(FailedPreconditionError, match="Input/output error"):
            client.rollout("next")
    assert client.checkpoint().model == new_fixture.model.id  # It reuses the loaded back end.
    client.add_edges([("new", "1")], relation="viewed")
    reference.add_edge("viewed", "new", "1")
    client.flush()
    expected = reference.compute_embeddings(new_fixture, tmp_path)
    assert_same(embed_stored_nodes(client, list(expected)), expected)
