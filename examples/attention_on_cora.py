"""Plots a GAT's attention weights for one Cora paper, next to the fixed weights of a GCN.

Usage: python examples/attention_on_cora.py CORA_DIRECTORY attention.png

CORA_DIRECTORY contains cora.content and cora.cites, from https://linqs.org/datasets/ (Sen et al. 2008).
"""

import logging
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

import nodekin_api
from nodekin import Client, Ref


def read_neighbors(citations_path):
    """Returns the set of papers that each paper cites or is cited by."""
    neighbors = defaultdict(set)
    for cited_paper, citing_paper in map(str.split, citations_path.read_text().splitlines()):
        neighbors[cited_paper].add(citing_paper)
        neighbors[citing_paper].add(cited_paper)
    return neighbors


def select_paper(topics, neighbors):
    """Returns the paper whose neighbors have the most distinct topics, among those with 8 to 12 neighbors."""
    candidates = [paper for paper in topics if 8 <= len(neighbors[paper]) <= 12]
    return max(candidates, key=lambda paper: len({topics[neighbor] for neighbor in neighbors[paper]}))


def explain_paper(paper, tables, label_column):
    """Trains a GAT to predict the topics, serves it, and returns its explanation of `paper`."""
    with tempfile.TemporaryDirectory() as directory:
        model_directory, store_directory = Path(directory, "model"), Path(directory, "store")
        nodekin_api.train(
            **tables,
            model="gat",
            task="label",
            label=label_column,
            dim=64,
            epochs=20,
            output_directory=model_directory,
        )
        nodekin_api.build_store(model_directory, **tables, output_directory=store_directory)
        with nodekin_api.serve(store_directory) as server, Client(server.address) as client:
            return client.explain([Ref(paper)])[0]


def plot_weights(papers, weights_by_title, topics):
    """Returns a figure with one star graph for each weight vector. `papers[0]` is at the center."""
    neighbor_count = len(papers) - 1
    points = np.append(0, np.exp(2j * np.pi * np.arange(neighbor_count) / neighbor_count))  # x + iy
    colors = {topic: f"C{index}" for index, topic in enumerate(sorted(set(topics.values())))}
    figure = Figure((13, 5), layout="constrained")
    figure.suptitle(f"Paper {papers[0]} and its neighbors, colored by topic")
    for axes, (title, weights) in zip(figure.subplots(1, len(weights_by_title)), weights_by_title.items()):
        for point, weight, paper in zip(points, weights, papers):
            axes.plot([0, point.real], [0, point.imag], color="0.6", linewidth=50 * weight, zorder=0)
            axes.scatter(point.real, point.imag, 900, colors[topics[paper]])
            axes.text(point.real, point.imag, f"{weight:.2f}", color="white", ha="center", va="center")
        axes.set(title=title, xlim=(-1.2, 1.2), ylim=(-1.2, 1.2), aspect=1)
        axes.set_axis_off()
    plotted_topics = sorted({topics[paper] for paper in papers})
    handles = [Patch(color=colors[topic], label=topic) for topic in plotted_topics]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    return figure


def write_attention_plot(cora_directory, output_path):
    """Trains on the files in `cora_directory`, and writes the plot to `output_path`."""
    tables = {"nodes": cora_directory / "cora.content", "edges": cora_directory / "cora.cites"}
    rows = [line.split() for line in tables["nodes"].read_text().splitlines()]
    topics = {row[0]: row[-1] for row in rows}
    neighbors = read_neighbors(tables["edges"])
    # The file has no header, so its columns are named 1, 2 and so on. The last one is the topic.
    explanation = explain_paper(select_paper(topics, neighbors), tables, label_column=str(len(rows[0])))
    papers = [neighbor.id for neighbor in explanation.neighbors]  # the paper itself is first
    head_weights = np.vstack(explanation.weights)
    gcn_weights = np.array([(1 + len(neighbors[paper])) ** -0.5 for paper in papers])
    weights_by_title = {
        "GAT, mean of all heads": head_weights.mean(axis=0),
        "GAT, most selective head": head_weights[head_weights.std(axis=1).argmax()],
        "GCN": gcn_weights / gcn_weights.sum(),
    }
    plot_weights(papers, weights_by_title, topics).savefig(output_path)


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("nodekin_api").setLevel(logging.INFO)
    write_attention_plot(Path(sys.argv[1]), sys.argv[2])
