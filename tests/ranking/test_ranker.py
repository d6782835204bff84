"""A trained ranker, on a log in which groups, trends, sequences and repeats each predict a purchase."""

import shutil
from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import Mock

import numba
import numpy as np
import pandas
import pytest

from nodekin import Client, Node, Ref
from nodekin_api import LocalClient, build_store, train
from nodekin_api.table_arguments import resolve_tables
from nodekin_graph.model.directory import Model
from nodekin_graph.model.ranker import RankerConfig
from nodekin_graph.ranking import event_lists, trending
from nodekin_models.data.splits import GraphSplit
from nodekin_models.ranking.examples import label_candidates
from nodekin_models.ranking.later_events import EventReplay, select_half_lives
from nodekin_models.recipe import parse_recipe
from nodekin_models.training import trainer
from nodekin_server.engine import new_item_share, reranking
from nodekin_server.rpc.server import Settings, run_server
from tests.server.conftest import in_process_checkpoints, log_url  # noqa: F401

USER_COUNT, ITEM_COUNT, GROUP_COUNT = 240, 600, 6
EVENT_COUNT, TRAINING_COUNT = 9000, 8000
USERS = [Ref(str(user), "user") for user in range(0, USER_COUNT, 8)]
ITEMS = pandas.DataFrame(
    {"id": np.arange(ITEM_COUNT).astype(str), "group": np.arange(ITEM_COUNT) % GROUP_COUNT}
)
OPTIONS = {"dim": 16, "spectral_rank": 8, "epochs": 1}


def generate_log():
    """A user takes an item of their group, a current item, the successor of their last one, or one again."""
    rng, histories, rows = np.random.default_rng(0), [[] for _ in range(USER_COUNT)], []
    for time, user in enumerate(rng.integers(USER_COUNT, size=EVENT_COUNT).tolist()):
        history, draw = histories[user], rng.random()
        if draw < 0.3:
            item = time * ITEM_COUNT // EVENT_COUNT - int(rng.integers(5))
        elif draw < 0.6 and history:
            item = history[-1] + 7 * GROUP_COUNT
        elif draw < 0.75 and history:
            item = rng.choice(history)
        else:
            item = user % GROUP_COUNT + GROUP_COUNT * int(ITEM_COUNT // GROUP_COUNT * rng.random() ** 2)
        history.append(item % ITEM_COUNT)
        rows.append((str(user), str(history[-1]), "view" if rng.random() < 0.2 else "buy", time))
    return pandas.DataFrame(rows, columns=["user", "item", "kind", "time"])


LOG = generate_log()


def to_tables(log):
    columns = {"source_column": "user", "target_column": "item", "relation_column": "kind", "time": "time"}
    return {"nodes": {"item": ITEMS}, "keep": "group", "edges": {("user", "item"): log}, **columns}


def write_events(client, log):
    client.add_edges(log, ("user", "item"))


def get_ids(results):
    return [[hit.id for hit in hits] for hits in results]


def assert_same_hits(results, expected_results):
    assert get_ids(results) == get_ids(expected_results)
    for hits, expected_hits in zip(results, expected_results):
        assert [hit.score for hit in hits] == pytest.approx([hit.score for hit in expected_hits], abs=1e-3)


@pytest.fixture(scope="module")
def built_store(tmp_path_factory):
    directory, tables = tmp_path_factory.mktemp("ranker"), to_tables(LOG[:TRAINING_COUNT])
    train(**tables, **OPTIONS, target_relation="buy", compare=False, output_directory=directory / "model")
    assert Model.open(directory / "model").manifest.ranker
    build_store(directory / "model", **tables, output_directory=directory / "store")
    return directory / "store"


@pytest.fixture(scope="module")
def client(built_store, tmp_path_factory):
    """A client of a store that no test writes to."""
    with LocalClient(shutil.copytree(built_store, tmp_path_factory.mktemp("ranker") / "store")) as client:
        yield client


@pytest.fixture
def store(built_store, tmp_path):
    return shutil.copytree(built_store, tmp_path / "store")


def test_two_stages_beat_the_embedding_and_trending_in_a_replay(store):
    hit_counts = {"two stages": 0, "embedding": 0, "trending": 0}
    with LocalClient(store) as client:
        for start in range(TRAINING_COUNT, EVENT_COUNT, 100):
            window = LOG[start : start + 100]
            queries = [Ref(user, "user") for user in window.user]
            trending_items = LOG[start - 100 : start].item.value_counts().index[:10]
            hit_counts["trending"] += window.item.isin(trending_items).sum()
            for method, rerank in (("two stages", True), ("embedding", False)):
                results = client.recommend(queries, "item", rerank=rerank, exclude_neighbors=False)
                hit_counts[method] += sum(item in ids for item, ids in zip(window.item, get_ids(results)))
            write_events(client, window)
            client.flush()
    assert hit_counts["two stages"] > 1.5 * max(hit_counts["embedding"], hit_counts["trending"])


def test_vectors_an_explicit_metric_other_types_and_rerank_false_give_nearest_neighbors(client):
    ids, embeddings = zip(*((batch.ids, batch.embeddings) for batch in client.export("item")))
    vectors = client.embed(USERS)
    expected_ids = np.concatenate(ids)[np.argsort(-vectors @ np.concatenate(embeddings).T)[:, :5]].tolist()
    options = {"type": "item", "k": 5, "exclude_neighbors": False}
    assert get_ids(client.recommend(vectors, **options)) == expected_ids
    assert get_ids(client.recommend(USERS, rerank=False, **options)) == expected_ids
    assert get_ids(client.recommend(USERS, metric="dot", **options)) == expected_ids
    assert get_ids(client.recommend(USERS, **options)) != expected_ids
    item = Ref("5", "item")
    assert_same_hits(
        client.recommend([item, USERS[0]], "item"),
        [*client.recommend([item], "item", rerank=False), *client.recommend(USERS[:1], "item")],
    )


def test_hits_depend_on_neither_k_nor_the_batch_and_include_every_eligible_item(client):
    results = client.recommend(USERS, "item", ITEM_COUNT)
    log = LOG[:TRAINING_COUNT]
    for user, hits in zip(USERS, results):
        assert sorted(hit.id for hit in hits) == sorted(set(ITEMS.id) - set(log.item[log.user == user.id]))
        assert np.diff([hit.score for hit in hits]).max() <= 0
    for k in (1, 10, 300):
        assert_same_hits(client.recommend(USERS, "item", k), [hits[:k] for hits in results])
    assert_same_hits(client.recommend(USERS[3:4], "item", 20, offset=120), [results[3][120:140]])
    assert_same_hits(client.recommend(USERS * 10, "item"), [hits[:10] for hits in results] * 10)


@pytest.mark.parametrize("groups", [[1], [0, 2, 3, 5]])
def test_filters_and_among_restrict_every_source_of_candidates(client, groups):
    ids = ITEMS.id[ITEMS.group.isin(groups)].tolist()
    queries = [*USERS, Node(type="user")]
    for options in ({"where": {"group": groups}}, {"among": ids}, {"among": [ids] * len(queries)}):
        results = client.recommend(queries, "item", 30, exclude=ids[:50], explain=True, **options)
        assert all(len(hits) == 30 and {hit.id for hit in hits} <= set(ids[50:]) for hits in results)
        assert {"co-occurrence", "trending"} <= {hit.reason.source for hits in results for hit in hits}


def test_a_rule_that_retrieves_deeper_ranks_the_candidates_once(client, monkeypatch):
    (ranking,) = get_ids(client.recommend(USERS[:1], "item", ITEM_COUNT))
    groups = [int(item_id) % GROUP_COUNT for item_id in ranking]
    expected_ids = [item_id for i, item_id in enumerate(ranking) if groups[:i].count(groups[i]) < 50]
    compute_candidates = Mock(wraps=reranking.compute_candidates)
    monkeypatch.setattr(reranking, "compute_candidates", compute_candidates)
    options = {"type": "item", "max_per": {"group": 50}, "offset": 280}
    assert get_ids(client.recommend(USERS[:1], **options)) == [expected_ids[280:290]]
    assert compute_candidates.call_count == 1
    assert get_ids(client.recommend(USERS[:2], **options))[0] == expected_ids[280:290]


def test_an_anonymous_query_gets_what_is_trending_now(store):
    with LocalClient(store) as client:
        (hits,) = client.recommend([Node(type="user")], "item", 3)
        current_items = {str(TRAINING_COUNT * ITEM_COUNT // EVENT_COUNT - age) for age in range(5)}
        assert current_items & {hit.id for hit in hits}
        assert not current_items & set(LOG[:TRAINING_COUNT].item.value_counts()[:20].index)
        pairs = [(str(user), "launch") for user in range(12)]
        client.add_edges(pairs, ("user", "item"), relation="buy", times=TRAINING_COUNT + 20)
        assert "launch" in get_ids(client.recommend([Node(type="user")], "item", 3))[0]
        client.delete([Ref("launch", "item")])
        assert_same_hits(client.recommend([Node(type="user")], "item", 3), [hits])


def test_the_latest_neighbor_of_a_session_weighs_most(client):
    def get_successor_scores(sessions, create_query):
        """Returns [sessions, 3]: the score of the successor of each item of each session."""
        successors = [[str(item + 7 * GROUP_COUNT) for item in session] for session in sessions]
        results = client.recommend(
            list(map(create_query, sessions)), "item", among=successors, exclude_neighbors=False
        )
        return np.array(
            [
                [{hit.id: hit.score for hit in hits}[id] for id in ids]
                for hits, ids in zip(results, successors)
            ]
        )

    sessions = [[item, item + 101, item + 203] for item in range(20, 60)]
    forward = get_successor_scores(
        sessions, lambda items: Node(type="user", neighbors=items, relations="buy")
    )
    reverse = get_successor_scores(
        sessions, lambda items: Node(type="user", neighbors=items[::-1], relations="buy")
    )
    assert np.mean(forward[:, 2] - forward[:, 0] > reverse[:, 2] - reverse[:, 0]) > 0.9
    times = [TRAINING_COUNT + 3, TRAINING_COUNT + 2, TRAINING_COUNT + 1]
    dated = get_successor_scores(
        sessions, lambda items: Node(type="user", neighbors=items, relations="buy", times=times)
    )
    ascending = get_successor_scores(
        sessions, lambda items: Node(type="user", neighbors=items[::-1], relations="buy", times=times[::-1])
    )
    np.testing.assert_allclose(dated, ascending, atol=1e-3)
    assert np.mean(forward[:, 2] - forward[:, 0] > dated[:, 2] - dated[:, 0]) > 0.9


def test_a_session_adds_to_a_stored_node_without_changing_it(client):
    items = range(20, 60)
    successors = [str(item + 7 * GROUP_COUNT) for item in items]
    (plain_ids,) = get_ids(client.recommend(USERS[:1], "item", 20))
    queries = [USERS[0].with_neighbors([item], relations="buy") for item in items]
    results = get_ids(client.recommend(queries, "item", 20))
    hit_count = sum(successor in ids for successor, ids in zip(successors, results))
    assert hit_count > len(items) / 2 > 2 * len(set(successors) & set(plain_ids))
    assert get_ids(client.recommend(USERS[:1], "item", 20)) == [plain_ids]


def test_earlier_purchases_are_recommended_only_on_request(client):
    log = LOG[:TRAINING_COUNT]
    for exclude_neighbors, expected_kinds in ((True, set()), (["buy"], {"view"}), (False, {"buy", "view"})):
        results = client.recommend(USERS, "item", 20, exclude_neighbors=exclude_neighbors)
        pairs = {(user.id, hit.id) for user, hits in zip(USERS, results) for hit in hits}
        assert {row.kind for row in log.itertuples() if (row.user, row.item) in pairs} == expected_kinds


def test_contributions_sum_to_the_score_and_name_the_cause(client):
    results = client.recommend([*USERS, Node(type="user")], "item", 250, explain=True, negative=["7"])
    for hit in (hit for hits in results for hit in hits):
        assert sum(hit.reason.contributions.values()) == pytest.approx(hit.score, abs=1e-3)
    reason = client.recommend([Node(type="user")], "item", explain=True)[0][0].reason
    contributions = reason.contributions | {"baseline": 0}
    assert (reason.source, max(contributions, key=contributions.get)) == ("trending", "trend")


def test_negative_examples_demote_similar_items(client):
    def count_group_hits(**options):
        results = client.recommend(USERS[::3], "item", 20, **options)  # these users are in group 0
        return sum(int(hit.id) % GROUP_COUNT == 0 for hits in results for hit in hits)

    assert count_group_hits(negative=["0", "6", "12"]) < 0.8 * count_group_hits(exclude=["0", "6", "12"])


def test_a_flush_fits_the_table_again_and_restarts_and_checkpoints_keep_the_ranking(
    built_store,
    store,
    tmp_path,
    in_process_checkpoints,  # noqa: F811
):
    with LocalClient(store) as client:
        write_events(client, LOG[TRAINING_COUNT:].sample(frac=1, random_state=0))
        assert client.flush().position == 3  # one write for each relation, and the table
        updated_results = client.recommend(USERS, "item")
        client.delete([Ref("0", "item"), Ref("1", "user")])
        client.add_edges([("2", "0"), ("3", "0")], ("user", "item"), relation="buy")
        client.flush()
        expected_results = client.recommend(USERS, "item", 50)
    for _ in range(2):
        with LocalClient(store) as client:
            assert_same_hits(client.recommend(USERS, "item", 50), expected_results)
            client.checkpoint()
            assert_same_hits(client.recommend(USERS, "item", 50), expected_results)
    build_store(built_store.with_name("model"), **to_tables(LOG), output_directory=tmp_path / "fresh")
    with LocalClient(tmp_path / "fresh") as client:
        assert_same_hits(updated_results, client.recommend(USERS, "item"))


def test_replicas_rank_alike_whenever_each_takes_its_checkpoint(built_store, log_url, tmp_path):  # noqa: F811
    with ExitStack() as stack:
        copies = [shutil.copytree(built_store, tmp_path / name) for name in ("first", "second")]
        servers = [stack.enter_context(run_server(copy, Settings(log_url=log_url))) for copy in copies]
        first, second = (stack.enter_context(Client(server.address)) for server in servers)
        write_events(first, LOG[TRAINING_COUNT:-100])
        first.flush()
        write_events(second, LOG[-100:])
        second.checkpoint()
        assert first.flush().position == second.flush().position == 5
        assert_same_hits(first.recommend(USERS, "item", 50), second.recommend(USERS, "item", 50))


def load_graph(log):
    return resolve_tables(None, **to_tables(log)).load_graph()


def test_no_later_event_reaches_the_features_of_a_replayed_query():
    def compute_features(graph):
        channel = GraphSplit.from_target(graph, None, "buy").channel
        config = RankerConfig(graph.schema.channels.index(channel), select_half_lives(graph, channel))
        replay = EventReplay(graph, config, np.random.default_rng(0))
        replay.times = np.array([6000.0, 6100.0])
        for queries in replay.iterate_queries():
            nodes, no_links = (
                np.arange(*graph.bounds[channel.destination :][:2]),
                queries.sessions.select(slice(0)),
            )
            queries = queries._replace(
                nodes=nodes, is_stored=nodes >= 0, sessions=no_links, excluded=no_links
            )
            yield label_candidates(queries._replace(ground_truth=no_links)).candidates.features

    altered_log = LOG.copy()
    altered_log.loc[6000:, "item"] = np.roll(LOG.item[6000:], 17)
    features, altered_features = (list(compute_features(load_graph(log))) for log in (LOG, altered_log))
    np.testing.assert_array_equal(features[0], altered_features[0])
    assert not np.array_equal(features[1], altered_features[1])


@pytest.mark.parametrize("is_timed", [True, False])
def test_no_edge_of_a_held_out_node_reaches_the_ranker(is_timed):
    def fit_ranker(log):
        tables = to_tables(log) | ({} if is_timed else {"time": None})
        graph = resolve_tables(None, **tables).load_graph()
        is_held_out = np.isin(graph.ids.get_ids(np.arange(graph.count)), held_out_users)
        is_held_out &= graph.ids.types[: graph.count] == graph.schema.get_type_index("user")
        return trainer.train(
            replace(graph, held_out=is_held_out), parse_recipe(OPTIONS)
        ).bundle.manifest.ranker

    log, held_out_users = LOG[:4000].copy(), [str(user) for user in range(40)]
    ranker = fit_ranker(log)
    assert bool(ranker.config.half_lives) == is_timed
    is_altered = log.user.isin(held_out_users)
    log.loc[is_altered, "item"] = np.roll(log.item[is_altered], 17)
    assert fit_ranker(log) == ranker


def test_a_model_has_no_ranker_if_its_graph_is_too_small_or_if_none_is_requested():
    outcome = trainer.train(load_graph(LOG[:150]), parse_recipe(OPTIONS))
    assert outcome.bundle.manifest.ranker is None
    assert outcome.ranker.description.startswith("the model has no ranker, because the graph gives")
    assert (
        trainer.train(
            load_graph(LOG[:4000]), parse_recipe(OPTIONS | {"ranker": False})
        ).bundle.manifest.ranker
        is None
    )


def test_a_temporal_model_gets_a_ranker():
    graph = resolve_tables(None, **to_tables(LOG[:4000])).load_graph(temporal=True)
    outcome = trainer.train(graph, parse_recipe({"model": "tgn", "dim": 8, "memory": 8, "epochs": 1}))
    assert outcome.bundle.manifest.ranker.config.half_lives


def test_without_times_new_items_get_their_share_of_the_hits(tmp_path):
    is_new = ITEMS.id.astype(int) % 10 == 9
    new_ids = set(ITEMS.id[is_new])
    tables = to_tables(LOG[~LOG.item.isin(new_ids)]) | {"nodes": {"item": ITEMS[~is_new]}, "time": None}
    train(**tables, **OPTIONS, compare=False, output_directory=tmp_path / "model")
    build_store(tmp_path / "model", **tables, output_directory=tmp_path / "store")
    users = [Ref(str(user), "user") for user in range(USER_COUNT)]
    with LocalClient(tmp_path / "store") as client:
        client.upsert(ITEMS[is_new], "item")
        results = client.recommend(users, "item", explain=True)
        new_hits = [hit for hits in results for hit in hits if hit.id in new_ids]
        assert 0.05 < len(new_hits) / (10 * USER_COUNT) < 0.2
        assert {hit.reason.source for hit in new_hits} == {"new"}
        all_results = client.recommend(users[:40], "item", ITEM_COUNT, exclude_neighbors=False)
        assert all(sorted(ids) == sorted(ITEMS.id) for ids in get_ids(all_results))
        assert all(np.diff([hit.score for hit in hits]).max() <= 0 for hits in all_results)
        first_results = client.recommend(users[:40], "item", 20, exclude_neighbors=False)
        assert_same_hits(first_results, [hits[:20] for hits in all_results])
        filtered_results = client.recommend(users, "item", where={"group": 1}, columns=["group"])
        assert {int(hit.columns["group"]) for hits in filtered_results for hit in hits} == {1}


def test_the_kernels_of_later_calls_are_loaded_at_startup(built_store, tmp_path, monkeypatch):
    kernels = []
    for module, name in (
        (event_lists, "_remove_events"),
        (trending, "_update_lists"),
        (new_item_share, "_merge_items"),
    ):
        kernels.append(Mock(wraps=getattr(module, name)))
        monkeypatch.setattr(module, name, kernels[-1])
    with LocalClient(shutil.copytree(built_store, tmp_path / "store")) as client:
        assert all(kernel.called for kernel in kernels)
        client.delete(USERS[:2])
    for kernel in kernels:
        assert len({tuple(map(numba.typeof, call.args)) for call in kernel.call_args_list}) == 1
