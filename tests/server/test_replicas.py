"""Replicas apply the writes of a shared PostgreSQL log in the same order."""

import asyncio
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import psutil
import pytest

from nodekin import (
    AsyncClient,
    Client,
    FailedPreconditionError,
    InvalidArgumentError,
    Node,
    Ref,
    UnavailableError,
)
from nodekin_graph.errors import StateError, UserError
from nodekin_server.rpc.server import Settings, run_server
from nodekin_server.store import replica
from nodekin_server.store.maintenance import back_up_store, build_store, check_store
from nodekin_server.wal import postgres as postgres_log
from nodekin_server.wal.postgres import PostgresLog
from tests.conftest import serve_and_connect
from tests.support.cli_runner import run_cli, run_cli_checked
from tests.support.fault_injection import get_state_after, send_write, verify_replica_failover
from tests.support.fixtures import assert_close, assert_same, export_by_id
from tests.support.polling import wait_until
from tests.support.reference_store import embed_stored_nodes
from tests.support.services import find_free_port
from tests.temporal.conftest import PEOPLE, generate_random_events, get_temporal_fixture  # noqa: F401

RESTORE_TO_START = """DELETE FROM nodekin_log WHERE position > 0;
UPDATE nodekin_log_head SET (position, digest) = (SELECT position, digest FROM nodekin_log)"""


@pytest.fixture
def start_replicas(log_url, tmp_path):
    """A function that serves copies of a store as replicas, and returns their addresses."""
    with ExitStack() as stack:

        def start_copies(store, replica_count, **options):
            settings = Settings(log_url=log_url, **options)
            copies = [shutil.copytree(store, tmp_path / f"replica-{index}") for index in range(replica_count)]
            return [stack.enter_context(run_server(directory, settings)).address for directory in copies]

        yield start_copies


@pytest.fixture
def on_demand_replication(monkeypatch):
    """Replicas that start afterwards read the shared log only when a call requires it."""
    monkeypatch.setattr(replica.ReplicatedSequencer, "_follow_log_with_reconnects", lambda *_: None)


def test_three_replicas_survive_a_kill_and_a_restart_of_the_database(get_fixture, postgres, tmp_path):
    call_counts = verify_replica_failover(get_fixture("shop"), postgres, tmp_path, writes_per_phase=40)
    assert call_counts["reads"] > 100
    assert call_counts["rejected writes"] > 0


def test_a_client_has_read_your_writes_consistency_and_flushes_on_every_replica(
    get_fixture, store, start_replicas, on_demand_replication, tmp_path
):
    addresses = start_replicas(store, 3)
    with Client(addresses) as client:
        for write_index in range(1, 12):
            send_write(client, write_index)
            assert [client.info().position for _ in range(3)] == [write_index] * 3
        client.flush()
        expected = get_state_after(11).compute_embeddings(get_fixture("shop"), tmp_path)
        for _ in range(3):
            assert_same(embed_stored_nodes(client, list(expected)), expected)
    with Client(addresses[0]) as first_client, Client(addresses[1]) as second_client:
        position = first_client.upsert([Node("late", type="item")]).position
        assert second_client.info().position == 11
        second_client.read_after(position)
        assert_close(second_client.embed([Ref("late", "item")]), first_client.embed([Ref("late", "item")]))
        second_client.read_after(13)
        with pytest.raises(FailedPreconditionError, match="write 13, but the log ends at 12"):
            second_client.info()
        with pytest.raises(InvalidArgumentError, match="position"):
            second_client.read_after("12")
    assert "late" in run_cli_checked(
        f"recommend --for user --type item -k 99 --address {addresses[2]} --after 12", tmp_path
    )


def test_a_rollout_reaches_each_of_a_clients_replicas(get_fixture, store, start_replicas, tmp_path):
    shutil.copytree(get_fixture("shop", "gat").model.directory, tmp_path / "models" / "next")
    addresses = start_replicas(store, 2, models=tmp_path / "models")

    def get_model_ids():
        with Client(addresses[0]) as first_client, Client(addresses[1]) as second_client:
            return {first_client.info().model, second_client.info().model}

    async def roll_back():
        async with AsyncClient(
            [address.replace("127.0.0.1", "localhost") for address in addresses]
        ) as client:
            position = (await client.upsert([Node("new", type="item")])).position
            assert {(await client.info()).position for _ in range(4)} == {position}
            await client.rollback()

    with Client(",".join(addresses)) as client:
        client.rollout("next")
    assert get_model_ids() == {get_fixture("shop", "gat").model.id}
    asyncio.run(roll_back())
    assert get_model_ids() == {get_fixture("shop").model.id}


def test_replicas_agree_after_one_accepts_an_event_that_precedes_those_of_another(
    get_temporal_fixture,  # noqa: F811
    start_replicas,
    on_demand_replication,
    tmp_path,
):
    build_store(tmp_path / "store", get_temporal_fixture("tgn").model, get_temporal_fixture("tgn").graph)
    addresses, latest_time = start_replicas(tmp_path / "store", 2), generate_random_events()[-1][2]
    with Client(addresses[0]) as first_client, Client(addresses[1]) as second_client:
        first_client.add_edges([("p0", "p1")], times=latest_time + 10, features=[[1]])
        first_client.read_after(
            second_client.add_edges([("p0", "p2")], times=latest_time + 5, features=[[1]]).position
        )
        assert first_client.flush().position == second_client.flush().position == 2
        assert_close(first_client.embed(list(map(Ref, PEOPLE))), second_client.embed(list(map(Ref, PEOPLE))))


def test_a_new_replica_catches_up_from_a_backup_until_the_log_is_trimmed(
    get_fixture, store, log_url, postgres, tmp_path
):
    with serve_and_connect(store, log_url=log_url) as client:
        for write_index in range(1, 16):
            send_write(client, write_index)
            if write_index in (3, 9):
                client.checkpoint()
                back_up_store(store, tmp_path / f"backup-{write_index}")
    assert "removed 9 writes" in run_cli_checked(f"trim-log backup-9 --log {log_url}", tmp_path)
    assert postgres.query(log_url, "SELECT min(position) FROM nodekin_log WHERE request > ''") == [(10,)]
    with serve_and_connect(tmp_path / "backup-9", log_url=log_url) as client:
        assert_same(
            export_by_id(client), get_state_after(15).compute_embeddings(get_fixture("shop"), tmp_path)
        )
    with (
        pytest.raises(StateError, match="newer backup"),
        serve_and_connect(tmp_path / "backup-3", log_url=log_url),
    ):
        pass


def test_a_store_that_would_diverge_from_its_peers_is_rejected(store, log_url, postgres, tmp_path):
    def assert_rejected(directory, message, log_url):
        with pytest.raises(StateError, match=message), serve_and_connect(directory, log_url=log_url):
            pass

    with serve_and_connect(shutil.copytree(store, tmp_path / "diverged")) as client:
        send_write(client, 1)
    lagging_store = shutil.copytree(store, tmp_path / "lagging")
    with serve_and_connect(store, log_url=log_url) as client:
        send_write(client, 2)
        client.checkpoint()
    assert_rejected(tmp_path / "diverged", "log of another store", log_url)
    assert_rejected(store, "is a replica, but --log is not set", None)
    assert_rejected(store, "replica of log .*, but the database has no log", postgres.create_database())
    other_url = postgres.create_database()
    with closing(PostgresLog(other_url)) as other_log:
        other_log.create_tables("origin", 0)
    assert_rejected(store, "the database has another log", other_url)
    postgres.query(log_url, RESTORE_TO_START)
    assert_rejected(store, "lost writes", log_url)
    with serve_and_connect(lagging_store, log_url=log_url) as client:
        send_write(client, 3)
    assert_rejected(store, "lost writes", log_url)
    assert replica.trim_shared_log(lagging_store, log_url) == (1, 1)
    assert_rejected(store, "lost writes", log_url)


@pytest.mark.parametrize("other_write_count", [0, 1, 3])
def test_a_database_restored_while_a_replica_runs_rejects_its_writes(
    store, log_url, postgres, on_demand_replication, other_write_count
):
    """Another replica's writes may bring the log to the same position again, with the same last payload."""
    lagging_store = shutil.copytree(store, store.with_name("lagging"))
    with serve_and_connect(store, log_url=log_url) as client:
        send_write(client, 1)
        send_write(client, 3)
        postgres.query(log_url, RESTORE_TO_START)
        with serve_and_connect(lagging_store, log_url=log_url) as second_client:
            for write_index in range(other_write_count):
                send_write(second_client, 2 + write_index)
        with pytest.raises(UnavailableError, match="nothing was stored"):
            send_write(client, 5)
        with pytest.raises(UnavailableError, match="cannot read the other replicas' writes"):
            client.flush()
    assert postgres.query(log_url, "SELECT position FROM nodekin_log_head") == [(other_write_count,)]


def test_a_replica_behind_the_trimmed_log_rejects_calls_and_the_client_fails_over(
    store, log_url, start_replicas, tmp_path
):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replica.ReplicatedSequencer, "_follow_log_with_reconnects", lambda *_: None)
        addresses = start_replicas(store, 2)
    with Client(addresses[1]) as current_client:
        position = current_client.delete(["1"], "user").position
    back_up_store(tmp_path / "replica-1", tmp_path / "backup")
    replica.trim_shared_log(tmp_path / "backup", log_url)
    with Client(addresses[0], retries=0) as stale_client:
        stale_client.read_after(position)
        with pytest.raises(UnavailableError, match="lacks write 1"):
            stale_client.embed([Ref("1", "user")])
    with Client(addresses) as client:
        positions = [client.upsert([Node(f"n{index}", type="item")]).position for index in range(4)]
        assert positions == [2, 3, 4, 5]


def test_a_repaired_replica_still_follows_its_log(store, log_url):
    with serve_and_connect(store, log_url=log_url) as client:
        send_write(client, 1)
    next(store.glob("checkpoint-*/rows-0.npy")).write_bytes(b"")
    assert check_store(store).repaired
    with serve_and_connect(store, log_url=log_url) as client:
        assert client.upsert([Node("new", type="item")]).position == 2


def test_an_unresponsive_database_is_treated_as_unavailable(store, log_url, postgres, monkeypatch):
    monkeypatch.setattr(postgres_log, "STATEMENT_TIMEOUT_SECONDS", 1.0)
    with serve_and_connect(store, log_url=log_url) as client:
        select_backends = (
            "SELECT pid FROM pg_stat_activity "
            "WHERE application_name = 'nodekin' AND datname = current_database()"
        )
        frozen_processes = [psutil.Process(pid) for (pid,) in postgres.query(log_url, select_backends)]
        for process in frozen_processes:
            process.suspend()
        try:
            with suppress(UnavailableError):  # The replica may have reconnected by then.
                client.upsert([Node("first", type="item")])
            wait_until(lambda: len(postgres.query(log_url, select_backends)) > len(frozen_processes))
            assert client.upsert([Node("second", type="item")]).created == 1
        finally:
            for process in frozen_processes:
                process.resume()


def test_a_checkpoint_skips_an_unreachable_replica_and_reports_each_outcome(store, start_replicas):
    dead_address, (live_address,) = f"127.0.0.1:{find_free_port()}", start_replicas(store, 1)
    with Client([dead_address, live_address]) as client:
        send_write(client, 1)
        with pytest.raises(
            UnavailableError, match=f"(?s)^{dead_address}: no nodekin server.*{live_address}: done$"
        ):
            client.checkpoint()
        assert client.info().checkpoint_position == 1


def test_replicas_that_start_concurrently_create_one_log(log_url):
    with ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        logs = [PostgresLog(log_url) for _ in range(4)]
        for log in logs:
            stack.callback(log.close)
            assert log.read_head() is None
        assert len(set(pool.map(lambda log: log.create_tables("same", 0) or log.read_head().id, logs))) == 1


def test_a_database_outage_rejects_writes_with_the_cause_and_allows_reads(store, log_url, postgres):
    with serve_and_connect(store, log_url=log_url) as client:
        send_write(client, 1)
        postgres.crash()
        try:
            assert "PostgreSQL" in wait_until(lambda: client.info().warning)
            assert len(client.recommend([Ref("w1", "item")], "item")[0]) == 10
            with pytest.raises(
                UnavailableError,
                match=r"^the server cannot use its log.*nothing was stored, and reads go on$",
            ):
                send_write(client, 2)
        finally:
            postgres.start()
        wait_until(lambda: not client.info().warning)
        assert client.upsert([Node("new", type="item")]).position == 2


@pytest.mark.parametrize("password", ["s3cret", "s3cret%zz", "s3cret%ff", "s3@s3cret", "s3cret/s3cret"])
def test_no_error_message_contains_the_password(password):
    with pytest.raises(UserError, match=r"PostgreSQL cannot be reached|must have the form") as error_info:
        PostgresLog(f"postgresql://test:{password}@127.0.0.1:{find_free_port()}/name")
    assert "s3cret" not in str(error_info.value)


def test_a_log_option_that_is_not_a_url_is_rejected(store):
    assert "--log must have the form" in run_cli("serve store --log debug", store.parent).stderr
