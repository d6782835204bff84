"""Opens local files, which may be gzipped."""

import pyarrow as pa

BLOCK_BYTES = 16 << 20  # the block size of Arrow's CSV and JSON readers, and so the maximum size of a row


def open_file(path: str) -> pa.NativeFile:
    """Opens `path` for reading. A name that ends in `.gz` is decompressed."""
    return pa.input_stream(path, compression="gzip" if path.lower().endswith(".gz") else None)


def read_bytes(path: str) -> pa.Buffer:
    """Returns the whole decompressed content of `path`."""
    with open_file(path) as stream:
        return stream.read_buffer()
