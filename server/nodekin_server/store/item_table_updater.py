"""Fits a store's item-item table again when enough edges have changed, and writes it to the log."""

import threading
from contextlib import ExitStack

from nodekin_graph.ranking.item_table import fit_item_table
from nodekin_server.codec.item_table import decode_item_table, encode_item_table
from nodekin_server.store.periodic_job import PeriodicJob
from nodekin_server.store.reader import StoreReader
from nodekin_server.store.writer import Writer

POLL_SECONDS = 10.0


class ItemTableUpdater:
    """Updates the table in the background and on a flush. Reads and writes continue during the fit."""

    def __init__(self, reader: StoreReader, writer: Writer) -> None:
        self._reader = reader
        self._writer = writer
        self._lock = threading.Lock()
        self._job = PeriodicJob("item-item table update", reader, self.update_table, POLL_SECONDS)

    def start(self, stack: ExitStack) -> None:
        """Updates the table in a background thread until `stack` closes."""
        self._job.start(stack)

    def stop(self) -> None:
        """Schedules no more updates."""
        self._job.stop_event.set()

    def update_table(self) -> None:
        """Replaces the table if the model has a ranker and the table is outdated."""
        with self._lock:
            state = self._reader.state
            graph, ranking = state.graph, state.ranking
            if ranking is None or not graph.item_table.is_outdated(int(graph.edge_counts.sum())):
                return
            with state.lock:
                sample = ranking.state.sample_table_links(graph.ids.hashes)
            table = fit_item_table(sample)
            with state.lock:
                packed_ids = graph.ids.get_packed_ids(table.items)
            payload = encode_item_table(ranking.config.channel, packed_ids, table)
            self._writer.write(decode_item_table(payload, graph.schema), payload, targets=None)
