import asyncio
import copy
import inspect
import socket
import subprocess
import sys
from collections.abc import AsyncIterable

import grpc
import numpy as np
import pandas as pd
import pytest
import torch

from nodekin import (
    AsyncClient,
    Client,
    DeadlineExceededError,
    InvalidArgumentError,
    Node,
    NodekinError,
    NotFoundError,
    Ref,
    UnavailableError,
    reads,
)
from tests.support.fixtures import assert_close

QUERIES = [Node(neighbors=["n1", "n2"]), Ref("n3"), Node(neighbors=[Node(), "n4"])] * 3


def test_async_client_returns_the_same_results_as_client(get_fixture, serve):
    client = serve(get_fixture("plain"))
    async_client = AsyncClient(client.address)

    async def send_requests():
        async with async_client:
            with pytest.raises(NotFoundError):
                await async_client.embed([Ref("absent")])
            results = await asyncio.gather(
                async_client.embed(QUERIES), async_client.recommend(QUERIES), async_client.info()
            )
            return *results, [batch.ids async for batch in async_client.export()]

    embeddings, hits, info, ids = asyncio.run(send_requests())
    assert_close(embeddings, client.embed(QUERIES))
    assert (hits, info, ids) == (
        client.recommend(QUERIES),
        client.info(),
        [batch.ids for batch in client.export()],
    )


def test_both_clients_have_the_same_signatures():
    def get_parameters(client_class):
        members = inspect.getmembers(client_class, inspect.isfunction)
        return {name: inspect.signature(method).parameters for name, method in members if name[0] != "_"}

    blocking_parameters, async_parameters = get_parameters(Client), get_parameters(AsyncClient)
    # The only difference is that `nodes` may be an async iterable.
    nodes_parameter = blocking_parameters["recommend_each"]["nodes"]
    nodes_parameter = nodes_parameter.replace(
        annotation=nodes_parameter.annotation | AsyncIterable[Node | Ref]
    )
    assert (
        blocking_parameters
        | {"recommend_each": blocking_parameters["recommend_each"] | {"nodes": nodes_parameter}}
        == async_parameters
    )


def test_large_reads_are_split_and_keep_their_order(get_fixture, serve, monkeypatch):
    client = serve(get_fixture("plain"))
    embeddings = client.embed(QUERIES)

    def get_hit_ids():
        results = client.recommend(QUERIES), client.recommend(embeddings)
        return [[[hit.id for hit in hits] for hits in result] for result in results]

    expected_ids = get_hit_ids()
    monkeypatch.setattr(reads, "SPLIT_NODES", 2)
    assert len(reads.build_embed_call(QUERIES, False).requests) == 5
    assert_close(client.embed(QUERIES), embeddings)
    assert get_hit_ids() == expected_ids
    assert (client.embed([]).shape, client.recommend([])) == ((0, 8), [])


def test_subgraph_accepts_torch_tensors_above_4_mib(get_fixture, serve):
    x, edge_index = torch.ones(200_000, 6), torch.tensor([[1, 2], [0, 0]])
    client = serve(get_fixture("plain"))
    embeddings = client.embed_subgraph(x, edge_index)
    assert_close(embeddings[:3], client.embed_subgraph(np.ones((3, 6)), edge_index, torch.arange(3)))
    assert embeddings.shape == (200_000, 8)


def test_unreachable_server_unresponsive_server_and_closed_client_raise():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        with Client(address) as client, pytest.raises(UnavailableError, match=address):
            client.info()
        listener.listen()
        with Client(address, timeout=0.2) as client, pytest.raises(DeadlineExceededError):
            client.info()
    with pytest.raises(NodekinError, match="closed") as error_info:
        client.info()
    assert error_info.value.code == grpc.StatusCode.FAILED_PRECONDITION


@pytest.mark.parametrize(
    ("module", "excluded_modules"),
    [
        ("nodekin", "torch pyarrow numba pandas polars"),
        ("nodekin_cli.main", "numpy grpc"),
        ("nodekin_server.rpc.server", "torch"),
        ("nodekin_server.store.generations", "faiss"),
    ],
)
def test_import_does_not_load_heavy_dependencies(module, excluded_modules):
    code = f"import sys, {module}; print(*sys.modules)"
    loaded_modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert module in loaded_modules
    assert not set(excluded_modules.split()) & set(loaded_modules)


def test_pandas_and_torch_values_equal_builtin_values(get_fixture, serve):
    client, features = serve(get_fixture("shop")), {"price": 3, "brand": "acme", "added": None}
    expected = client.embed([Node(type="item", features=features, neighbors=["1", "2"], relations="viewed")])
    for equivalent_features in (
        pd.Series(features),
        {"brand": "acme", "price": torch.tensor(3), "added": pd.NaT, "title": pd.NA},
    ):
        node = Node(
            type="item", features=equivalent_features, neighbors=torch.tensor([1, 2]), relations="viewed"
        )
        assert_close(client.embed([node]), expected)
    isolated_embeddings = client.embed_subgraph(pd.DataFrame([features]), [[], []], type="item")
    assert_close(isolated_embeddings, client.embed([Node(type="item", features=features)]))
    assert client.add_edges(pd.DataFrame({"a": [900], "b": ["x"]}), relation="viewed").created == 2
    assert expected[:1].model == copy.deepcopy(expected).model == client.info().model
    for invalid_call in (
        lambda: Client(50051),
        lambda: client.info(timeout="5"),
        lambda: client.recommend(torch.ones(1, 8, requires_grad=True), "item"),
        lambda: client.embed([Node(type="item", neighbors={"1": 5.0}, relations="rated")]),
    ):
        with pytest.raises(InvalidArgumentError):
            invalid_call()
