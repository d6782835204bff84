"""Exports the recommendations of every node of a type to a Parquet file."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from nodekin import Ref, reads
from nodekin_api.arguments import AnyPath, to_path, validate_keywords
from nodekin_api.devices import BackendName, DeviceName, create_device
from nodekin_api.errors import add_keyword_notes, wrap_client_errors

_OPTION_NAMES = (
    *("where", "exclude", "among", "exclude_neighbors", "negative", "rerank", "metric", "skip_unknown"),
    *("boost", "max_per", "diversity", "new", "max_new", "offset"),
)


@dataclass(frozen=True)
class RecommendationExportResult:
    """What `export_recommendations` wrote."""

    path: Path
    model_id: str
    query_count: int
    hit_count: int


@add_keyword_notes()
def export_recommendations(
    store: AnyPath,
    *,
    output: AnyPath,
    k: int = 10,
    query_type: str | None = None,
    type: str | None = None,
    device: DeviceName = "auto",
    backend: BackendName = "onnx",
    **options: Any,
) -> RecommendationExportResult:
    """Writes the hits that `Client.recommend` returns for each stored node of `query_type`.

        export_recommendations("store", output="hits.parquet", k=20, query_type="user", type="movie")
        pandas.read_parquet("hits.parquet")  # the columns are query_id, rank, id and score

    Args:
        store: A store directory, on which a server may be running.
        output: FILE.parquet. An earlier export is replaced atomically.
        k: The number of hits for each query.
        query_type, type: The node types of the queries and of the hits. A store with one type needs neither.
        device: "auto" uses a GPU if one passes a self-test.
        backend: The library that runs the model.
        **options: The filters and rules of `Client.recommend`, which apply to every query: `where`,
            `exclude`, `among`, `exclude_neighbors`, `negative`, `rerank`, `metric`, `skip_unknown`, `boost`,
            `max_per`, `diversity`, `new`, `max_new` and `offset`.
    """
    validate_keywords("export_recommendations", options, _OPTION_NAMES)
    from nodekin_server.codec.recommend import decode_recommend_options
    from nodekin_server.engine.top_k import iterate_top_k
    from nodekin_server.export import hits
    from nodekin_server.store.generations import read_with_retry
    from nodekin_server.store.reader import load_state

    hits.require_hits_target(path := to_path(output))
    with wrap_client_errors():  # The options are encoded and decoded like those of a request for one node.
        (request,) = reads.build_recommend_call([Ref("template")], type, k, **options).requests
    state, _ = read_with_retry(to_path(store), partial(load_state, device=create_device(device, backend)))
    schema = state.graph.schema
    query_type_index = schema.get_type_index(query_type or "")
    results = iterate_top_k(state, query_type_index, decode_recommend_options(request, schema))
    batches = (hits.build_hit_rows(query_ids, *result[:3]) for query_ids, result in results)
    hit_count = hits.write_hits(path, state.model.id, batches)
    return RecommendationExportResult(
        path, state.model.id, int(state.graph.node_counts[query_type_index]), hit_count
    )
