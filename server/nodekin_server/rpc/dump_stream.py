"""Builds the `DumpReply` messages of a store."""

from collections.abc import Iterator
from pathlib import Path

from nodekin_graph.arrays import split_range
from nodekin_protos import nodekin_pb2 as pb
from nodekin_server.export.dump import iterate_dump_files
from nodekin_server.store.generations import read_current_contents, read_with_retry

CHUNK_BYTES = 1 << 20


def iterate_dump_chunks(store_directory: Path) -> Iterator[pb.DumpReply]:
    """Yields the files of a dump of one consistent state. It takes no lock, so a server may be writing."""
    checkpoint, graph, stream_state, position = read_with_retry(store_directory, read_current_contents)
    for name, data in iterate_dump_files(graph, stream_state, checkpoint.metadata.model, position):
        for start, stop in split_range(0, len(data), CHUNK_BYTES):
            yield pb.DumpReply(name=name, data=bytes(data[start:stop]), position=position)
