"""An event log gives the same graph as one table for each event type, and keeps its times as events."""

import random

import numpy as np
import pandas as pd
import pytest

import nodekin_api as api
from nodekin_graph.errors import InputError
from nodekin_tables.config import EdgeTable, Tables
from nodekin_tables.loader import load_graph
from tests.support.fixtures import write_csv
from tests.tables.conftest import get_contents

TYPES = ("user", "item")
HEADER = "user,item,action,ts\n"
LOG = HEADER + "u1,i1,view,5\nu1,i1,like,5\nu2,i1,view,3\nu1,i1,view,1\nu1,i1,view,5\n"


def list_events(graph):
    """Returns (source id, target id, relation name, time) for each event, in the graph's order."""
    sources, targets, relations, times, _ = graph.events
    names = [graph.schema.relations[index].name for index in relations]
    return list(zip(graph.ids.get_ids(sources), graph.ids.get_ids(targets), names, times.tolist()))


def get_weights(graph):
    return dict(zip((relation.name for relation in graph.schema.relations), get_contents(graph)[2]))


@pytest.fixture
def load_log(load_tables):
    return lambda edges=LOG, **options: load_tables(edges=edges, types=TYPES, **options)


@pytest.fixture
def schema(load_log):
    return load_log(relation_column="action", time="ts").schema


def test_a_log_equals_one_table_for_each_event_type(tmp_path):
    rng = random.Random(0)
    actions = ["view", "add to cart", "ad:click"]
    rows = [
        (
            rng.choice(actions),
            f"u{rng.randrange(9)}",
            f"i{rng.randrange(9)}",
            rng.randrange(4),
            rng.randint(1, 2),
        )
        for _ in range(400)
    ]
    header, options = "action,user,item,ts,amount", {"time": "ts", "weight": "amount"}
    log = EdgeTable(write_csv(tmp_path / "log.csv", header, rows), *TYPES)
    graph = load_graph(Tables(edges=(log,), relation_column="action", **options))
    relation_tables = [
        EdgeTable(
            write_csv(tmp_path / f"{index}.csv", header, [row for row in rows if row[0] == action]),
            *TYPES,
            action,
        )
        for index, action in enumerate(actions)
    ]
    expected = load_graph(Tables(edges=tuple(relation_tables), **options))
    assert list(get_weights(graph)) == list(get_weights(expected)) == sorted(actions)
    assert get_weights(graph) == get_weights(expected)
    totals = pd.DataFrame(rows, columns=header.split(",")).groupby(["action", "user", "item"]).amount.sum()
    assert get_weights(graph) == {action: totals[action].to_dict() for action in actions}
    events = list_events(graph)
    assert sorted(events) == sorted({(user, item, action, time) for action, user, item, time, _ in rows})
    assert np.all(np.diff(graph.events.times) >= 0)


@pytest.mark.parametrize("temporal", [False, True])
def test_simultaneous_events_of_two_relations_are_both_kept(tmp_path, temporal):
    (tmp_path / "log.csv").write_text(LOG)
    tables = Tables(
        edges=(EdgeTable(str(tmp_path / "log.csv"), *TYPES, relation_column="action"),), time="ts"
    )
    assert sorted(list_events(load_graph(tables, temporal=temporal))) == [
        ("u1", "i1", "like", 5),
        ("u1", "i1", "view", 1),
        ("u1", "i1", "view", 5),
        ("u2", "i1", "view", 3),
    ]


def test_the_relation_order_does_not_depend_on_the_files(load_log):
    files = [HEADER + "u1,i1,view,1\n", "item,user,action,ts\ni2,u2,view,2\ni3,u2,buy,2\n"]
    expected = {"buy": {("u2", "i3"): 1}, "view": {("u1", "i1"): 1, ("u2", "i2"): 1}}
    for edges in (files, files[::-1]):
        assert list(get_weights(load_log(edges, relation_column="action")).items()) == list(expected.items())


def test_the_schema_records_the_columns_for_a_later_file_without_some_relation(load_log, schema):
    later_csv_text = "TS,Action,item,user\n9, view ,i7,u7\n"
    graph = load_log(later_csv_text, known_schema=schema)
    assert get_weights(graph) == {"like": {}, "view": {("u7", "i7"): 1}}
    assert list_events(graph) == [("u7", "i7", "view", 9)]


def test_a_table_without_the_time_column_adds_edges_without_events(load_log, schema):
    graph = load_log([LOG, "user,item,action\nu7,i7,like\n"], known_schema=schema)
    assert get_weights(graph)["like"] == {("u1", "i1"): 1, ("u7", "i7"): 1}
    assert len(list_events(graph)) == 4
    assert list_events(load_log("user,item,action\nu7,i7,like\n", known_schema=schema)) == []


def test_a_build_but_not_a_partial_load_can_add_times_to_a_relation(load_log):
    untimed_graph = load_log()
    assert untimed_graph.events is None
    assert len(list_events(load_log(known_schema=untimed_graph.schema, time="ts"))) == 3
    assert load_log(known_schema=untimed_graph.schema, time="ts", partial=True).events is None


def test_a_column_is_parsed_whole_so_that_a_rare_relation_is_not_ambiguous(load_log):
    graph = load_log(
        HEADER + "u1,i1,view,25/01/1970\nu1,i1,buy,02/01/1970\n", relation_column="action", time="ts"
    )
    assert list_events(graph)[0] == ("u1", "i1", "buy", 86400)


def test_a_relation_whose_weights_are_all_empty_is_unweighted(load_log):
    log = "user,item,action,amount\nu1,i1,view,\nu1,i1,buy,3\nu1,i1,view,\nu1,i1,buy,4\nu2,i1,buy,1\n"
    graph = load_log(log, relation_column="action", weight="amount", min_weight=2)
    assert get_weights(graph) == {"buy": {("u1", "i1"): 7}, "view": {("u1", "i1"): 1}}
    assert get_weights(load_log(log, known_schema=graph.schema)) == get_weights(graph)
    with pytest.raises(InputError, match="row 7, column 'amount': the weight is missing"):
        load_log(log + "u3,i1,buy,\n", known_schema=graph.schema)


@pytest.mark.parametrize("event_type", ["View", "view.", "\uff56iew"])
def test_similar_event_types_are_separate_relations_with_a_warning(load_log, caplog, event_type):
    load_log(LOG + "u1,i1,+1,1\nu1,i1,-1,1\n", relation_column="action")
    assert not caplog.text
    assert len(load_log(f"{LOG}u1,i1,{event_type},1\n", relation_column="action").schema.relations) == 3
    assert f"{event_type!r} in 1" in caplog.text


def test_an_empty_relation_is_rejected_or_skipped(load_log, caplog):
    log = LOG + "u9,i9,,7\n,i9,share,7\n"
    with pytest.raises(InputError, match=r"row 7, column 'action': the relation is empty.*--skip-incomplete"):
        load_log(log, relation_column="action")
    graph = load_log(log, relation_column="action", skip_incomplete=True)
    assert get_weights(graph) == get_weights(load_log(relation_column="action"))
    assert "skipped 2 rows" in caplog.text


@pytest.mark.parametrize(
    ("log", "types", "column", "expected"),
    [
        (
            HEADER + "".join(f"u1,i1,a{index},1\n" for index in range(200)),
            TYPES,
            "action",
            "200 distinct values",
        ),
        (LOG, TYPES, "kind", "no edge table has a column 'kind'"),
        (LOG, (*TYPES, "view"), "action", "does not apply to a table that names its relation"),
        (HEADER, TYPES, "action", "has no rows"),
    ],
    ids=["too many values", "no such column", "named relation", "no rows"],
)
def test_an_invalid_relation_column_is_rejected(load_tables, log, types, column, expected):
    with pytest.raises(InputError, match=expected):
        load_tables(edges=log, types=types, relation_column=column)


@pytest.mark.parametrize(
    ("log", "types", "expected"),
    [
        (LOG + "u1,i1,share,6\n", TYPES, "row 7, column 'action': 'share'.* expected one of 'like', 'view'"),
        ("user,item\nu1,i1\n", TYPES, "lacks their relation column 'action'.*--edges user:like:item=FILE"),
        (LOG, (*TYPES, "like"), "given as relation 'like', but its relation column 'action' has 'view'"),
    ],
    ids=["unknown value", "no column", "contradicted relation"],
)
def test_rows_that_do_not_match_the_models_relations_are_rejected(load_tables, schema, log, types, expected):
    with pytest.raises(InputError, match=expected):
        load_tables(edges=log, types=types, known_schema=schema)


def test_selecting_events_or_nodes_removes_the_edges_that_lose_all_events(load_log):
    log = "user,item,ts,amount\nu1,i1,1,2\nu1,i1,5,3\nu2,i1,6,4\nu3,i1,7,0.5\nu2,i2,2,0.5\n"
    graph = load_log(log, time="ts", weight="amount", min_weight=1)
    early_graph = graph.with_events(graph.events.select(graph.events.times < 3))
    assert get_weights(early_graph) == {"to": {("u1", "i1"): 5}}
    assert early_graph.ids.get_ids(early_graph.excluded_edges[0].targets) == ["i2"]
    visible_graph = graph.select_nodes(np.array(get_contents(graph)[0]) != "u1")
    assert get_weights(visible_graph) == {"to": {("u2", "i1"): 4}}
    assert visible_graph.events.times.tolist() == [2, 6, 7]


def test_inspect_counts_events_and_writes_a_config_with_the_relation_column(tmp_path):
    (tmp_path / "log.csv").write_text(LOG)
    config = tmp_path / "graph.toml"
    result = api.inspect_tables(
        edges={TYPES: tmp_path / "log.csv"}, relation_column="action", time="ts", write_config=config
    )
    relation_counts = [
        (relation.name, relation.rows, relation.event_count, relation.count)
        for relation in result.summary.relations
    ]
    assert relation_counts == [("user:like:item", 1, 1, 1), ("user:view:item", 4, 3, 2)]
    assert "user:view:item: 2 undirected edges, 3 events" in result.description
    assert api.inspect_tables(config=config).summary.relations == result.summary.relations


def test_deskdrop_is_read_as_published(data):
    path = data / "deskdrop" / "interactions.csv.gz"
    summary = api.inspect_tables(
        edges={TYPES: path},
        source_column="personId",
        target_column="contentId",
        relation_column="eventType",
        time="timestamp",
    ).summary
    expected = pd.read_csv(path).drop(columns="sessionId").drop_duplicates().eventType.value_counts()
    assert {relation.name: relation.event_count for relation in summary.relations} == {
        f"user:{name}:item": event_count for name, event_count in expected.items()
    }
