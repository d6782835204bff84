import asyncio

import pytest

from nodekin import AsyncClient, Ref
from nodekin_server.rpc import servicer
from tests.support.cli_runner import run_cli_checked


@pytest.mark.parametrize("metric", [None, "dot", "cosine", "l2"])
def test_metric_reaches_the_server_from_every_entry_point(get_fixture, serve, monkeypatch, tmp_path, metric):
    client, queries, received_metrics = serve(get_fixture("plain")), [Ref("n1")], []
    decode_options = servicer.decode_recommend_options

    def record_metric(request, *arguments):
        received_metrics.append(request.metric)
        return decode_options(request, *arguments)

    async def call_async_recommend():
        async with AsyncClient(client.address) as async_client:
            await async_client.recommend(queries, metric=metric)
            return [hits async for hits in async_client.recommend_each(queries, metric=metric)]

    monkeypatch.setattr(servicer, "decode_recommend_options", record_metric)
    client.recommend(queries, metric=metric)
    list(client.recommend_each(queries, metric=metric))
    asyncio.run(call_async_recommend())
    run_cli_checked(
        f"recommend n1 --address {client.address}" + (f" --metric {metric}" if metric else ""), tmp_path
    )
    assert received_metrics == [metric or ""] * 5
