"""Measures temporal models on CollegeMsg: average precision, a replay through a server, and speed."""

import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch_geometric.nn import TGNMemory, TransformerConv
from torch_geometric.nn.models.tgn import IdentityMessage, LastAggregator, LastNeighborLoader

from benchmarks.measurement import (
    format_microseconds,
    format_percentages,
    measure_median,
    print_header,
    print_row,
)
from benchmarks.processes import run_job_groups, serve_store
from nodekin import Client, Ref
from nodekin_api import EdgeTable, Tables, load_graph
from nodekin_export import save_model
from nodekin_graph.arrays import split_range
from nodekin_graph.device import open_cpu_embedder
from nodekin_graph.temporal.history import History
from nodekin_graph.temporal.memory import Timeline
from nodekin_models.evaluation.temporal import EventSplit
from nodekin_models.metrics.events import compute_average_precision, sample_targets, score_pairs
from nodekin_models.recipe import TEMPORAL_MODELS, parse_recipe
from nodekin_server.store.maintenance import build_store

SCENARIO_NAMES = [
    f"{group} nodes, {kind} negatives"
    for kind in ("random", "historical")
    for group in ("all", "known", "unseen")
]


def _load_college_messages(data_directory):
    edge_table = EdgeTable(str(data_directory / "collegemsg/CollegeMsg.txt"))
    return load_graph(Tables(edges=(edge_table,), time="3"), temporal=True)


def _train_and_evaluate_model(data_directory, settings, seed, include_static):
    """Returns the training seconds, and the average precision by scenario and method."""
    split = EventSplit(_load_college_messages(data_directory), seed)
    start = time.perf_counter()
    training_outcome = split.train_model(parse_recipe(settings))
    return time.perf_counter() - start, split.evaluate_model(training_outcome, with_static=include_static)


def measure_average_precision(options):
    """Prints the average precision of each temporal model. The runs of TGAT also score all baselines."""
    settings_by_label = {name: {"model": name} for name in TEMPORAL_MODELS}
    settings_by_label["tgn, no signature"] = {"model": "tgn", "encoding": []}
    jobs_by_label = {
        label: [
            (_train_and_evaluate_model, options.data, settings, seed, label == "tgat")
            for seed in range(options.seeds or 3)
        ]
        for label, settings in settings_by_label.items()
    }
    print_header("Average precision", "method", *SCENARIO_NAMES, "training time on one core")
    for label, results in run_job_groups(jobs_by_label):
        seconds, scores_by_seed = zip(*results)
        methods = scores_by_seed[0][SCENARIO_NAMES[0]] if label == "tgat" else ["model"]
        for method in methods:
            cells = [
                format_percentages([scores[name][method] for scores in scores_by_seed])
                for name in SCENARIO_NAMES
            ]
            if method == "model":
                print_row(label, *cells, f"{fmean(seconds):.0f} s")
            else:
                print_row(method, *cells, "")


def _send_events(client, graph, events):
    edges = list(zip(graph.ids.get_ids(events.sources), graph.ids.get_ids(events.targets)))
    client.add_edges(edges, times=events.times)


def _replay_events(store_directory, graph, test_events, negative_targets, with_kill):
    """Scores the events of each timestamp through a server, and then sends them to it.

    Returns the positive and negative scores [2, event count], and the final embeddings of all nodes.
    `with_kill` kills and restarts the server after half of the timestamps.
    """
    times = test_events.times
    ranges = list(pairwise([0, *(np.flatnonzero(np.diff(times)) + 1), len(times)]))
    middle_index = len(ranges) // 2
    scores = []
    for server_ranges in (ranges[:middle_index], ranges[middle_index:]) if with_kill else (ranges,):
        with serve_store(store_directory) as (address, process), Client(address) as client:
            for start, stop in server_ranges:
                events = test_events.select(slice(start, stop))
                nodes = np.concatenate([events.sources, events.targets, negative_targets[start:stop]])
                embeddings = client.embed(list(map(Ref, graph.ids.get_ids(nodes))), time=events.times[0])
                embeddings = embeddings.reshape(3, stop - start, -1)
                scores.append((embeddings[:1] * embeddings[1:]).sum(axis=2))
                _send_events(client, graph, events)
            final_embeddings = client.embed(list(map(Ref, graph.ids.get_ids(np.arange(graph.count)))))
            process.kill()
    return np.hstack(scores), final_embeddings


class _PygTgn(torch.nn.Module):
    """The network of PyG's TGN example, with nodekin's widths."""

    def __init__(self, node_count):
        super().__init__()
        self.memory = TGNMemory(node_count, 1, 64, 16, IdentityMessage(1, 64, 16), LastAggregator())
        self.conv = TransformerConv(64, 64, heads=2, edge_dim=17)
        self.neighbor_loader = LastNeighborLoader(node_count, 20)
        self.eval()

    def observe_events(self, sources, targets, times):
        self.memory.update_state(sources, targets, times, torch.zeros(len(times), 1))
        self.neighbor_loader.insert(sources, targets)

    def embed_nodes(self, nodes, event_times):
        sampled_nodes, edges, event_indexes = self.neighbor_loader(nodes)
        memory, update_times = self.memory(sampled_nodes)
        time_encodings = self.memory.time_enc((update_times[edges[0]] - event_times[event_indexes]).float())
        return self.conv(memory, edges, torch.nn.functional.pad(time_encodings, (0, 1)))


@torch.no_grad()
def _compare_speed_with_pyg(model, graph):
    """Prints the in-process speed of memory updates and of queries."""
    torch.set_num_threads(1)
    embedder, events, hashes = open_cpu_embedder(model), graph.events, graph.ids.hashes
    pyg_tgn = _PygTgn(graph.count)
    sources, targets, times = (
        torch.from_numpy(array.astype(np.int64)) for array in (events.sources, events.targets, events.times)
    )
    timeline = Timeline(model.manifest, embedder.backend, History(graph.schema))
    table = np.ones((graph.count, embedder.widths[0]), np.float32)
    print_header("TGN in process, one thread", "measure", "nodekin", "PyG", "speedup")
    for batch_size, start, stop in ((200, 0, 58_000), (1, 58_000, 59_500)):
        batches = [slice(*bounds) for bounds in split_range(start, stop, batch_size)]
        seconds = measure_median(
            lambda batch: timeline.apply_change(timeline.history.add_events(events.select(batch), hashes)),
            batches,
        )
        pyg_seconds = measure_median(
            lambda batch: pyg_tgn.observe_events(sources[batch], targets[batch], times[batch]), batches
        )
        rates = f"{batch_size / seconds:,.0f}", f"{batch_size / pyg_seconds:,.0f}"
        print_row(f"events per second, in batches of {batch_size}", *rates, f"{pyg_seconds / seconds:.1f}x")
    for batch_size in (1, 200):
        queries = [
            np.unique(events.sources[start:stop])
            for start, stop in split_range(0, 200 * batch_size, batch_size)
        ]
        seconds = measure_median(
            lambda nodes: timeline.embed_nodes(table, nodes, np.full(len(nodes), timeline.history.now)),
            queries,
        )
        pyg_seconds = measure_median(
            lambda nodes: pyg_tgn.embed_nodes(torch.from_numpy(nodes), times), queries
        )
        print_row(
            f"embedding the sources of a batch of {batch_size}",
            format_microseconds(seconds),
            format_microseconds(pyg_seconds),
            f"{pyg_seconds / seconds:.1f}x",
        )


def _measure_event_rate(store_directory, graph):
    """Returns the events per second that a server stores durably, in calls of 1,000 events."""
    event_count = len(graph.events.times)
    with serve_store(store_directory) as (address, _), Client(address) as client:
        start = time.perf_counter()
        for bounds in split_range(0, event_count, 1000):
            _send_events(client, graph, graph.events.select(slice(*bounds)))
        return event_count / (time.perf_counter() - start)


def measure_serving(options):
    """Prints TGN's speed, and compares its offline scores with those of a server that is killed once."""
    graph = _load_college_messages(options.data)
    split = EventSplit(graph, 0)
    training_outcome, test_events = split.train_model(parse_recipe({"model": "tgn", "epochs": 1})), split.test
    negative_targets = sample_targets(test_events, graph.events, np.random.default_rng(0))
    timeline, table = training_outcome.task.replay_events(graph.events)
    offline_scores = score_pairs(timeline, table, test_events, [test_events.targets, negative_targets])
    with tempfile.TemporaryDirectory(dir=options.work) as directory:
        model = save_model(*training_outcome.bundle, Path(directory, "model"))
        _compare_speed_with_pyg(model, graph)

        def build_event_store(name, event_count):
            build_store(
                Path(directory, name), model, graph.with_events(graph.events.select(slice(event_count)))
            )
            return Path(directory, name)

        history_event_count = len(graph.events.times) - len(test_events.times)
        replay_inputs = graph, test_events, negative_targets
        scores, embeddings = _replay_events(
            build_event_store("killed", history_event_count), *replay_inputs, with_kill=True
        )
        _, reference_embeddings = _replay_events(
            build_event_store("reference", history_event_count), *replay_inputs, with_kill=False
        )
        event_rate = _measure_event_rate(build_event_store("empty", 0), graph)
    print_header(
        "TGN after one epoch, through a server",
        "offline average precision",
        "replayed, with a kill -9",
        "maximum embedding difference from a run without the kill",
        "durable events per second",
    )
    print_row(
        f"{100 * compute_average_precision(*offline_scores):.2f}",
        f"{100 * compute_average_precision(*scores):.2f}",
        f"{np.abs(embeddings - reference_embeddings).max():.0e}",
        f"{event_rate:,.0f}",
    )
