import asyncio
import inspect
from contextlib import ExitStack, closing

import pytest

from nodekin import AsyncClient, Client


class BlockingAdapter:
    """Runs each call of an AsyncClient to completion, so that one test covers both clients."""

    def __init__(self, *arguments, **options):
        self._runner = asyncio.Runner()
        self._client = AsyncClient(*arguments, **options)

    def __getattr__(self, name):
        def run_method(*arguments, **options):
            result = getattr(self._client, name)(*arguments, **options)
            return self._iterate_stream(result) if inspect.isasyncgen(result) else self._runner.run(result)

        return run_method

    def _iterate_stream(self, generator):
        while (item := self._runner.run(anext(generator, None))) is not None:
            yield item

    def close(self):
        with self._runner:
            self._runner.run(self._client.close())


@pytest.fixture(params=[Client, BlockingAdapter], ids=["Client", "AsyncClient"])
def connect(request):
    """A factory of clients, which are closed after the test. Each test runs once per client class."""
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(closing(request.param(*arguments, **options)))
