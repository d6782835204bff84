"""A missing checksum is an error in every store format that has that checksum."""

import json
import sqlite3
from contextlib import closing

import pytest

from nodekin import Ref
from nodekin_graph.errors import StateError
from nodekin_server.checkpoint.metadata import STORE_FORMAT
from nodekin_server.store.generations import Generation
from nodekin_server.store.maintenance import back_up_store, check_store
from tests.conftest import serve_and_connect
from tests.server.test_corruption import assert_rejected, edit_metadata
from tests.support.fault_injection import send_write


def remove_checksum(store, group, name):
    path = Generation.read_current(store).checkpoint_path / "checkpoint.json"
    edit_metadata(path, lambda fields: fields[group].pop(name))


def read_store_format(store):
    return json.loads((store / "store.json").read_text())["format"]


@pytest.mark.parametrize("name", ["edges-0.arrow", "tombstones.arrow"])
def test_a_primary_file_without_a_checksum_is_rejected(store, in_process_checkpoints, name):
    with serve_and_connect(store) as client:
        client.delete([Ref("1", "user")])
        client.checkpoint()
    remove_checksum(store, "truth", name)
    message = f"{name} has no checksum in checkpoint.json; restore"
    assert_rejected(store, message)
    with pytest.raises(StateError, match=message):
        check_store(store)


def test_a_derived_file_without_a_checksum_is_rejected_and_rebuilt(store):
    remove_checksum(store, "derived", "rows-1.npy")
    assert_rejected(store, "rows-1.npy has no checksum in checkpoint.json; run `nodekin check`")
    assert "rows-1.npy has no checksum" in check_store(store).repaired
    assert check_store(store).repaired is None


def test_hidden_files_need_no_checksum(store):
    (store / "checkpoint-000001" / "._edges-0.arrow").touch()
    assert check_store(store).repaired is None


def test_the_log_of_a_current_checkpoint_needs_full_checksums(store):
    with serve_and_connect(store) as client:
        send_write(client, 1)
    with closing(sqlite3.connect(store / "log-000001.sqlite")) as log, log:
        log.execute("UPDATE changes SET checksum = substr(checksum, 1, 8)")
    assert_rejected(store, r"log-000001\.sqlite is damaged \(the checksum of write 1 does not match")


def test_the_store_file_has_the_format_of_its_checkpoint(unpack_release, tmp_path, in_process_checkpoints):
    """The first release wrote store.json without a checksum, so only a later format can require one."""
    store = unpack_release("93cbed5") / "sage-store"
    with serve_and_connect(store) as client:
        position = client.delete([Ref("u1", "user")]).position  # This log mixes both checksums.
        assert back_up_store(store, tmp_path / "backup") == position
        assert read_store_format(store) == read_store_format(tmp_path / "backup") == 1
        client.checkpoint()
    assert read_store_format(store) == STORE_FORMAT
