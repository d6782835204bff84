"""Writes and reads the search indexes of a checkpoint."""

from pathlib import Path

import numpy as np

from nodekin_graph.arrays import FloatArray
from nodekin_graph.similarity import Metric
from nodekin_server.checkpoint.metadata import METADATA_FILE, IndexMetadata, get_index_file_name
from nodekin_server.checkpoint.reader import Checkpoint
from nodekin_server.checkpoint.validation import validate_array
from nodekin_server.index.index_set import IndexSet, get_query_types
from nodekin_server.index.ivf import InvertedFile
from nodekin_server.index.pq import FILE_SIGNATURE, QuantizedVectors
from nodekin_server.index.search import Index
from nodekin_server.index.tuning import PINNED_OUTLIER_COUNT


def write_index(directory: Path, type_index: int, index: Index, model_metric: Metric) -> IndexMetadata | None:
    """Writes the FAISS file of `index` and returns its metadata, or None if the index is exact."""
    if not index.approximate_index:
        return None
    index.approximate_index.write(directory / get_index_file_name(type_index, index.metric, model_metric))
    mean = index.approximate_index.mean.tolist()
    return IndexMetadata(index.probe_count, index.recall, index.pinned_nodes.tolist(), mean, index.confidence)


def read_indexes(checkpoint: Checkpoint, embeddings: FloatArray, is_indexed: bool) -> IndexSet:
    """Returns the checkpoint's indexes if `is_indexed`, or else exact indexes, which read no file."""
    metadata = checkpoint.metadata
    model_metric = checkpoint.model.manifest.metric

    def read_type_index(type_index: int, metric: Metric) -> Index:
        metadata_by_type = metadata.indexes if metric == model_metric else metadata.cosine_indexes
        index_metadata = metadata_by_type[type_index] if is_indexed else None
        return _read_index(checkpoint, type_index, metric, index_metadata, embeddings)

    indexes = [
        [
            read_type_index(type_index, metric)
            for metric in get_query_types(metadata.schema, model_metric, type_index)
        ]
        for type_index in range(len(metadata.schema.node_types))
    ]
    return IndexSet(metadata.schema, indexes)


def _read_index(
    checkpoint: Checkpoint,
    type_index: int,
    metric: Metric,
    metadata: IndexMetadata | None,
    embeddings: FloatArray,
) -> Index:
    manifest = checkpoint.model.manifest
    start, stop = checkpoint.metadata.bounds[type_index : type_index + 2]
    if metadata is None:
        return Index(start, stop, metric)
    pinned_nodes = np.array(metadata.always, np.int64)
    validate_array(
        f"`always` in {METADATA_FILE}", pinned_nodes, np.int64, min_value=start, max_value=stop - 1
    )
    mean = np.array(metadata.mean, np.float32).reshape(manifest.architecture.dim)
    path = checkpoint.directory / get_index_file_name(type_index, metric, manifest.metric)
    index = Index(
        start, stop, metric, recall=metadata.recall, pinned_nodes=pinned_nodes, confidence=metadata.confidence
    )
    with path.open("rb") as file:
        is_quantized = file.read(len(FILE_SIGNATURE)) == FILE_SIGNATURE
    if is_quantized:
        index.quantized = QuantizedVectors.read(path, mean, metric, range(start, stop))
    else:
        index.inverted = InvertedFile.read(path, mean, metric, range(start, stop))
        index.probe_count = max(metadata.probes, 1)
    assert index.approximate_index
    index.approximate_index.fit_statistics(embeddings, pinned_nodes[-PINNED_OUTLIER_COUNT:])
    return index
