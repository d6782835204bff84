"""An event log for the shop model, whose relation `rated` has weights and whose `viewed` has none."""

import msgspec
import numpy as np
import pandas as pd

from nodekin_server.store.generations import Generation, read_current_graph
from nodekin_server.store.maintenance import build_store
from nodekin_tables.config import EdgeTable

START = 1_700_000_000
TYPES = ("user", "item")


def generate_log(row_count=200, seed=0):
    """Returns an unsorted DataFrame in which many pairs and some events are repeated."""
    rng = np.random.default_rng(seed)
    actions = rng.choice(["rated", "viewed"], row_count)
    return pd.DataFrame(
        {
            "when": START + rng.integers(0, 20, row_count),
            "action": actions,
            "item": rng.integers(0, 8, row_count).astype(str),
            "user": rng.integers(0, 6, row_count).astype(str),
            "stars": np.where(actions == "rated", rng.integers(1, 6, row_count), np.nan),
        }
    )


def replace_edge_table(tables, path, **options):
    """Returns `tables` with the log at `path` as its only edge table."""
    edges = (EdgeTable(str(path), *TYPES),)
    return msgspec.structs.replace(tables, edges=edges, relation_column="action", time="when", **options)


def build_log_store(fixture, store, log, **options):
    """Builds `store` from the nodes of `fixture` and from the DataFrame `log`, and returns its path."""
    log.to_csv(path := store.with_suffix(".csv"), index=False)
    build_store(store, fixture.model, fixture.load(replace_edge_table(fixture.tables, path, **options)))
    return store


def read_store(store):
    """Returns the weights by (relation, user, item), and the sorted (relation, user, item, time) events."""
    graph = read_current_graph(Generation.read_current(store))[1]
    get_ids, names = graph.ids.get_ids, [relation.name for relation in graph.schema.relations]
    weights = {
        (names[index], source, target): weight
        for index, edges in (*enumerate(graph.edges), *graph.excluded_edges.items())
        for source, target, weight in zip(
            get_ids(edges.sources), get_ids(edges.targets), edges.weights.tolist()
        )
    }
    sources, targets, relations, times, _ = graph.events
    return weights, sorted(
        zip([names[index] for index in relations], get_ids(sources), get_ids(targets), times.tolist())
    )


def summarize_log(log):
    """Returns the expected result of `read_store` for a store with exactly the rows of `log`."""
    columns = ["action", "user", "item"]
    weights = log.groupby(columns).stars.sum(min_count=1).fillna(1).to_dict()
    return weights, sorted(set(log[[*columns, "when"]].itertuples(index=False, name=None)))
