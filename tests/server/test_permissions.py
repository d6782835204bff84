"""A store is readable only by its owner, regardless of the umask."""

import os
import stat

import pytest

from nodekin_graph.errors import StateError
from nodekin_server.store.generations import Generation
from nodekin_server.store.maintenance import back_up_store, build_store, check_store
from tests.conftest import serve_and_connect
from tests.support.fault_injection import send_write


@pytest.fixture(autouse=True)
def permissive_umask(get_fixture, in_process_checkpoints):
    get_fixture("shop")  # Other tests share this model, so it is created with the normal umask.
    previous_umask = os.umask(0)
    yield
    os.umask(previous_umask)


def find_exposed_paths(directory):
    return [
        path.name
        for path in (directory, *directory.rglob("*"))
        if stat.S_IMODE(path.stat().st_mode) != (0o700 if path.is_dir() else 0o600)
    ]


@pytest.mark.parametrize("is_replica", [False, True])
def test_every_file_of_a_store_is_private(get_fixture, tmp_path, request, is_replica):
    log_url = request.getfixturevalue("postgres").create_database() if is_replica else None
    (store := tmp_path / "store").mkdir()
    build_store(store, get_fixture("shop").model, get_fixture("shop").graph)
    assert find_exposed_paths(store) == []
    with serve_and_connect(store, log_url=log_url) as client:
        for write_index in (1, 2):
            send_write(client, write_index)
            assert {".sqlite-wal", ".sqlite-shm", ".head"} < {path.suffix for path in store.iterdir()}
            assert find_exposed_paths(store) == []
            client.checkpoint()
            assert find_exposed_paths(store) == []
        back_up_store(store, tmp_path / "backup")
    assert find_exposed_paths(tmp_path / "backup") == []
    next(store.glob("checkpoint-*/rows-0.npy")).write_bytes(b"")
    assert check_store(store).repaired
    assert find_exposed_paths(store) == []


def test_an_older_store_becomes_private_at_its_next_checkpoint(store):
    (store / "notes.txt").write_text("not a file of the store")
    for path in (store, *store.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)
    with serve_and_connect(store) as client:
        send_write(client, 1)
        client.checkpoint()
        assert find_exposed_paths(store) == ["notes.txt"]


def test_the_store_of_another_user_is_rejected_with_its_owner_and_a_remedy(store, monkeypatch):
    monkeypatch.chdir(store.parent)
    store.parent.chmod(0o755)
    user_id = os.geteuid()
    if user_id == 0:
        os.seteuid(65534)
    else:
        store.chmod(0)
    try:
        with pytest.raises(StateError, match=f"belongs to user {user_id}.*chown"):
            Generation.read_current(store.relative_to(store.parent))
    finally:
        os.seteuid(user_id)
        store.chmod(0o700)
