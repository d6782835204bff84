"""Compares a warm start after 10% more events with training from scratch.

The warm start's constants were tuned on Online Retail, on Amazon Photo, and on MovieLens with 55% and 70% of
the events as training data. The test events of the latter overlap those that are predicted here.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import pandas

from benchmarks.measurement import print_header, print_row
from nodekin import Ref
from nodekin_api import LocalClient, build_store, train

TRAINING_FRACTION = 0.85  # of the events; the serving model is trained on 1 / GROWTH of those
GROWTH = 1.1
TOP_K = 20
# By data set: the file, and its user, item and time columns.
DATA_SETS = {
    "MovieLens small": ("ml-latest-small/ratings.csv", ["userId", "movieId", "timestamp"]),
    "Deskdrop": ("deskdrop/interactions.csv.gz", ["personId", "contentId", "timestamp"]),
}


def read_events(path, columns):
    """Returns a DataFrame with the columns user, item and time, in time order."""
    events = pandas.read_csv(path, usecols=columns)[columns].set_axis(["user", "item", "time"], axis=1)
    return events.astype({"user": str, "item": str}).sort_values("time", kind="stable")


def to_tables(events):
    """Returns the table options for `events`."""
    return {"edges": {("user", "item"): events}, "source_column": "user", "target_column": "item"}


def split_later_events(past_events, events):
    """Returns the events of the store to query, and each user's set of expected items.

    The store has `past_events` and the earlier half of each user's later items. The other half is expected.
    """
    later_events = events.drop_duplicates(["user", "item"]).drop(past_events.index, errors="ignore")
    events_by_user = later_events.groupby("user")
    is_input = events_by_user.cumcount() < events_by_user["item"].transform("size") // 2
    stored_events = pandas.concat([past_events, later_events[is_input]])
    expected = later_events[
        ~is_input
        & later_events["user"].isin(stored_events["user"])
        & later_events["item"].isin(stored_events["item"])
    ]
    return stored_events, expected.groupby("user")["item"].agg(set)


def measure_recalls(model_directory, stored_events, expected_items):
    """Returns each user's recall in a store of the model."""
    store_directory = model_directory.with_suffix(".store")
    build_store(model_directory, **to_tables(stored_events), output_directory=store_directory)
    with LocalClient(store_directory) as client:
        results = client.recommend([Ref(user, "user") for user in expected_items.index], "item", TOP_K)
    return np.array(
        [len(items & {hit.id for hit in hits}) / len(items) for hits, items in zip(results, expected_items)]
    )


def time_training(**options):
    """Returns the wall and CPU seconds of `train`, including the export and any comparison with a store."""
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    train(compare=False, device="cpu", **options)
    return time.perf_counter() - wall_start, time.process_time() - cpu_start


def compare_retraining(events, directory):
    """Returns the name, the per-user recalls, and the wall and CPU seconds of each training method."""
    past_events = events[: int(TRAINING_FRACTION * len(events))]
    serving_events = past_events[: int(len(past_events) / GROWTH)]
    serving_directory, store_directory = directory / "serving", directory / "store"
    train(**to_tables(serving_events), time="time", compare=False, output_directory=serving_directory)
    build_store(serving_directory, **to_tables(past_events), output_directory=store_directory)
    durations = {
        "from scratch": time_training(
            **to_tables(past_events), time="time", output_directory=directory / "from scratch"
        ),
        "warm start": time_training(store=store_directory, output_directory=directory / "warm start"),
        "serving": (0, 0),
    }
    queries = split_later_events(past_events, events)
    return [
        (name, measure_recalls(directory / name, *queries), *seconds) for name, seconds in durations.items()
    ]


def measure_retraining(options):
    """Prints one run for each data set in `options.data`."""
    columns = ["data set", "model", f"Recall@{TOP_K}", "difference ± standard error", "wall time", "CPU time"]
    print_header(f"Retraining after {GROWTH - 1:.0%} more events", *columns)
    for data_name, (file_name, event_columns) in DATA_SETS.items():
        with tempfile.TemporaryDirectory() as directory:
            runs = compare_retraining(read_events(options.data / file_name, event_columns), Path(directory))
        for name, recalls, *durations in runs:
            differences = recalls - runs[0][1]
            standard_error = differences.std(ddof=1) / np.sqrt(len(differences))
            print_row(
                f"{data_name}, {len(recalls)} users",
                name,
                f"{recalls.mean():.3f}",
                f"{differences.mean():+.3f} ± {standard_error:.3f}",
                *(f"{seconds:.0f} s" for seconds in durations),
            )
