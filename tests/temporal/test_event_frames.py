"""DataFrames with several relations, written to a model with memory."""

import numpy as np
import pandas as pd

from nodekin_api import LocalClient, build_store, train
from tests.support.fixtures import assert_same, export_by_id
from tests.temporal.conftest import START


def test_a_log_that_spans_more_than_the_lateness_bound_equals_a_build(tmp_path):
    rng = np.random.default_rng(0)
    log = pd.DataFrame({name: rng.integers(8, size=120).astype(str) for name in ("user", "item")})
    log = log.assign(action=rng.choice(["like", "view"], 120), when=START + 20_000 * np.arange(120))
    model_directory, types = tmp_path / "model", ("user", "item")
    options = {"model": "tgn", "dim": 8, "epochs": 0, "relation_column": "action", "time": "when"}
    train(edges={types: log}, output_directory=model_directory, **options)
    for name, rows in (("streamed", log[:20]), ("built", log)):
        build_store(model_directory, edges={types: rows}, output_directory=tmp_path / name)
    with LocalClient(tmp_path / "streamed") as client, LocalClient(tmp_path / "built") as reference:
        assert client.add_edges(log[20:].sample(frac=1, random_state=0)).edges_added == 100
        assert_same(export_by_id(client), export_by_id(reference))
