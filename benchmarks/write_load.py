"""Sends writes to a server of the large graph at a fixed rate, until its standard input is closed.

Usage: python -m benchmarks.write_load WORK_DIRECTORY ADDRESS WRITES_PER_SECOND

One write in ten upserts a new node with 25 neighbors, and the others add one edge each.
"""

import select
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.graphs import get_large_graph
from nodekin import Client

MAX_WRITE_COUNT = 200_000
WRITER_COUNT = 3


def run_write_load(synthetic_graph, address, rate):
    """Prints one line when the writes start, and the achieved writes per second when they stop."""
    nodes = synthetic_graph.sample_unseen_nodes(MAX_WRITE_COUNT // 10, seed=7, id_prefix="load")
    edges = synthetic_graph.sample_edges(MAX_WRITE_COUNT, seed=7)

    def send_writes(writer_index):
        write_count = 0
        for write_index in range(writer_index, MAX_WRITE_COUNT, WRITER_COUNT):
            delay = max(0, start + write_index / rate - time.perf_counter())
            if select.select([sys.stdin], [], [], delay)[0]:
                break
            if write_index % 10:
                client.add_edges([edges[write_index]])
            else:
                client.upsert([nodes[write_index // 10]])
            write_count += 1
        return write_count

    with Client(address) as client, ThreadPoolExecutor(WRITER_COUNT) as pool:
        print("writing", flush=True)
        start = time.perf_counter()
        print(sum(pool.map(send_writes, range(WRITER_COUNT))) / (time.perf_counter() - start))


if __name__ == "__main__":
    run_write_load(get_large_graph(Path(sys.argv[1])), sys.argv[2], float(sys.argv[3]))
