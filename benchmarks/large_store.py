"""Measures the recall of the index on trained embeddings, and a large store's memory and start-up time."""

import time

import numpy as np
import psutil

import nodekin_api
from benchmarks.graphs import get_large_graph, get_medium_graph
from benchmarks.measurement import format_megabytes, print_header, print_row
from benchmarks.processes import serve_store
from nodekin import Client, Ref


def fetch_embeddings(client):
    """Returns the ids and the embedding matrix of all of a server's nodes."""
    batches = list(client.export())
    ids = [node_id for batch in batches for node_id in batch.ids]
    return ids, np.concatenate([batch.embeddings for batch in batches])


def measure_recall(client, nodes, k, stored_embeddings, allowed_mask=None, **recommend_options):
    """Returns the mean recall@k of `client.recommend` for `nodes`, against an exact search in numpy.

    `stored_embeddings` is the result of `fetch_embeddings`. `allowed_mask` marks the rows that may be hits.
    """
    ids, embeddings = stored_embeddings
    index_by_id = {node_id: index for index, node_id in enumerate(ids)}
    queries = client.embed(nodes)
    recalls = []
    for node, query, hits in zip(nodes, queries, client.recommend(nodes, k=k, **recommend_options)):
        scores = embeddings @ query
        scores[[index_by_id[neighbor_id] for neighbor_id in node.neighbors]] = -np.inf
        if allowed_mask is not None:
            scores[~allowed_mask] = -np.inf
        kth_score = np.partition(scores, -k)[-k]
        recalls.append(sum(scores[index_by_id[hit.id]] >= kth_score - 1e-5 for hit in hits) / k)
    return float(np.mean(recalls))


def measure_index_recall(options):
    """Prints the recall of the approximate index for unseen nodes, in three stores."""
    cases = ((10, 25), (10, 3), (100, 25))  # k, and the neighbor count of each query
    columns = [f"@{k}, {neighbor_count} neighbors" for k, neighbor_count in cases]
    print_header("Recall for unseen nodes, 300 queries each", "store", *columns)
    medium_graph, large_graph = get_medium_graph(options.work), get_large_graph(options.work)
    for synthetic_graph, model_name in ((medium_graph, "sage"), (medium_graph, "gat"), (large_graph, "sage")):
        with (
            nodekin_api.serve(synthetic_graph.ensure_store(model_name), device="cpu") as server,
            Client(server.address) as client,
        ):
            stored_embeddings = fetch_embeddings(client)
            recalls = []
            for k, neighbor_count in cases:
                nodes = synthetic_graph.sample_unseen_nodes(300, seed=3, neighbor_count=neighbor_count)
                recalls.append(measure_recall(client, nodes, k, stored_embeddings))
        print_row(
            f"{synthetic_graph.node_count:,} nodes, {model_name}", *(f"{recall:.3f}" for recall in recalls)
        )


def measure_memory(options):
    """Prints the start-up time of a server on the large store, and its RSS after many queries."""
    synthetic_graph = get_large_graph(options.work)
    store_directory = synthetic_graph.ensure_store("sage")
    array_paths = [path for path in store_directory.rglob("*") if path.suffix in (".npy", ".faiss")]
    array_bytes = sum(path.stat().st_blocks * 512 for path in array_paths)
    start = time.perf_counter()
    with serve_store(store_directory) as (address, process), Client(address) as client:
        startup_seconds = time.perf_counter() - start
        client.recommend(synthetic_graph.sample_unseen_nodes(20_000, seed=4))
        client.recommend([Ref(node_id) for node_id in range(0, synthetic_graph.node_count, 20)])
        resident_bytes = psutil.Process(process.pid).memory_info().rss
    print_header(
        "1 million nodes, 12 million edges", "start-up time", "arrays on disk", "RSS after 70,000 queries"
    )
    print_row(f"{startup_seconds:.1f} s", format_megabytes(array_bytes), format_megabytes(resident_bytes))
