"""Writes recommendations as a Parquet file with one row for each hit."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from nodekin_graph.errors import InputError, quote_value
from nodekin_graph.files import atomic
from nodekin_server.export.files import MODEL_METADATA_KEY, require_export_target

ROW_GROUP_BYTES = 16 << 20
_SCHEMA = pa.schema({"query_id": pa.string(), "rank": pa.int32(), "id": pa.string(), "score": pa.float32()})


def require_hits_target(path: Path) -> None:
    """Raises an error unless `path` has the suffix .parquet, and is absent, empty or an earlier export."""
    if path.suffix != ".parquet":
        raise InputError(
            f"--out {path}: expected the suffix .parquet with --top-k, got {quote_value(path.suffix)}"
        )
    require_export_target(path)


def build_hit_rows(
    query_ids: list[str], hit_counts: list[int], hit_ids: list[str], scores: list[float]
) -> pa.RecordBatch:
    """Returns a row for each concatenated hit. Query i has `hit_counts[i]` hits, and ranks start at 1."""
    query_rows = np.arange(len(hit_counts)).repeat(hit_counts)
    ranks = np.arange(1, len(hit_ids) + 1) - query_rows.searchsorted(query_rows)
    return pa.record_batch(
        [pa.array(query_ids, pa.string()).take(query_rows), ranks, hit_ids, scores], schema=_SCHEMA
    )


def write_hits(path: Path, model_id: str, batches: Iterable[pa.RecordBatch]) -> int:
    """Replaces `path` atomically with the results of `build_hit_rows`, and returns the row count."""
    row_count = byte_count = 0
    row_group: list[pa.RecordBatch] = []
    with (
        atomic.write_atomically(path) as temporary_path,
        pq.ParquetWriter(temporary_path, _SCHEMA.with_metadata({MODEL_METADATA_KEY: model_id})) as writer,
    ):
        for batch in batches:
            row_group.append(batch)
            row_count += len(batch)
            byte_count += batch.nbytes
            if byte_count >= ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(row_group))
                row_group, byte_count = [], 0
        if row_group:
            writer.write_table(pa.Table.from_batches(row_group))
    return row_count
