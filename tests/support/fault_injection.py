"""Kills servers at random times, and verifies their state after a restart. The benchmarks use it too."""

import operator
import random
import shutil
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

from nodekin import Client, Node, NodekinError, Ref, UnavailableError
from nodekin_server.store.maintenance import build_store
from tests.support.cli_runner import run_cli_server
from tests.support.fixtures import assert_same
from tests.support.polling import wait_until
from tests.support.reference_store import ReferenceStore, embed_stored_nodes

WRITER_COUNT = 3


def send_write(client, write_index):
    """Sends a write that depends only on `write_index`, and changes several nodes at once.

    Returns its position, provided that the writes are sent in order from index 1.
    """
    if write_index % 4 == 0:
        return client.delete(
            [Ref(f"w{write_index - 3}", "item"), Ref(f"u{write_index % 50}", "user")]
        ).position
    features, user_ids = {"price": write_index}, _get_viewer_ids(write_index)
    client.upsert(
        [Node(f"w{write_index}", type="item", features=features, neighbors=user_ids, relations="viewed")]
    )
    return write_index


def apply_reference_write(reference, write_index):
    """Applies the write of `send_write` to a `ReferenceStore`."""
    if write_index % 4 == 0:
        reference.delete_node("item", f"w{write_index - 3}")
        reference.delete_node("user", f"u{write_index % 50}")
    else:
        reference.upsert_node("item", f"w{write_index}", {"price": write_index})
        for user_id in _get_viewer_ids(write_index):
            reference.add_edge("viewed", user_id, f"w{write_index}")


def _get_viewer_ids(write_index):
    return [f"u{(write_index + offset) % 50}" for offset in range(3)]


def get_state_after(write_count):
    """Returns a `ReferenceStore` that has the writes of `send_write` from 1 to `write_count`."""
    reference = ReferenceStore()
    for write_index in range(1, write_count + 1):
        apply_reference_write(reference, write_index)
    return reference


def verify_kill_recovery(fixtures, directory, kill_count, seed=0):
    """Kills a server `kill_count` times, and compares its store with a full build after each restart.

    Returns the number of kills during each kind of job, and the number of stored writes.
    """
    rng, reference, kill_counts = random.Random(seed), ReferenceStore(), Counter()
    for index, fixture in enumerate(fixtures):
        shutil.copytree(fixture.model.directory, directory / "models" / str(index))
    build_store(directory / "store", fixtures[0].model, fixtures[0].graph)
    stored_position = acknowledged_position = 0
    for kill_index in range(kill_count + 1):
        with (
            run_cli_server("store --models models", directory) as (address, process),
            Client(address) as client,
        ):
            info = client.info()
            # Only the write that was in flight may be stored without an acknowledgement.
            assert acknowledged_position <= info.position <= acknowledged_position + 1
            for write_index in range(stored_position + 1, info.position + 1):
                apply_reference_write(reference, write_index)
            stored_position = info.position
            model_index = [fixture.model.id for fixture in fixtures].index(info.model)
            expected = reference.compute_embeddings(fixtures[model_index], directory)
            assert expected.keys() == reference.nodes.keys()
            _assert_embeddings_equal(client, expected)
            if kill_index < kill_count:
                job = ("write", "checkpoint", "rollout")[kill_index % 3]
                acknowledged_position = _write_until_killed(
                    client, process, job, stored_position, model_index, rng
                )
                kill_counts[job] += 1
    return kill_counts, stored_position


def _assert_embeddings_equal(client, expected):
    assert sum(node_type.count for node_type in client.info().types.values()) == len(expected)
    assert_same(embed_stored_nodes(client, list(expected)), expected)


def _write_until_killed(client, process, job, position, model_index, rng):
    """Returns the last acknowledged position. A checkpoint or rollout `job` repeats in the background."""

    def repeat_job():
        with suppress(NodekinError):
            for repetition in range(1, 100):
                if job == "checkpoint":
                    client.checkpoint()
                else:
                    client.rollout(str((model_index + repetition) % 2))

    timer = threading.Timer(rng.uniform(0, 0.2 if job == "write" else 2.5), process.kill)
    with ThreadPoolExecutor(1) as pool:
        if job != "write":
            pool.submit(repeat_job)
        timer.start()
        with suppress(NodekinError):
            while not timer.finished.wait(0 if job == "write" else 0.02):
                position = send_write(client, position + 1)
    timer.join()
    return position


class _Workload:
    """One reader thread and `WRITER_COUNT` writer threads, which run until `stop`."""

    def __init__(self, client, pool):
        self.call_counts = Counter()
        self._client = client
        self._write_counts = [0] * WRITER_COUNT
        self._stop_event = threading.Event()
        self._futures = [pool.submit(self._send_writes, index) for index in range(WRITER_COUNT)]
        self._futures.append(pool.submit(self._send_reads))

    def wait_for_writes(self, write_count):
        """Returns once each writer has completed `write_count` more writes, or a thread has failed."""
        target_counts = [completed_count + write_count for completed_count in self._write_counts]
        wait_until(
            lambda: (
                any(future.done() for future in self._futures)
                or all(map(operator.ge, self._write_counts, target_counts))
            )
        )

    def stop(self):
        """Stops the threads, and raises the error of any that failed."""
        self._stop_event.set()
        for future in self._futures:
            future.result()
        self.call_counts["writes"] = sum(self._write_counts)

    def complete_writes(self):
        """Resends each writer's last write, whose outcome may be unknown. Returns the expected store."""
        reference = ReferenceStore()
        for writer_index, write_count in enumerate(self._write_counts):
            for write_index in range(write_count + 1):
                reference.add_edge("viewed", str(write_index % 30), f"{writer_index}-{write_index}")
            self._client.add_edges(
                [(str(write_count % 30), f"{writer_index}-{write_count}")], relation="viewed"
            )
        return reference

    def _send_writes(self, writer_index):
        while not self._stop_event.is_set():
            write_index = self._write_counts[writer_index]
            node = Node(
                f"{writer_index}-{write_index}",
                type="item",
                neighbors=[str(write_index % 30)],
                relations="viewed",
            )
            try:
                self._client.upsert([node])
                self._write_counts[writer_index] += 1
            except UnavailableError:
                self.call_counts["rejected writes"] += 1
                time.sleep(0.02)

    def _send_reads(self):
        while not self._stop_event.wait(0.002):
            newest_nodes = [
                Ref(f"{writer_index}-{write_count - 1}", "item")
                for writer_index, write_count in enumerate(self._write_counts)
                if write_count
            ]
            self._client.recommend([Ref("1", "user"), *newest_nodes], "item")
            self.call_counts["reads"] += 1


def verify_replica_failover(fixture, postgres, directory, writes_per_phase):
    """Under load, kills one of three replicas and crashes the database; then restarts and verifies all.

    Each writer completes `writes_per_phase` writes before, between and after the failures.
    Returns the call counts.
    """
    url = postgres.create_database()
    build_store(directory / "0", fixture.model, fixture.graph)
    for name in "12":
        shutil.copytree(directory / "0", directory / name)
    with ExitStack() as stack, ThreadPoolExecutor(WRITER_COUNT + 1) as pool:

        def start_replica(name):
            return stack.enter_context(run_cli_server(f"{name} --log {url}", directory))

        addresses, processes = zip(*pool.map(start_replica, "012"))
        workload = _Workload(stack.enter_context(Client(list(addresses))), pool)
        try:
            workload.wait_for_writes(writes_per_phase)
            processes[0].kill()
            workload.wait_for_writes(writes_per_phase)
            postgres.crash()
            postgres.start()
            workload.wait_for_writes(writes_per_phase)
        finally:
            workload.stop()
        reference = workload.complete_writes()
        restarted_address, _ = start_replica("0")
        expected = reference.compute_embeddings(fixture, directory)
        for address in (restarted_address, *addresses[1:]):
            with Client(address) as client:
                client.flush()
                _assert_embeddings_equal(client, expected)
    return workload.call_counts
