"""The input bounds, which prevent a node with extreme features from being a hit of most queries."""

import random

import numpy as np
import pyarrow as pa
import pytest

from nodekin import InvalidArgumentError, Node, Ref
from nodekin_export import save_model
from nodekin_graph.features.encoders import NumberEncoder, VectorEncoder
from nodekin_graph.parsing import to_vector_array
from nodekin_models.recipe import parse_recipe
from nodekin_models.training.trainer import train
from nodekin_server.store.maintenance import build_store
from nodekin_tables.config import EdgeTable, NodeTable, Tables
from nodekin_tables.loader import load_graph
from tests.conftest import serve_and_connect
from tests.support.fixtures import write_csv

USER_COUNT, ITEM_COUNT, GROUP_COUNT = 400, 400, 8
POPULAR_WORDS = [f"popular{index}" for index in range(12)]


def generate_shop(directory, temporal=False):
    """Returns a graph and its item rows. Users prefer their group's items, and titles with a popular word."""
    rng, vector_rng = random.Random(0), np.random.default_rng(0)
    centers, items = vector_rng.standard_normal((GROUP_COUNT, 8)), []
    for index in range(ITEM_COUNT):
        words = [f"group{index % GROUP_COUNT}", *(f"filler{rng.randrange(40)}" for _ in range(3))]
        popular_word = rng.choice(POPULAR_WORDS)
        if index % 5 == 0:
            words.append(popular_word)
        vector = 3 + centers[index % GROUP_COUNT] + vector_rng.standard_normal(8)
        items.append((index, " ".join(words), vector.round(3).tolist()))
    purchases = []
    for user_id in range(USER_COUNT):
        weights = [
            (1 + 9 * (item_id % 5 == 0)) * (1 + 20 * ((item_id - user_id) % GROUP_COUNT == 0))
            for item_id, *_ in items
        ]
        purchases += [
            (user_id, item_id, rng.random()) for item_id in rng.choices(range(ITEM_COUNT), weights, k=10)
        ]
    tables = Tables(
        (NodeTable(write_csv(directory / "items.csv", "id,title,image", items), "item"),),
        (EdgeTable(write_csv(directory / "purchases.csv", "user,item,time", purchases), "user", "item"),),
        time="time",
    )
    return load_graph(tables, temporal=temporal), items


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shop")
    graph, items = generate_shop(directory)
    bundle = train(graph, parse_recipe({"dim": 32, "epochs": 4, "learning_rate": 0.005})).bundle
    build_store(directory / "store", save_model(*bundle, directory / "model"), graph)
    with serve_and_connect(directory / "store") as client:
        yield client, items, bundle, graph


def measure_user_fraction(client, item_id, features):
    """Upserts the item, and returns the fraction of users whose top 10 hits contain it."""
    client.upsert([Node(item_id, type="item", features=features)])
    hit_lists = client.recommend([Ref(str(user), "user") for user in range(USER_COUNT)], "item")
    client.delete([Ref(item_id, "item")])
    return np.mean([item_id in {hit.id for hit in hits} for hits in hit_lists])


def test_a_vector_with_the_wrong_scale_is_recommended_to_few_users(shop):
    client, items, _, _ = shop
    user_fractions = [
        measure_user_fraction(client, "new", {"title": title, "image": 255 * np.array(image)})
        for _, title, image in items[1:5]
    ]
    assert max(user_fractions) < 0.15


def test_a_title_of_popular_words_raises_scores_no_more_than_a_regular_title(shop):
    client, items, _, _ = shop
    mean_user_embedding = client.embed([Ref(str(user), "user") for user in range(USER_COUNT)]).mean(axis=0)

    def compute_scores(titles):
        return (
            client.embed([Node(type="item", features={"title": title}) for title in titles])
            @ mean_user_embedding
        )

    popular_word_titles = [" ".join(POPULAR_WORDS[:word_count]) for word_count in (4, 8, 12)]
    ordinary_scores = compute_scores([title for _, title, _ in items])
    assert compute_scores(popular_word_titles).max() <= ordinary_scores.max()
    assert max(measure_user_fraction(client, "new", {"title": title}) for title in popular_word_titles) < 0.15


def test_text_bounds_change_no_training_node(shop):
    _, _, bundle, graph = shop
    assert bundle.manifest.text_bounds
    bounded_layout = bundle.manifest.build_layout(bundle.assets)
    unbounded_layout = bundle.manifest.__replace__(text_bounds=()).build_layout(bundle.assets)
    rows = [
        layout.encode_span(graph, 0, graph.count)[graph.get_linked_mask()]
        for layout in (bounded_layout, unbounded_layout)
    ]
    np.testing.assert_allclose(*rows, atol=1e-5)


def test_a_temporal_model_gets_a_text_bound(tmp_path):
    graph, _ = generate_shop(tmp_path, temporal=True)
    (text_bound,) = train(
        graph, parse_recipe({"model": "tgat", "dim": 8, "epochs": 1})
    ).bundle.manifest.text_bounds
    slopes = np.frombuffer(text_bound.query_slopes, "<f2")
    assert (text_bound.column, np.isfinite(slopes).all(), slopes.any()) == ("title", True, True)


def test_an_outlier_in_training_does_not_set_the_limits():
    rows = np.random.default_rng(0).standard_normal((1000, 16)).astype(np.float32)
    rows[0] *= 1e4
    vectors, number_column = to_vector_array(rows), pa.array(rows[:, 0].astype(np.float64))
    for encoder, values in (
        (VectorEncoder.fit("x", vectors), vectors),
        (NumberEncoder.fit("x", number_column), number_column),
    ):
        encoded_rows = np.zeros((len(rows), encoder.width), np.float32)
        encoder.encode(values, encoded_rows)
        norms = np.linalg.norm(encoded_rows, axis=1)
        assert norms[0] < 1.6 * norms[1:].max()


@pytest.mark.parametrize("features", [{"size": [255, 510, 765]}, {"price": 1e12}])
def test_a_store_of_an_older_model_rejects_values_that_it_cannot_clip(unpack_release, features):
    with serve_and_connect(unpack_release("1d15d0c") / "sage-store") as client:
        position = client.info().position
        with pytest.raises(InvalidArgumentError, match=f"feature '{next(iter(features))}' is too large"):
            client.upsert([Node("new", type="item", features=features)])
        assert client.info().position == position
        client.upsert([Node("new", type="item", features={"size": [12, 0, 15], "price": 5000})])
