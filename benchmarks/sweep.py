"""Times every command and call for every model, on generated CSV files that no default was tuned on."""

import itertools
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks.measurement import measure_median, print_header, print_row, time_call
from benchmarks.processes import run_cli, serve_store
from nodekin import Client, FailedPreconditionError, InvalidArgumentError, Node, Ref
from nodekin_models.layers import LAYERS
from nodekin_models.recipe import TEMPORAL_MODELS

NODE_COUNTS = (5_000, 50_000)


def write_shop_tables(directory, node_count):
    """Writes items.csv and orders.csv, and returns the command-line options that read them.

    40% of the nodes are items with a text, a category and a price. Each user has about ten orders.
    """
    rng = np.random.default_rng(node_count)
    item_count, user_count = node_count * 2 // 5, node_count * 3 // 5
    title_words = rng.zipf(1.3, (item_count, 4)) % 3000
    shelves = rng.integers(50, size=item_count)
    item_columns = {
        "sku": [f"sku-{item:x}" for item in range(item_count)],
        "title": [" ".join(f"word{word}" for word in words) for words in title_words.tolist()],
        "shelf": [f"shelf {shelf}" for shelf in shelves.tolist()],
        "price": rng.lognormal(3, 1, item_count).round(2),
    }
    buyers = rng.integers(user_count, size=10 * user_count)
    # Most of a user's orders are from one shelf.
    ranks_by_shelf = (buyers % 50 * item_count // 50 + rng.zipf(1.2, len(buyers))) % item_count
    order_columns = {
        "buyer": [f"{buyer}@example.com" for buyer in buyers.tolist()],
        "sku": pa.array(item_columns["sku"]).take(np.argsort(shelves)[ranks_by_shelf]),
        "time": np.arange(len(buyers)),
    }
    pyarrow.csv.write_csv(pa.table(item_columns), items_path := directory / "items.csv")
    pyarrow.csv.write_csv(pa.table(order_columns), orders_path := directory / "orders.csv")
    return ["--nodes", f"item={items_path}", "--edges", f"user:item={orders_path}", "--time", "time"]


def _build_calls(client, is_temporal):
    """Returns the client calls to time, by label. Each takes an index, so that requests are distinct."""
    timestamps = itertools.count(10**9)

    def get_time_keywords():
        return {"times": next(timestamps)} if is_temporal else {}

    def build_user(index, user_id=None, **keywords):
        neighbors = [f"sku-{(index * 37 + offset * 101) % 2000:x}" for offset in range(10)]
        return Node(user_id, type="user", neighbors=neighbors, **keywords)

    def add_edge_and_flush(index):
        edge = f"{index}@example.com", f"sku-{index + 99:x}"
        client.add_edges([edge], ("user", "item"), **get_time_keywords())
        client.flush()

    return {
        "embed": lambda index: client.embed([build_user(index)]),
        "embed 256": lambda index: client.embed([build_user(index + offset) for offset in range(256)]),
        "embed, text": lambda index: client.embed(
            [Node(type="item", features={"title": f"word{index} word1", "price": index})]
        ),
        "recommend": lambda index: client.recommend([build_user(index)], "item"),
        "recommend, stored": lambda index: client.recommend([Ref(f"sku-{index:x}", "item")], "item"),
        "recommend, filtered": lambda index: client.recommend(
            [build_user(index)], "item", where={"price": {"lt": 9 + index}}, columns=["title"]
        ),
        "explain": lambda index: client.explain([build_user(index)]),
        "upsert": lambda index: client.upsert(
            [build_user(index, f"new-{next(timestamps)}", **get_time_keywords())]
        ),
        "add_edges, flush": add_edge_and_flush,
        "delete": lambda index: client.delete([f"{index + 50}@example.com"], "user"),
    }


def _time_model(model_name, table_arguments, directory, epoch_count):
    """Returns the seconds of each command and call by label; NaN for a call that the model rejects."""
    model_directory, store_directory = directory / "model", directory / "store"
    shutil.rmtree(store_directory, ignore_errors=True)
    train_arguments = ["--model", model_name, "--epochs", epoch_count, "--no-compare"]
    seconds_by_label = {
        "train": time_call(run_cli, "train", *table_arguments, *train_arguments, "--out", model_directory),
        "build": time_call(run_cli, "build", model_directory, *table_arguments, "--out", store_directory),
        "export": time_call(run_cli, "export", store_directory, "--out", directory / "out.parquet"),
    }
    start = time.perf_counter()
    with serve_store(store_directory) as (address, _), Client(address) as client:
        seconds_by_label["serve"] = time.perf_counter() - start
        for label, call in _build_calls(client, model_name in TEMPORAL_MODELS).items():
            try:
                seconds_by_label[label] = measure_median(call, range(3 if "flush" in label else 20))
            except FailedPreconditionError, InvalidArgumentError:
                seconds_by_label[label] = np.nan
        seconds_by_label["checkpoint"] = time_call(client.checkpoint)
    return seconds_by_label


def _format_milliseconds(seconds):
    decimal_count = 1 if seconds < 0.1 else 0
    return f"{1e3 * seconds:,.{decimal_count}f}"


def run_sweep(options):
    """Prints one table for each graph size, with a row per model and a column per command or call."""
    with tempfile.TemporaryDirectory(dir=options.work) as directory:
        for node_count in options.nodes or NODE_COUNTS:
            table_arguments = write_shop_tables(Path(directory), node_count)
            for index, model_name in enumerate(options.models or [*LAYERS, *TEMPORAL_MODELS]):
                seconds_by_label = _time_model(model_name, table_arguments, Path(directory), options.epochs)
                if index == 0:
                    print_header(f"{node_count:,} nodes, in ms", "model", *seconds_by_label)
                print_row(model_name, *map(_format_milliseconds, seconds_by_label.values()))
