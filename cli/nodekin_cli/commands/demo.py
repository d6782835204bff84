"""The `demo` command."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from nodekin_cli.options.threads import add_threads_option
from nodekin_graph.errors import UserError

if TYPE_CHECKING:
    from nodekin import Client, Node

_TABLES = "--nodes item=items.csv --edges user:item=purchases.csv"
_SETUP_COMMANDS = (f"train {_TABLES} --dim 32 --epochs 3 --out model", f"build model {_TABLES} --out store")


@add_threads_option
def run_demo(
    serve: Annotated[
        bool, Option("--serve", help="Keep the server and its web console running until Ctrl+C.")
    ] = False,
    http_port: Annotated[
        int, Option(min=0, max=65535, help="The console's port with --serve; 0 selects a free one.")
    ] = 0,
) -> None:
    """Train, build, serve and query on a generated catalog, offline."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that the directory is removed
    from nodekin_api.datasets import write_demo_tables

    with tempfile.TemporaryDirectory(prefix="nodekin-demo-") as directory:
        item_names = write_demo_tables(Path(directory))
        print("This catalog is generated: it has six departments, and each customer prefers one.")
        for command in _SETUP_COMMANDS:
            _run_command(command, directory)
        _serve_store(Path(directory, "store"), item_names, http_port if serve else None)


def _run_command(command: str, directory: str) -> None:
    """Runs a step in a separate process, because torch and FAISS in one process crash on macOS."""
    print(f"\n$ nodekin {command}", flush=True)
    exit_status = subprocess.call(
        [sys.executable, "-P", "-m", "nodekin_cli", *command.split()],
        cwd=directory,
        env={name: value for name, value in os.environ.items() if not name.startswith("NODEKIN_")},
    )
    if exit_status:
        raise UserError(f"the demo step `nodekin {command}` failed with exit status {exit_status}")


def _serve_store(store_directory: Path, item_names: dict[str, str], http_port: int | None) -> None:
    """Queries a server of `store_directory`. With `http_port`, it then serves until SIGINT."""
    from nodekin import Client
    from nodekin_api.serving import ServerOptions, serve

    http_option = "" if http_port is None else f" --http-port {http_port}"
    print(f"\n$ nodekin serve store --port 0{http_option}", flush=True)
    with serve(store_directory, ServerOptions(http_port=http_port).to_settings(keys=())) as server:
        print(f"serving store on {server.device_description}, listening on {server.address}")
        with Client(server.address) as client:
            _print_examples(client, item_names)
        if address := server.http_address:
            with suppress(KeyboardInterrupt):
                print(f"\nOpen the console at http://{address}/ and press Ctrl+C to stop.")
                print(f"HTTP on {address}", flush=True)
                while True:
                    time.sleep(0.2)  # a signal delivered to another thread does not interrupt a sleep


def _print_examples(client: Client, item_names: dict[str, str]) -> None:
    from nodekin import Node

    def print_hits(query: Node) -> None:
        for hit in client.recommend([query], type="item", k=5)[0]:
            print(f"  {hit.score:6.2f}  {item_names[hit.id]}")

    purchased_ids = ["item-0", "item-9", "item-18"]
    print(f"\nA new user bought: {', '.join(item_names[item_id] for item_id in purchased_ids)}\nRecommended:")
    print_hits(Node(type="user", neighbors=purchased_ids))
    print("\nA new item, which nobody has bought: electric guitar (music)\nSimilar items:")
    print_hits(Node(type="item", features={"name": "electric guitar", "department": "music", "price": 80}))
