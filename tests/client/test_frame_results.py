"""Results convert to equal pandas, Polars and Arrow tables."""

import sys
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from nodekin import Hit, Node, Prediction, Predictions, Recommendations, Ref

pytestmark = pytest.mark.each_client

CONVERSIONS = {
    "to_pandas": lambda frame: pa.Table.from_pandas(frame),
    "to_polars": lambda frame: frame.to_arrow(),
    "to_arrow": lambda table: table,
}


@pytest.fixture(params=CONVERSIONS)
def to_columns(request):
    """Converts a result with one library, and returns the table as lists by column name."""
    return lambda result: CONVERSIONS[request.param](getattr(result, request.param)()).to_pydict()


def create_recommendations(name, values):
    recommendations = Recommendations([[Hit("1", "item", 0.5, {name: value}) for value in values]])
    recommendations.column_names = [name]
    return recommendations


def test_results_of_a_server_convert(get_fixture, serve, to_columns):
    client = serve(get_fixture("shop"))
    queries = [Ref("1", "user"), Node(type="user"), Node(type="user", neighbors=["1"], relations="viewed")]
    names = ["brand", "tags", "price", "added"]
    recommendations = client.recommend(
        queries, "item", among=[[], list(range(40)), ["2"]], k=30, columns=names
    )
    hits = [*recommendations[1], *recommendations[2]]
    assert list(to_columns(recommendations).items()) == [
        ("query_index", [1] * 30 + [2]),
        ("rank", [*range(1, 31), 1]),
        ("id", [hit.id for hit in hits]),
        ("type", ["item"] * 31),
        ("score", [hit.score for hit in hits]),
        *((name, [hit.columns[name] for hit in hits]) for name in names),
    ]

    embeddings = client.embed(queries)
    assert to_columns(embeddings) == {"query_index": [0, 1, 2], "embedding": embeddings.tolist()}
    assert to_columns(embeddings[1])["embedding"] == [embeddings[1].tolist()]
    assert to_columns(embeddings[::2, :3])["embedding"] == embeddings[::2, :3].tolist()

    (batch,) = client.export("item")
    assert to_columns(batch) == {
        "type": ["item"] * 40,
        "id": batch.ids,
        "embedding": batch.embeddings.tolist(),
    }

    explanations = client.explain(queries[1:])
    neighbors = [neighbor for explanation in explanations for neighbor in explanation.neighbors]
    assert to_columns(explanations) == {
        "query_index": [0, 1, 1],
        "id": [None, None, "1"],
        "type": ["user", "user", "item"],
        "relation": [None, None, "viewed"],
        "weight": [neighbor.weight for neighbor in neighbors],
    }
    assert to_columns(explanations[1])["id"] == [None, "1"]

    for empty_result, column_count in (
        (client.recommend(queries, "item", among=[], columns=["price"]), 6),
        (client.embed([]), 2),
        (client.explain([]), 5),
        (Predictions(), 4),
    ):
        assert list(to_columns(empty_result).values()) == [[]] * column_count


def test_predictions_convert(to_columns):
    predictions = Predictions(
        [Prediction("a", 0.25, [], {"a": 0.25, "b": 0}), Prediction("b", 1, ["a", "b"], {"a": 0.75, "b": 1})]
    )
    assert to_columns(predictions) == {
        "query_index": [0, 1],
        "label": ["a", "b"],
        "probability": [0.25, 1],
        "labels": [[], ["a", "b"]],
        "probability_a": [0.25, 0.75],
        "probability_b": [0, 1],
    }


@pytest.mark.parametrize(
    "values",
    [[2**60 + 1, None], [2**64 + 1, 1], [2**60 + 1, 0.5, None], [Decimal("0.12345678901234567891"), 2]],
)
def test_exact_numbers_are_not_rounded(to_columns, values):
    assert to_columns(create_recommendations("price", values))["price"] == values


def test_requested_column_does_not_replace_a_standard_column(to_columns):
    columns = to_columns(create_recommendations("score", [9.0]))
    assert (columns["score"], columns["stored_score"]) == ([0.5], [9.0])


def test_tables_do_not_share_memory_with_embeddings(get_fixture, serve):
    embeddings = serve(get_fixture("plain")).embed([Ref("n1")])
    table, expected = embeddings.to_arrow(), np.array(embeddings).tolist()
    embeddings[:] = 0
    assert table["embedding"].to_pylist() == expected
    assert table.schema.field("embedding").type == pa.list_(pa.float32(), 8)


@pytest.mark.parametrize(
    ("method", "library"), [("to_pandas", "pandas"), ("to_polars", "polars"), ("to_arrow", "pyarrow")]
)
def test_missing_library_is_named(monkeypatch, method, library):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ImportError, match=rf"{method}\(\) requires {library}; install it"):
        getattr(Recommendations(), method)()
