"""Writes the models and stores of a released commit, with the results that it served from them.

    PYTHONPATH=<the package directories of COMMIT> python -m tests.released.write_fixtures COMMIT

It uses only the documented commands and client, so it runs on the code of every release.
"""

import json
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from nodekin import Client, Node, Ref
from tests.support.cli_runner import COMMAND, run_cli_server
from tests.support.services import run_postgres

TABLES = "--nodes item=items.csv --edges user:item=ratings.csv"
TRAINING_OPTIONS = {
    "sage": "--model sage --weight rating --min-weight 3",
    "gps": "--model gps --heads 2 --layers 1 --encoding laplacian",
    "tgn": "--model tgn --heads 2 --time time",
}
STORES = {"93cbed5": ["sage"], "1d15d0c": ["sage", "gps", "tgn", "replica"]}


def write_tables(directory):
    """Writes items.csv and ratings.csv from a fixed seed."""
    rng, words = random.Random(0), ["red", "blue", "cup", "hat", "pen", "box", "old", "new"]
    items = [
        f'i{index},{" ".join(rng.sample(words, 4))},{rng.randint(1, 99)},"{rng.sample(range(1, 10), 3)}"'
        for index in range(70)
    ]
    ratings = [
        f"u{user},i{item},{rng.randint(1, 5)},{rng.randrange(10**6)}"
        for user in range(70)
        for item in rng.sample(range(70), 6)
    ]
    (directory / "items.csv").write_text("\n".join(["id,title,price,size", *items, ""]))
    (directory / "ratings.csv").write_text("\n".join(["user,item,rating,time", *ratings, ""]))


def run_command(line, directory):
    """Runs `nodekin LINE` in `directory`."""
    subprocess.run([*COMMAND, *line.split()], cwd=directory, check=True)


def send_writes(client, round_index, is_temporal):
    """Sends one write of each action that the store accepts."""
    options = {"times": [2e6 + round_index]} if is_temporal else {}
    features = {"title": "red hat", "price": 5, "size": [1, 2, 3]}
    client.upsert([Node(f"new-{round_index}", type="item", features=features)])
    client.add_edges([("u1", f"new-{round_index}")], ("user", "item"), **options)
    if not is_temporal:
        client.delete([Ref(f"u{10 + round_index}", "user")])
        client.add_edges([("u2", "i2"), ("u2", "i3")], ("user", "item"))
        client.remove_edges([("u2", "i2")], ("user", "item"))


def read_results(client):
    """Returns the model id, the position, every embedding and some hits, as JSON values."""
    client.flush()
    queries = [Ref("u1", "user"), Node(type="user", neighbors=["i1", "new-0"])]
    return {
        "model": client.info().model,
        "position": client.info().position,
        "embeddings": {
            f"{batch.type}:{node_id}": [round(value, 6) for value in embedding.tolist()]
            for batch in client.export()
            for node_id, embedding in zip(batch.ids, batch.embeddings)
        },
        "hits": [
            [[hit.id, hit.columns["price"]] for hit in hits]
            for hits in client.recommend(queries, "item", k=5, where={"price": {"gt": 9}}, columns=["price"])
        ],
    }


def write_store(name, model_name, directory, serve_options=""):
    """Writes a store with one batch of writes in its checkpoint, and a second batch in its log."""
    run_command(f"build {model_name}-model {TABLES} --out {name}-store", directory)
    with (
        run_cli_server(f"{name}-store {serve_options}", directory) as (address, _),
        Client(address) as client,
    ):
        send_writes(client, 0, model_name == "tgn")
        client.checkpoint()
        send_writes(client, 1, model_name == "tgn")
        (directory / f"{name}-results.json").write_text(json.dumps(read_results(client)))


def write_replica(directory):
    """Writes a replica, a backup of it from before the last writes, and a dump of its PostgreSQL log."""
    with run_postgres() as postgres:
        url = postgres.create_database()
        write_store("replica", "sage", directory, f"--log {url}")
        run_command("backup replica-store --out lagging-store", directory)
        with (
            run_cli_server(f"replica-store --log {url}", directory) as (address, _),
            Client(address) as client,
        ):
            send_writes(client, 2, is_temporal=False)
            (directory / "replica-results.json").write_text(json.dumps(read_results(client)))
        dump = subprocess.check_output(["pg_dump", "--inserts", "--no-owner", url], text=True)
    statements = [line for line in dump.splitlines() if line and not line.startswith(("--", "\\", "SET "))]
    (directory / "replica-log.sql").write_text("\n".join(statements))


def main(commit):
    """Writes COMMIT.tar.xz beside this file."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        write_tables(directory)
        for name in STORES[commit]:
            if name == "replica":
                write_replica(directory)
                continue
            options = f"{TRAINING_OPTIONS[name]} --dim 8 --epochs 1 --no-compare"
            run_command(f"train {TABLES} {options} --out {name}-model", directory)
            write_store(name, name, directory)
        shutil.make_archive(Path(__file__).with_name(commit), "xztar", directory, owner="root", group="root")


if __name__ == "__main__":
    main(sys.argv[1])
