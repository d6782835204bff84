"""Writes an export as Parquet, or as a .npy file or a FAISS index with its ids in a Parquet sidecar file."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from nodekin_graph.errors import InputError, StateError, quote_value
from nodekin_graph.files import atomic
from nodekin_graph.parsing import to_vector_array
from nodekin_graph.similarity import normalize_rows
from nodekin_server.checkpoint.npy import write_header
from nodekin_server.export.batches import EmbeddingBatch, ModelInfo

ROW_GROUP_BYTES = 32 << 20
MODEL_METADATA_KEY = b"nodekin.model"  # identifies a Parquet file as an export


def get_ids_path(path: Path) -> Path:
    """Returns the Parquet file with the ids of the export `path`: the export itself, or its sidecar file."""
    return path if path.suffix == ".parquet" else path.with_suffix(".ids.parquet")


def require_export_target(path: Path) -> None:
    """Raises an error unless `path` has a supported suffix, and is absent, empty or an earlier export."""
    if path.suffix not in (".parquet", *_VECTOR_WRITERS):
        raise InputError(
            f"--out {path}: expected the suffix .parquet, .npy or .faiss, got {quote_value(path.suffix)}"
        )
    atomic.require_outside_stores(path)
    ids_path = get_ids_path(path)
    for target_path in {path, ids_path}:
        if (
            target_path.exists()
            and (target_path.is_dir() or target_path.stat().st_size)
            and not _is_export(ids_path)
        ):
            raise StateError(
                f"{target_path} exists and is not an earlier export; choose another --out, or remove it"
            )
    if path.suffix in _VECTOR_WRITERS:
        for other_path in {path.with_suffix(suffix) for suffix in _VECTOR_WRITERS} - {path}:
            if other_path.exists():
                raise StateError(
                    f"{other_path} has its ids in {ids_path.name}, which an export to {path.name} would "
                    "overwrite; choose another --out"
                )


def _is_export(path: Path) -> bool:
    try:
        return MODEL_METADATA_KEY in (pq.read_schema(path).metadata or {})
    except OSError, pa.ArrowException:
        return False


def write_export(path: Path, model_info: ModelInfo, source: Iterable[EmbeddingBatch]) -> int:
    """Writes `source` in the format of the suffix of `path`, and returns the row count.

    `path` is replaced atomically, and only after every batch has been written.
    """
    require_export_target(path)
    with atomic.write_atomically(path) as temporary_path:
        if path.suffix == ".parquet":
            return write_parquet(temporary_path, model_info.model, model_info.dim, source)
        with atomic.write_atomically(get_ids_path(path)) as ids_path, temporary_path.open("wb") as file:
            return write_parquet(
                ids_path, model_info.model, 0, _VECTOR_WRITERS[path.suffix](file, model_info, source)
            )


def _write_npy(
    file: BinaryIO, model_info: ModelInfo, batches: Iterable[EmbeddingBatch]
) -> Iterator[EmbeddingBatch]:
    row_count = 0
    write_header(file, np.float32, (row_count, model_info.dim))
    for batch in batches:
        file.write(np.ascontiguousarray(batch.embeddings).data)
        row_count += len(batch.ids)
        yield batch
    file.seek(0)
    write_header(file, np.float32, (row_count, model_info.dim))
    file.flush()


def _write_faiss_index(
    file: BinaryIO, model_info: ModelInfo, batches: Iterable[EmbeddingBatch]
) -> Iterator[EmbeddingBatch]:
    """Writes an exact index, whose labels are row indexes in the file of ids."""
    import faiss

    index_class = faiss.IndexFlatL2 if model_info.metric == "l2" else faiss.IndexFlatIP
    index = index_class(model_info.dim)
    for batch in batches:
        index.add(normalize_rows(batch.embeddings) if model_info.metric == "cosine" else batch.embeddings)
        yield batch
    faiss.write_index(index, faiss.PyCallbackIOWriter(file.write))  # so that a full disk raises OSError
    file.flush()


# Each writer yields its batches again, so that their ids are written in the same pass.
_VECTOR_WRITERS = {".npy": _write_npy, ".faiss": _write_faiss_index}


def write_parquet(
    destination: Path | pa.NativeFile, model_id: str, dim: int, batches: Iterable[EmbeddingBatch]
) -> int:
    """Writes the columns `type`, `id` and, unless `dim` is 0, `embedding`. Returns the row count."""
    fields = [("type", pa.string()), ("id", pa.string())]
    if dim:
        fields.append(("embedding", pa.list_(pa.float32(), dim)))
    schema = pa.schema(fields, {MODEL_METADATA_KEY: model_id})
    row_count = 0
    row_group: list[pa.RecordBatch] = []
    # Dictionary encoding and compression do not shrink embeddings, and would take most of the time.
    with pq.ParquetWriter(
        destination, schema, use_dictionary=["type"], compression={"id": "snappy"}
    ) as writer:
        for type_name, ids, embeddings in batches:
            columns = [
                pa.repeat(type_name, len(ids)),
                pa.array(ids, pa.string()),
                to_vector_array(embeddings),
            ]
            row_group.append(pa.record_batch(columns[: len(fields)], schema=schema))
            row_count += len(ids)
            if sum(batch.nbytes for batch in row_group) >= ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(row_group))
                row_group.clear()
        if row_group:
            writer.write_table(pa.Table.from_batches(row_group))
    return row_count
