"""The log and the pgvector export work with any database defaults, or report the unsupported setting."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from urllib.parse import quote

import numpy as np
import pytest

from nodekin import Node
from nodekin_graph.errors import InputError
from nodekin_server.export import pgvector
from nodekin_server.export.batches import EmbeddingBatch, ModelInfo
from nodekin_server.wal import postgres as postgres_log
from nodekin_server.wal.postgres import PostgresLog
from tests.conftest import serve_and_connect
from tests.support.services import find_free_port, require_program, run_pgbouncer

MODEL = ModelInfo("model", 2, "dot")
TIMEOUTS = ("idle_session", "idle_in_transaction_session", "statement", "lock", "transaction")


def set_defaults(postgres, url, settings):
    """Sets a database's default settings, except those that this version of PostgreSQL lacks."""
    known_names = {name for (name,) in postgres.query(url, "SELECT name FROM pg_settings")}
    for name in known_names & set(settings):
        statement = f"ALTER DATABASE {url.rpartition('/')[2]} SET {name} = '{settings[name]}'"
        postgres.query(postgres.get_url(), statement)


def create_batch(*ids):
    return EmbeddingBatch("item", list(ids), np.ones((len(ids), 2), np.float32))


def assert_accepts_writes(store, url):
    with serve_and_connect(store, log_url=url) as client:
        positions = [client.upsert([Node(f"é{index}", type="item")]).position for index in range(8)]
        assert positions == list(range(1, 9))


@pytest.fixture
def vector_url(postgres):
    require_program(postgres.has_pgvector(), "pgvector")
    return postgres.create_database()


@pytest.mark.parametrize("isolation", ["repeatable read", "serializable"])
def test_concurrent_writes_succeed_under_any_default_isolation(postgres, isolation):
    set_defaults(postgres, url := postgres.create_database(), {"default_transaction_isolation": isolation})

    def append_entries(log):
        log.create_tables("origin", 0)
        return [log.append("upsert", b"request") for _ in range(40)]

    with ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        logs = [stack.enter_context(closing(PostgresLog(url))) for _ in range(4)]
        positions = [
            position for log_positions in pool.map(append_entries, logs) for position in log_positions
        ]
    assert sorted(positions) == list(range(1, 161))


def test_the_default_timeouts_of_a_database_interrupt_no_write(postgres):
    url = postgres.create_database()
    with closing(PostgresLog(url)) as log:
        log.create_tables("origin", 0)
    postgres.query(
        url,
        """CREATE FUNCTION delay() RETURNS trigger LANGUAGE plpgsql AS $$
            BEGIN PERFORM pg_sleep(0.4); RETURN NULL; END $$;
        CREATE TRIGGER delay AFTER INSERT ON nodekin_log FOR EACH ROW EXECUTE FUNCTION delay()""",
    )
    set_defaults(postgres, url, {f"{name}_timeout": "300ms" for name in TIMEOUTS})
    with ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        logs = [stack.enter_context(closing(PostgresLog(url))) for _ in range(2)]
        assert logs[0].wait_for_notification(0.5) is None
        assert sorted(pool.map(lambda log: log.append("upsert", b""), logs)) == [1, 2]
        assert logs[0].wait_for_notification(1) in (1, 2)


def test_a_sql_ascii_database_can_store_a_log(store, postgres):
    assert_accepts_writes(store, postgres.create_database("ENCODING 'SQL_ASCII' TEMPLATE template0"))


def test_a_url_may_list_several_hosts(store, postgres, tmp_path):
    """Only the last host responds. The first is a socket directory with no port."""
    hosts = f"{quote(str(tmp_path), safe='')},127.0.0.1:{find_free_port()},127.0.0.1:"
    assert_accepts_writes(store, postgres.create_database().replace("127.0.0.1:", hosts))


def test_a_log_without_fencing_tokens_is_upgraded_when_a_replica_starts(store, postgres):
    with serve_and_connect(store, log_url=(url := postgres.create_database())):
        pass
    postgres.query(
        url,
        """ALTER TABLE nodekin_log_head DROP COLUMN token;
        CREATE ROLE table_owner; ALTER TABLE nodekin_log_head OWNER TO table_owner;
        CREATE ROLE writer LOGIN; GRANT SELECT, INSERT, UPDATE ON nodekin_log, nodekin_log_head TO writer""",
    )
    for role in ("writer", "test"):  # Only the second role may alter the table.
        with serve_and_connect(store, log_url=url.replace("test@", f"{role}@")) as client:
            assert client.info().position == 0
    assert_accepts_writes(store, url.replace("test@", "writer@"))


def test_a_session_pooler_is_supported(store, postgres):
    with run_pgbouncer(postgres, "session") as port:
        assert_accepts_writes(store, postgres.create_database().replace(f":{postgres.port}/", f":{port}/"))


@pytest.mark.parametrize("pool_mode", ["transaction", "statement"])
def test_a_transaction_or_statement_pooler_is_rejected_at_start(store, postgres, monkeypatch, pool_mode):
    monkeypatch.setattr(postgres_log, "NOTIFICATION_TIMEOUT_SECONDS", 0.3)
    with run_pgbouncer(postgres, pool_mode) as port:
        url = postgres.create_database().replace(f":{postgres.port}/", f":{port}/")
        with pytest.raises(InputError, match="pooler in transaction"), serve_and_connect(store, log_url=url):
            pass
        assert postgres.query(url, "SHOW statement_timeout") == [("0",)]  # No setting leaked to the pool.
    assert not (store / "replica.json").exists()


def test_an_export_works_through_a_transaction_pooler(postgres, vector_url):
    with run_pgbouncer(postgres, "transaction") as port:
        url = vector_url.replace(f":{postgres.port}/", f":{port}/")
        for _ in range(2):
            assert pgvector.write_table(url, "embeddings", MODEL, "", [create_batch("a", "b")]) == 2
    assert postgres.query(vector_url, "SELECT id FROM embeddings ORDER BY id") == [("a",), ("b",)]


def test_slow_concurrent_exports_succeed_under_strict_defaults(postgres):
    require_program(postgres.has_pgvector(), "pgvector")
    url = postgres.create_database("ENCODING 'SQL_ASCII' TEMPLATE template0")
    timeouts = {f"{name}_timeout": "300ms" for name in TIMEOUTS}
    set_defaults(postgres, url, timeouts | {"default_transaction_isolation": "serializable"})

    def generate_delayed_batch():
        time.sleep(0.4)
        yield create_batch("é")

    with ThreadPoolExecutor(2) as pool:
        exports = [
            pool.submit(pgvector.write_table, url, "t", MODEL, "", generate_delayed_batch()) for _ in "ab"
        ]
        assert [export.result() for export in exports] == [1, 1]
    assert postgres.query(f"{url}?client_encoding=UTF8", "SELECT id FROM t") == [("é",)]


@pytest.mark.parametrize("table_exists", [False, True])
def test_an_export_stores_ids_of_4096_bytes(postgres, vector_url, table_exists):
    long_ids = [random.Random(size).randbytes(size // 2).hex() for size in (2700, 2900, 4096)]
    if table_exists:
        pgvector.write_table(vector_url, "embeddings", MODEL, "", [create_batch("old")])
        postgres.query(vector_url, "CREATE PUBLICATION changes FOR TABLE embeddings")
    for _ in range(2):
        batches = [create_batch("a"), create_batch("b", *long_ids), create_batch("c")]
        assert pgvector.write_table(vector_url, "embeddings", MODEL, "", batches) == 6
    stored_ids = [node_id for (node_id,) in postgres.query(vector_url, "SELECT id FROM embeddings")]
    assert sorted(stored_ids) == sorted(["a", "b", "c", *long_ids])
    indexes = postgres.query(vector_url, "SELECT indexdef FROM pg_indexes WHERE tablename = 'embeddings'")
    assert [definition.partition("USING ")[2] for (definition,) in indexes] == ["hash (id)"]
