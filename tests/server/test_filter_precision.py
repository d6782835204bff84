"""`where` selects the rows that pandas selects, and `columns` returns the values that were written."""

import operator
from decimal import Decimal

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nodekin import Client, Node
from nodekin_server.rpc.server import Settings, run_server
from nodekin_server.store.maintenance import build_store
from nodekin_tables.config import EdgeTable, NodeTable, Tables
from tests.support.cli_runner import run_cli_checked
from tests.support.fixtures import ModelFixture, assert_same, export_by_id

ROW_COUNT = 20
QUERY = np.ones((1, 8), np.float32)
OPERATORS = {"eq": operator.eq, "gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}
NANOSECONDS = 1_700_000_000_123_456_000
# The values of a column differ by less than float64 or microsecond precision.
CHOICES = {
    "single": (np.float32, [9.99, 9.98, 0.1, -0.0, 0.0, 16_777_217.0, np.nan]),
    "half": (np.float16, [9.99, 0.1, 2049.0, 2048.0, np.nan]),
    "double": (np.float64, [9.99, 0.1 + 0.2, 0.3, 1e22, np.nan]),
    "signed": (np.int64, [5, -(2**63), 2**53, 2**53 + 1, *range(NANOSECONDS, NANOSECONDS + 3)]),
    "unsigned": (np.uint64, [0, 2**63 + 1, 2**64 - 2, 2**64 - 1]),
    "price": (object, [Decimal(text) for text in ("9.99", "0.07", "1.15", "-4.35")]),
    "amount": (object, [Decimal("9.99"), *(Decimal(f"1234567890123456.{digits}") for digits in (78, 79, 1))]),
    "moment": (
        "M8[ns]",
        [pandas.Timestamp(sign * NANOSECONDS + step) for sign in (1, -1) for step in (0, 1, 2)],
    ),
}
KINDS = {"signed": "number", "unsigned": "number"}


def generate_frame(rng, prefix, names, is_coarse=False):
    """Returns random rows. With `is_coarse`, each column has its first value in `CHOICES` only."""
    columns = {
        name: pandas.Series(
            [choices[index] for index in rng.integers(0, 1 if is_coarse else len(choices), ROW_COUNT)],
            dtype=dtype,
        )
        for name, (dtype, choices) in CHOICES.items()
        if name in names
    }
    return pandas.DataFrame({"id": [f"{prefix}{index}" for index in range(ROW_COUNT)], **columns})


def write_frame(frame, path):
    if path.suffix == ".csv":
        frame.to_csv(path, index=False)
    else:
        pq.write_table(pa.Table.from_pandas(frame), path)
    return str(path)


def build_test_store(directory, frame, suffix, kinds):
    (directory / "edges.csv").write_text("from,to\nbuilt0,built1\n")
    nodes = NodeTable(write_frame(frame, directory / f"built{suffix}"))
    fixture = ModelFixture.create(
        directory, Tables((nodes,), (EdgeTable(str(directory / "edges.csv")),), kinds=kinds)
    )
    build_store(directory / "store", fixture.model, fixture.graph)
    return directory / "store"


def select_ids(client, name, condition):
    return {hit.id for hit in client.recommend(QUERY, k=1000, where={name: condition})[0]}


def assert_filters_equal_pandas(client, frame):
    for name in frame.columns[1:]:
        literals = [value for value in CHOICES[name][1] if pandas.notna(value)]
        float_literals = [float(NANOSECONDS)] if name == "signed" else []
        for literal in literals + float_literals:
            for operator_name, compare in OPERATORS.items():
                expected = set(frame["id"][compare(frame[name], literal)])
                assert select_ids(client, name, {operator_name: literal}) == expected, (
                    name,
                    operator_name,
                    literal,
                )
        is_either = (frame[name] == literals[1]) | (frame[name] == literals[-1])
        assert select_ids(client, name, [literals[1], literals[-1]]) == set(frame["id"][is_either])


def assert_columns_equal(client, frame):
    hits = client.recommend(QUERY, k=1000, columns=list(frame.columns[1:]))[0]
    for name in frame.columns[1:]:
        values = {hit.id: hit.columns[name] for hit in hits if hit.columns[name] is not None}
        if name == "moment":
            values = {node_id: pandas.Timestamp(text).tz_convert(None) for node_id, text in values.items()}
        elif CHOICES[name][0] is object:
            values = {node_id: Decimal(str(value)) for node_id, value in values.items()}
        assert values == frame.set_index("id")[name].dropna().to_dict()


@pytest.mark.parametrize(
    ("suffix", "names", "is_coarse"),
    [
        (".parquet", list(CHOICES), False),
        (".parquet", ["signed", "unsigned", "amount", "moment"], True),
        (".csv", ["double", "signed", "unsigned", "moment"], False),
    ],
)
def test_values_from_files_upserts_and_ingest_survive_a_checkpoint(
    tmp_path, in_process_checkpoints, suffix, names, is_coarse
):
    rng = np.random.default_rng(0)
    built_frame, upserted_frame, ingested_frame = (
        generate_frame(rng, "built", names, is_coarse),
        generate_frame(rng, "up", names),
        generate_frame(rng, "in", names),
    )
    store_directory = build_test_store(tmp_path, built_frame, suffix, KINDS)
    frame = pandas.concat([built_frame, upserted_frame, ingested_frame], ignore_index=True)
    with run_server(store_directory, Settings()) as server, Client(server.address) as client:
        assert_filters_equal_pandas(client, built_frame)
        client.upsert([Node(row["id"], features=row.drop("id")) for _, row in upserted_frame.iterrows()])
        path = write_frame(ingested_frame, tmp_path / f"ingested{suffix}")
        run_cli_checked(f"ingest --nodes {path} --address {server.address}", tmp_path)
        assert_filters_equal_pandas(client, frame)
        assert_columns_equal(client, frame)
        client.flush()
        embeddings = export_by_id(client)
        client.checkpoint()
    with run_server(store_directory, Settings()) as server, Client(server.address) as client:
        assert_filters_equal_pandas(client, frame)
        assert_columns_equal(client, frame)
        assert_same(export_by_id(client), embeddings)


def test_large_integers_accept_ranges_without_a_column_kind(tmp_path):
    frame = generate_frame(np.random.default_rng(1), "built", ["signed", "unsigned"])
    with (
        run_server(build_test_store(tmp_path, frame, ".parquet", {}), Settings()) as server,
        Client(server.address) as client,
    ):
        for name in ("signed", "unsigned"):
            for literal in CHOICES[name][1]:
                assert select_ids(client, name, {"gt": literal}) == set(frame["id"][frame[name] > literal])
        hits = client.recommend(QUERY, k=ROW_COUNT, columns=["signed"])[0]
        assert {hit.id: int(hit.columns["signed"]) for hit in hits} == dict(zip(frame["id"], frame["signed"]))
