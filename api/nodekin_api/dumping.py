"""Dumps a store's graph as Parquet tables."""

import os

from nodekin import Client
from nodekin.dump_writer import DumpWriter
from nodekin_api.arguments import AnyPath, to_path
from nodekin_api.errors import add_keyword_notes, wrap_client_errors
from nodekin_graph.files import atomic


@add_keyword_notes()
def dump_store(source: AnyPath | Client, *, output_directory: AnyPath) -> int:
    """Writes a store's graph as Parquet tables with a graph.toml, and returns their log position.

        dump_store("store", output_directory="dump")
        build_store("model", config="dump/graph.toml", output_directory="equal-store")

    Args:
        source: A store directory, on which a server may be running; or a Client with the admin role.
        output_directory: A new or empty directory, which is written atomically.
    """
    atomic.require_outside_stores(output_path := to_path(output_directory))
    with wrap_client_errors():
        if not isinstance(source, str | os.PathLike):
            return source.dump(output_path)
        from nodekin_server.rpc.dump_stream import iterate_dump_chunks

        with DumpWriter(output_path) as writer:
            for chunk in iterate_dump_chunks(to_path(source)):
                writer.write_chunk(chunk)
    return writer.position
