"""The clients' options for events, checked against the same log in pandas."""

import datetime

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from nodekin import InvalidArgumentError, Node, NotFoundError, Ref
from tests.conftest import serve_and_connect
from tests.support.event_logs import START, TYPES, build_log_store, generate_log, read_store, summarize_log

each_client = pytest.mark.each_client
LOG = generate_log()


@pytest.fixture
def store(get_fixture, tmp_path):
    """A store with the shop's nodes and no edges, whose schema has the columns of LOG."""
    return build_log_store(get_fixture("shop"), tmp_path / "store", LOG[:0])


@pytest.fixture
def client(store, open_client):
    with open_client(store) as client:
        yield client


@each_client
@pytest.mark.parametrize(
    "convert", [pd.DataFrame, pl.from_pandas, pa.table], ids=["pandas", "polars", "arrow"]
)
def test_a_dataframe_supplies_relations_times_and_weights(client, store, convert):
    write_result = client.add_edges(convert(LOG), increment=True)
    weights, events = summarize_log(LOG)
    assert read_store(store) == (weights, events)
    info = client.info()
    assert (write_result.edges_added, write_result.position) == (len(weights), 2)
    assert (info.time, sum(relation.event_count for relation in info.relations)) == (
        LOG.when.max(),
        len(events),
    )


def test_a_repeated_idempotency_key_is_applied_once_for_every_relation(store, connect):
    with serve_and_connect(store) as server_client:
        client = connect(server_client.address)
        for _ in range(2):
            client.add_edges(LOG, increment=True, idempotency_key="batch-1")
        assert read_store(store) == summarize_log(LOG)
        client.add_edges(LOG, increment=True)
        assert read_store(store) == summarize_log(pd.concat([LOG, LOG]))
        for edges, key in ((LOG[:5], "batch-1"), (LOG, ""), (LOG, 7)):
            with pytest.raises(InvalidArgumentError, match="idempotency_key"):
                client.add_edges(edges, increment=True, idempotency_key=key)


@each_client
def test_removing_rows_removes_their_events_or_their_edges(client, store):
    client.add_edges(LOG)
    client.remove_edges(LOG[LOG.when < START + 15], times="when")
    weights, events = summarize_log(late_rows := LOG[LOG.when >= START + 15])
    stored_weights, stored_events = read_store(store)
    assert (stored_weights.keys(), stored_events) == (weights.keys(), events)
    client.remove_edges(LOG[LOG.user == "1"])
    assert read_store(store)[1] == summarize_log(late_rows[late_rows.user != "1"])[1]


@each_client
def test_events_up_to_the_time_of_a_deletion_are_skipped(client, store):
    client.delete(["3"], "item", time=datetime.datetime.fromtimestamp(START + 9, datetime.UTC))
    is_skipped = (LOG.item == "3") & (LOG.when <= START + 9)
    assert client.add_edges(LOG, increment=True).skipped == is_skipped.sum() > 0
    assert read_store(store) == summarize_log(LOG[~is_skipped])


@each_client
def test_a_failed_write_names_the_relations_that_were_written(client, store):
    log = LOG.assign(item=LOG.item.where(LOG.action == "rated", "unknown"))
    with pytest.raises(NotFoundError, match=r"(?s)'unknown'.*after those of the relations \['rated'\]"):
        client.add_edges(log, increment=True, create_missing=False)
    assert read_store(store) == summarize_log(LOG[LOG.action == "rated"])


def test_an_invalid_dataframe_writes_nothing(client):
    for frame, options, expected in (
        (
            LOG.replace({"viewed": "shared"}),
            {},
            r"'action' has 'shared' in row \d+; expected one of \['rated', 'viewed'\]",
        ),
        (LOG.replace({"viewed": None}), {}, "'action' has no value"),
        (LOG.assign(stars=None), {}, "'stars' has no value"),
        (LOG, {"relation": "rated"}, "has 'viewed' in row .* omit `relation`"),
        (LOG.drop(columns="action"), {"types": TYPES}, "add the relation column 'action'"),
    ):
        with pytest.raises(InvalidArgumentError, match=expected):
            client.add_edges(frame, **options)
    assert client.info().position == 0
    assert client.add_edges(LOG[:0]).edges_added == 0


def test_the_error_for_an_ambiguous_request_names_the_required_argument(client):
    for call, expected in (
        (
            lambda: client.embed([Node(type="user", neighbors=["1"])]),
            r"Ref\(id, '\w+'\).*Node\(relations='\w+'\)",
        ),
        (
            lambda: client.embed([Node(type="user", neighbors=[Ref("1", "item")])]),
            r"Node\(relations='rated'\)",
        ),
        (lambda: client.add_edges([("1", "1")], TYPES), r"add_edges\(relation='rated'\)"),
        (lambda: client.add_edges([("1", "1")]), "`relation` match 3 relations"),
    ):
        with pytest.raises(InvalidArgumentError, match=expected):
            call()
    assert len(client.embed([Node(type="user", neighbors=["1", "2"], relations=["rated", "viewed"])])) == 1
