"""The column encoders, and the lookup of node vectors."""

import msgspec
import numpy as np
import pyarrow as pa
import pytest

from nodekin_graph.features.encoders import ENCODERS, Encoder
from nodekin_graph.features.node_vectors import NodeVectors
from nodekin_graph.parsing import parse_column
from nodekin_graph.schema import Column

SAMPLES = {
    "number": ["1", "2", "30"],
    "date": ["2024-01-01", "2024-06-01", "2025-01-01"],
    "vector": ["1 2", "3 5", "0 1"],
    "category": ["a", "b", "c"],
    "tags": ["a|b", "b", "c"],
    "text": ["Red cup", "blue cup", "中国 hat"],
}


def encode_values(column_kind, training_values, values):
    """Encodes `values` with an encoder that was fitted, serialized and decoded."""
    column = Column("c", column_kind, 2)
    encoder = ENCODERS[column_kind].fit("c", parse_column(pa.array(training_values), column))
    decoded_encoder = msgspec.json.decode(msgspec.json.encode(encoder), type=Encoder)
    encoded_rows = np.zeros((len(values), decoded_encoder.width), np.float32)
    decoded_encoder.encode(parse_column(pa.array(values), column), encoded_rows)
    return encoded_rows


@pytest.mark.parametrize("column_kind", ENCODERS)
def test_distinct_values_have_distinct_rows_and_a_null_has_a_zero_row(column_kind):
    rows = encode_values(column_kind, SAMPLES[column_kind], [*SAMPLES[column_kind], None])
    assert len(np.unique(rows, axis=0)) == 4
    assert not rows[-1].any()


@pytest.mark.parametrize("column_kind", ["category", "tags", "text"])
def test_an_unseen_token_has_a_zero_row(column_kind):
    assert not encode_values(column_kind, SAMPLES[column_kind], ["unseen"]).any()


@pytest.mark.parametrize("column_kind", ENCODERS)
def test_an_encoder_fitted_on_nulls_or_a_constant_gives_finite_rows(column_kind):
    for training_values in ([None, None], SAMPLES[column_kind][:1] * 2):
        assert np.isfinite(encode_values(column_kind, training_values, SAMPLES[column_kind])).all()


def test_features_of_different_magnitudes_are_standardized_to_one_scale():
    rows = np.random.default_rng(0).normal([1e6, 1], [1e4, 0.1], (200, 2))
    assert encode_values("vector", rows.tolist(), rows.tolist()).std(axis=0) == pytest.approx(
        [1, 1], abs=0.01
    )
    for column in rows.T.tolist():
        assert 0.7 < encode_values("number", column, column)[:, 1].std() < 1.4


def test_every_format_of_a_timestamp_parses_to_the_same_value():
    timestamps = ["2024-03-31T12:00:00", "2024-03-31 14:00:00+02:00", "2024-03-31T12:00:00Z", "1711886400"]
    assert len(parse_column(pa.array(timestamps), Column("c", "date")).unique()) == 1


def test_known_vectors_are_found_by_hash():
    vectors = np.array([[1.5, -2], [0, -0.0], [1e-6, 3]], np.float16)
    node_vectors = NodeVectors.from_arrays(np.array([2**63 + 1, 9, 5], np.uint64), vectors)
    output_rows = np.zeros((5, 3), np.float32)
    hashes = np.array([5, 2**63, 9, 2**64 - 1, 2**63 + 1], np.uint64)
    assert node_vectors.copy_vectors(hashes, output_rows, 1).tolist() == [True, False, False, False, True]
    assert node_vectors.contains_hashes(hashes).tolist() == [True, False, True, False, True]
    has_vector = node_vectors.copy_vectors(hashes, np.zeros((5, 9), np.float32))
    assert node_vectors.are_new(hashes).tolist() == (~has_vector).tolist()
    np.testing.assert_array_equal(output_rows[[4, 2, 0], 1:], vectors)
    assert not output_rows[[1, 3]].any()
