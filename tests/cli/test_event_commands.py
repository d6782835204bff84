"""`ingest` and the write commands with times, relations and increments."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace

from nodekin_api import LocalClient, edge_batches, ingest
from nodekin_graph.errors import InputError, UserError
from nodekin_graph.files.checksums import write_metadata
from nodekin_graph.model.manifest import MANIFEST_FILE, Comparison
from nodekin_tables.config import Tables
from nodekin_tables.loader import load_graph
from tests.conftest import serve_and_connect
from tests.support.checkpoints import run_checkpoints_in_process
from tests.support.cli_runner import run_cli, run_cli_checked
from tests.support.event_logs import (
    START,
    TYPES,
    build_log_store,
    generate_log,
    read_store,
    replace_edge_table,
    summarize_log,
)
from tests.support.fixtures import assert_same, export_by_id

LOG = generate_log()


@pytest.fixture
def store(get_fixture, tmp_path, monkeypatch):
    """A store with the shop's nodes and no edges. Each ingest takes several writes for each relation."""
    monkeypatch.setattr(edge_batches, "EDGES_PER_WRITE", 25)
    return build_log_store(get_fixture("shop"), tmp_path / "store", LOG[:0], min_weight=4, aggregate="sum")


@pytest.mark.parametrize("increment", [False, True])
def test_ingesting_an_unsorted_log_twice_equals_a_build(get_fixture, store, tmp_path, increment):
    built_store = build_log_store(get_fixture("shop"), tmp_path / "built", LOG, min_weight=4, aggregate="sum")
    weights, events = summarize_log(LOG)
    with LocalClient(store) as client, LocalClient(built_store) as built_client:
        for _ in range(2):
            result = ingest(client, edges={TYPES: LOG}, increment=increment)
            assert (result.edge_count, result.event_count) == (len(weights), len(events))
            assert read_store(store) == (weights, events)
        assert_same(export_by_id(client), export_by_id(built_client))


def test_increments_are_summed_and_a_retry_completes_a_failed_ingest(store):
    later_log = generate_log(seed=1).sort_values("when")
    later_log.loc[later_log[later_log.action == "rated"].index[-1], "item"] = "new"
    with LocalClient(store) as client:
        ingest(client, edges={TYPES: LOG}, increment=True)
        with pytest.raises(UserError, match=r"'new'.* [1-9] writes were stored"):
            ingest(client, edges={TYPES: later_log}, increment=True, create_missing=False)
        ingest(client, nodes={"item": pd.DataFrame({"id": ["new"]})})
        ingest(client, edges={TYPES: later_log}, increment=True, create_missing=False)
        assert read_store(store) == summarize_log(pd.concat([LOG, later_log]))
        ingest(client, edges={TYPES: LOG}, increment=True, idempotency_key="again")
        assert read_store(store) == summarize_log(pd.concat([LOG, later_log, LOG]))
        with pytest.raises(InputError, match=r"--increment sums weights, but .* --aggregate max"):
            ingest(client, edges={TYPES: LOG}, increment=True, aggregate="max")


def test_rows_without_a_timestamp_default_to_the_store_clock_once(store):
    untimed_rows = pd.DataFrame({"user": ["9"], "item": ["9"], "action": ["viewed"]})
    with LocalClient(store) as client:
        for _ in range(2):
            ingest(client, edges={TYPES: [untimed_rows, LOG]})
    assert read_store(store) == summarize_log(pd.concat([LOG, untimed_rows.assign(when=LOG.when.max())]))


def test_the_batches_for_a_temporal_model_are_in_time_order_across_relations(tmp_path):
    LOG.to_csv(tmp_path / "log.csv", index=False)
    graph = load_graph(replace_edge_table(Tables(), tmp_path / "log.csv"), temporal=True)
    batches = edge_batches.split_into_batches(graph, increment=False)
    assert np.concatenate([batch.times for batch in batches]).tolist() == sorted(
        event[3] for event in summarize_log(LOG)[1]
    )
    assert len(batches) <= 2 * LOG.when.nunique()


def test_the_write_commands_take_times_and_increments(store, tmp_path):
    LOG.to_csv(tmp_path / "log.csv", index=False)
    with serve_and_connect(store) as client:

        def run_command(line):
            return run_cli_checked(f"{line} --address {client.address}", tmp_path)

        run_command(f"delete 3 --type item --time {START + 30}")
        events = summarize_log(LOG)[1]
        skipped_count = sum(event[2] == "3" for event in events)
        output = run_command("ingest --edges user:item=log.csv --increment")
        assert f"sent {len(events)} events, of which the server skipped {skipped_count}" in output
        add_edges = "add-edges 9 3 9 4 --relation rated --weight 2 --increment"
        for key, offset, skipped_count in (("a", 30, 1), ("a", 30, 0), ("b", 31, 0)):
            output = run_command(f"{add_edges} --time {START + offset} --idempotency-key {key}")
            assert json.loads(output)["skipped"] == skipped_count
        run_command("remove-edges 9 4 --relation rated --time 2023-11-14T22:13:50")
        line = f"add-edges 9 typo --relation rated --no-create-missing --address {client.address}"
        assert "'typo'" in run_cli(line, tmp_path).stderr
    weights, events = summarize_log(LOG[LOG.item != "3"])
    weights |= {("rated", "9", "3"): 2, ("rated", "9", "4"): 4}
    assert read_store(store) == (
        weights,
        sorted([*events, *(("rated", "9", item, START + 31) for item in "34")]),
    )


def test_rollout_prints_the_comparison_and_takes_force(get_fixture, store, tmp_path, monkeypatch):
    run_checkpoints_in_process(monkeypatch)
    candidate = get_fixture("shop", "gat").model
    shutil.copytree(candidate.directory, directory := tmp_path / "models" / "next")
    scores = {"candidate_score": 0.1, "serving_score": 0.2, "standard_error": 0.01, "query_count": 100}
    comparison = Comparison(
        serving_model_id=get_fixture("shop").model.id, metric="recall", ground_truth="edges", **scores
    )
    write_metadata(directory / MANIFEST_FILE, replace(candidate.manifest, comparison=comparison))
    with serve_and_connect(store, models=directory.parent) as client:
        line = f"rollout next --address {client.address}"
        assert "--force" in run_cli(line, tmp_path).stderr
        result = run_cli(f"{line} --force", tmp_path)
        assert "0.100 against 0.200" in result.stderr
        assert (result.returncode, result.stdout) == (0, f"serving model {candidate.id}\n")
        client.add_edges(LOG, increment=True)  # the new model has no relation column, but the store keeps it
    assert read_store(store) == summarize_log(LOG)
