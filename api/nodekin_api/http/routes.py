"""The routes under /v1. Each is named after the method of `Client` that it calls."""

from collections.abc import Callable, Iterator
from typing import Any

from nodekin import Graph, Ref
from nodekin.calls import DEFAULT_TIMEOUT, LONG_TIMEOUT
from nodekin.results import Info, Predictions, Written
from nodekin_api.http import requests, responses
from nodekin_api.http.gateway_client import GatewayClient
from nodekin_api.http.route import Route
from nodekin_graph.errors import InputError
from nodekin_server.rpc.search import SEARCH_METHOD, SearchRequest

ROUTES: list[Route] = []


def _add_route[Function: Callable[..., Any]](
    rpc_name: str, timeout: float = DEFAULT_TIMEOUT, http_method: Any = "POST"
) -> Callable[[Function], Function]:
    """Returns a decorator that serves a function at /v1/ITS_NAME, described by its docstring."""

    def register_function(function: Function) -> Function:
        ROUTES.append(Route(http_method, f"/v1/{function.__name__}", rpc_name, function, timeout))
        return function

    return register_function


@_add_route("Recommend")
def recommend(client: GatewayClient, body: requests.RecommendRequest) -> responses.RecommendResponse:
    """Returns the k highest-scoring stored nodes for each query."""
    if (body.nodes is None) == (body.vectors is None):
        received = "neither" if body.nodes is None else "both"
        raise InputError(f"expected queries in either `nodes` or `vectors`, got {received}")
    queries: Any = body.vectors if body.nodes is None else _convert_nodes(body.nodes)
    results = client.recommend(queries, **body.get_keywords("nodes", "vectors"))
    return responses.RecommendResponse(list(map(responses.convert_hits, results)), results.model)


@_add_route("Embed")
def embed(client: GatewayClient, body: requests.EmbedRequest) -> responses.EmbedResponse:
    """Returns the embeddings of unseen or stored nodes. Nothing is stored."""
    embeddings = client.embed(_convert_nodes(body.nodes), **body.get_keywords("nodes"))
    return responses.EmbedResponse(embeddings.tolist(), embeddings.model)


@_add_route("Embed")
def embed_subgraph(client: GatewayClient, body: requests.SubgraphRequest) -> responses.EmbedResponse:
    """Returns the embeddings of the rows `targets` of a subgraph."""
    embeddings = client.embed_subgraph(**body.get_keywords())
    return responses.EmbedResponse(embeddings.tolist(), embeddings.model)


@_add_route("Embed")
def embed_graphs(client: GatewayClient, body: requests.EmbedGraphsRequest) -> responses.EmbedGraphsResponse:
    """Returns the embeddings of whole graphs, or of their nodes."""
    graphs = _convert_graphs(body.graphs)
    if body.pool or not graphs:
        embeddings = client.embed_graphs(graphs)
        return responses.EmbedGraphsResponse(embeddings.tolist(), embeddings.model, None if body.pool else [])
    arrays = client.embed_graphs(graphs, pool=False)
    rows = [row for array in arrays for row in array.tolist()]
    return responses.EmbedGraphsResponse(rows, arrays[0].model, list(map(len, arrays)))


@_add_route("Predict")
def predict(client: GatewayClient, body: requests.NodesRequest) -> responses.PredictResponse:
    """Returns the labels of each node. The model must have been trained on labels."""
    return _convert_predictions(client.predict(_convert_nodes(body.nodes), **body.get_keywords("nodes")))


@_add_route("Predict")
def predict_graphs(client: GatewayClient, body: requests.GraphsRequest) -> responses.PredictResponse:
    """Returns the labels of each graph. The model must have been trained on graph labels."""
    return _convert_predictions(client.predict_graphs(_convert_graphs(body.graphs)))


@_add_route("Explain")
def explain(client: GatewayClient, body: requests.NodesRequest) -> responses.ExplainResponse:
    """Returns the aggregation weights of each node and of its neighbors."""
    return responses.ExplainResponse(
        [
            responses.Explanation(
                [responses.Neighbor(*neighbor) for neighbor in neighbors],
                [layer.tolist() for layer in weights],
            )
            for neighbors, weights in client.explain(_convert_nodes(body.nodes), **body.get_keywords("nodes"))
        ]
    )


@_add_route(SEARCH_METHOD)
def search(client: GatewayClient, body: requests.SearchRequest) -> responses.SearchResponse:
    """Finds stored nodes by text, with a bounded scan. An empty text gives the nodes with the most edges."""
    (hits,) = client.search(SearchRequest(body.text, body.type or "", body.k, body.columns or []))
    return responses.SearchResponse(responses.convert_hits(hits))


@_add_route("Get")
def get(client: GatewayClient, body: requests.GetRequest) -> responses.GetResponse:
    """Returns the stored values and all edges of each node."""
    records = client.get(_convert_references(body.nodes), **body.get_keywords("nodes"))
    return responses.GetResponse([record and responses.convert_record(record) for record in records])


@_add_route("Export", LONG_TIMEOUT)
def export(client: GatewayClient, body: requests.ExportRequest) -> Iterator[responses.ExportBatch]:
    """Streams the stored embeddings, one batch on each line. After a failure, the last line is an Error."""
    for batch in client.export(**body.get_keywords()):
        yield responses.ExportBatch(batch.embeddings.tolist(), batch.model, batch.type, batch.ids)


@_add_route("Info", http_method="GET")
def info(client: GatewayClient) -> Info:
    """Returns a description of the server's model, store and limits."""
    return client.info()


@_add_route("Upsert")
def upsert(client: GatewayClient, body: requests.UpsertRequest) -> responses.UpsertResponse:
    """Sets the features and adds the edges of nodes, and returns their embeddings."""
    if any(node.stored for node in body.nodes):
        raise InputError(
            'a node to upsert has `"stored": true`, which only its neighbors may have; remove it'
        )
    nodes: list[Any] = [node.to_client_node(is_write=True) for node in body.nodes]
    result = client.upsert(nodes)
    return responses.UpsertResponse(
        result.tolist(), result.model, result.position, result.created, result.skipped
    )


@_add_route("AddEdges")
def add_edges(client: GatewayClient, body: requests.AddEdgesRequest) -> Written:
    """Adds edges or sets their weights."""
    return client.add_edges(**body.get_keywords())


@_add_route("RemoveEdges")
def remove_edges(client: GatewayClient, body: requests.EdgesRequest) -> Written:
    """Removes edges, or with `times` only their events at those times."""
    return client.remove_edges(**body.get_keywords())


@_add_route("Delete")
def delete(client: GatewayClient, body: requests.DeleteRequest) -> Written:
    """Deletes nodes with their features, edges and events."""
    return client.delete(_convert_references(body.nodes), **body.get_keywords("nodes"))


@_add_route("Flush", LONG_TIMEOUT)
def flush(client: GatewayClient, body: requests.Body) -> Written:
    """Waits until every embedding reflects the writes that have returned."""
    return client.flush()


@_add_route("AddColumn")
def add_column(client: GatewayClient, body: requests.AddColumnRequest) -> Written:
    """Adds a column to a node type."""
    return client.add_column(**body.get_keywords())


@_add_route("Dump", LONG_TIMEOUT)
def dump(client: GatewayClient, body: requests.Body) -> Iterator[responses.DumpChunk]:
    """Streams the files of a dump, one chunk on each line. After a failure, the last line is an Error."""
    for chunk in client.iterate_dump_chunks():
        yield responses.DumpChunk(chunk.name, chunk.data, chunk.position)


@_add_route("Checkpoint", LONG_TIMEOUT)
def checkpoint(client: GatewayClient, body: requests.Body) -> Info:
    """Writes a checkpoint now, which also removes deleted data from the disk."""
    return client.checkpoint()


@_add_route("Rollout", LONG_TIMEOUT)
def rollout(client: GatewayClient, body: requests.RolloutRequest) -> Info:
    """Embeds the graph with another model, and switches to it."""
    return client.rollout(**body.get_keywords())


@_add_route("Rollback", LONG_TIMEOUT)
def rollback(client: GatewayClient, body: requests.Body) -> Info:
    """Restores the model from before the last rollout."""
    return client.rollback()


def _convert_nodes(nodes: list[requests.Node]) -> list[Any]:
    return [node.to_client_node() for node in nodes]


def _convert_references(nodes: list[requests.Id | requests.Reference]) -> list[Ref | requests.Id]:
    return [Ref(node.id, node.type) if isinstance(node, requests.Reference) else node for node in nodes]


def _convert_graphs(graphs: list[requests.Graph]) -> list[Graph]:
    return [Graph(**graph.get_keywords()) for graph in graphs]


def _convert_predictions(predictions: Predictions) -> responses.PredictResponse:
    return responses.PredictResponse(
        [responses.Prediction(*prediction) for prediction in predictions], predictions.model
    )
