"""Forks while a client is in a given state, and prints the outcome in each child.

It runs as a script, because the test process has a gRPC server, which cannot survive a fork.
"""

import asyncio
import itertools
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress

from nodekin import AsyncClient, Client, FailedPreconditionError, NodekinError, Ref

scenario, address, fork_count = sys.argv[1:]
client, async_client, stream = Client(address, retries=0), AsyncClient(address, retries=0), None
parent_errors = []


def send_writes_in_loop():
    while True:
        try:
            client.delete(["absent"])
        except NodekinError as error:
            parent_errors.append(error)


def call_unresponsive_server(port):
    with suppress(NodekinError):
        Client(f"127.0.0.1:{port}").info()


async def use_async_client(target, close):
    await target.info(timeout=10)
    if close:
        await target.close()


def run_child():
    signal.alarm(30)
    calls = [
        lambda: client.embed([Ref("n1")], timeout=10),
        lambda: list(Client(address).recommend_each([Ref("n1")], timeout=10)),
        lambda: asyncio.run(use_async_client(async_client, close=True)),
    ]
    if stream:
        calls.append(lambda: next(stream))
    outcomes = set()
    for call in calls:
        try:
            call()
            outcomes.add("worked")
        except FailedPreconditionError as error:
            outcomes.add("raised" if "fork" in str(error) else repr(error))
    client.close()
    print(*outcomes, flush=True)
    sys.exit()  # with finalizers, which must not hang either


if scenario != "unused":
    client.info()
if scenario == "short calls":
    for _ in range(2):
        threading.Thread(target=send_writes_in_loop, daemon=True).start()
elif scenario == "long call":
    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=call_unresponsive_server, args=[listener.getsockname()[1]], daemon=True).start()
    connection = listener.accept()
elif scenario == "open stream":
    stream = client.recommend_each(time.sleep(0.01) or Ref("n1") for _ in itertools.count())
    next(stream)
elif scenario == "abandoned stream":
    next(client.export())
elif scenario == "open AsyncClient":
    asyncio.run(use_async_client(async_client, close=False))
elif scenario == "closed AsyncClient":
    asyncio.run(use_async_client(closed_client := AsyncClient(address), close=True))

for _ in range(int(fork_count)):
    if not (pid := os.fork()):
        run_child()
    assert os.waitpid(pid, 0)[1] == 0
    client.delete(["absent"])
assert not parent_errors, parent_errors
os._exit(0)
