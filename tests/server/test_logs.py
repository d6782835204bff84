"""The contract of `Log`, for both implementations."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from nodekin_graph.errors import UnavailableError
from nodekin_server.wal import postgres as postgres_log
from nodekin_server.wal.entry import LogEntry
from nodekin_server.wal.postgres import PostgresLog
from nodekin_server.wal.sqlite import SqliteLog, create_log

START_POSITION = 7


def create_shared_log(postgres):
    """Returns the URL of a new log, and a function that opens it."""
    url = postgres.create_database()
    with closing(PostgresLog(url)) as log:
        log.create_tables("origin", START_POSITION)
    return url, lambda: closing(PostgresLog(url))


@pytest.fixture(params=["sqlite", "postgres"])
def open_log(request, tmp_path):
    """A function that opens one log, which is empty at first."""
    if request.param == "postgres":
        return create_shared_log(request.getfixturevalue("postgres"))[1]
    create_log(tmp_path / "log.sqlite")
    return lambda: closing(SqliteLog(tmp_path / "log.sqlite", START_POSITION))


def read_all_entries(log, after_position=START_POSITION):
    entries = []
    while page := log.read(after_position + len(entries)):
        entries += page
    return entries


def test_entries_are_read_in_order_after_reopening(open_log):
    payloads = [b"", b"\0'\xff", bytes(3 << 20), *(b"%d" % index for index in range(600))]
    with open_log() as log:
        assert log.read(START_POSITION) == []
        assert [log.append("upsert", payload) for payload in payloads] == list(
            range(START_POSITION + 1, START_POSITION + 604)
        )
    with open_log() as log:
        assert log.append("delete", b"last") == START_POSITION + 604
        assert [entry.payload for entry in read_all_entries(log)] == [*payloads, b"last"]
        assert log.read(START_POSITION + 603) == [LogEntry(START_POSITION + 604, "delete", b"last")]


def test_a_conditional_append_fails_after_another_write(open_log):
    with open_log() as log:
        assert log.append("upsert", b"a", only_after=START_POSITION) == START_POSITION + 1
        assert log.append("upsert", b"b", only_after=START_POSITION) is None
        assert log.append("upsert", b"c") == START_POSITION + 2
        assert [entry.payload for entry in read_all_entries(log)] == [b"a", b"c"]


def test_a_page_of_the_shared_log_is_bounded_in_bytes(postgres, monkeypatch):
    monkeypatch.setattr(postgres_log, "PAGE_BYTES", 100)
    with create_shared_log(postgres)[1]() as log:
        for payload_bytes in (40, 60, 1, 500, 0, 101):
            log.append("upsert", bytes(payload_bytes))
        payload_sizes_by_page = [
            [len(entry.payload) for entry in log.read(START_POSITION + offset)]
            for offset in (0, 2, 3, 4, 5, 6)
        ]
    assert payload_sizes_by_page == [[40, 60], [1], [500], [0], [101], []]


def test_a_reader_misses_nothing_when_commits_are_slow_or_fail(postgres):
    """With positions from a sequence, the fast writes would commit first, and the failed ones leave gaps."""
    url, open_log = create_shared_log(postgres)
    postgres.query(
        url,
        """CREATE FUNCTION delay_or_fail() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            PERFORM pg_sleep(random() * 0.004);
            IF NEW.action = 'delete' THEN RAISE 'rejected'; END IF;
            RETURN NULL; END $$;
        CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON nodekin_log INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION delay_or_fail()""",
    )

    def append_entries(log, log_index):
        for index in range(30):
            with pytest.raises(UnavailableError, match="rejected"):
                log.append("delete", b"")
            yield log.append("upsert", payload := b"%d-%d" % (log_index, index)), payload

    with ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        reader, *logs = (stack.enter_context(open_log()) for _ in range(5))
        futures = [pool.submit(dict, append_entries(log, index)) for index, log in enumerate(logs)]
        entries = []
        while not all(future.done() for future in futures):
            entries += reader.read(START_POSITION + len(entries))
        entries += read_all_entries(reader, START_POSITION + len(entries))
    assert len(entries) == 120
    assert {entry.position: entry.payload for entry in entries} == {
        position: payload for future in futures for position, payload in future.result().items()
    }
