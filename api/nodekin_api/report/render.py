"""Draws the charts of a report and renders its HTML template."""

import base64
import io
import warnings
from importlib.resources import files
from itertools import cycle
from typing import Any

import jinja2
import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from nodekin_api.report.samples import Samples
from nodekin_graph.arrays import FloatArray
from nodekin_graph.graph import Graph
from nodekin_graph.model.directory import Model
from nodekin_graph.model.manifest import TrainingCurves
from nodekin_graph.similarity import normalize_rows
from nodekin_models.evaluation.result import EvaluationResult, ScoreTable, Section

BLUE = "#2563a8"
ORANGE = "#d9730d"
_TYPE_COLORS = (BLUE, "#4c9f70", "#8e6bb5", "#7a8691", "#3aa6b9", "#b5a642")
_STYLE: Any = {
    "text.parse_math": False,  # a type name may contain dollar signs
    "svg.fonttype": "none",
    "svg.hashsalt": "",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
}
_METRIC_TITLES = {
    "recall": "Recall@{k}",
    "ndcg": "NDCG@{k}",
    "average_precision": "Average precision",
    "new_shown": "The fraction of the hits that are new items",
}


def render_page(model: Model, graph: Graph, evaluation: EvaluationResult, samples: Samples) -> str:
    """Returns the HTML. Text from the tables is escaped, and the page forbids scripts and network access."""
    template_source = files(__package__).joinpath("page.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(
        template_source
    )
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser renders the text, with its own fonts
        curves_uri = model.manifest.curves and _to_data_uri(_plot_curves(model.manifest.curves))
        projection_uri = _to_data_uri(_plot_projection(samples, graph.schema.type_names))
    return template.render(
        model_id=model.id,
        architecture=model.manifest.architecture,
        similarity=model.manifest.metric,
        node_counts=zip(graph.schema.type_names, np.diff(graph.bounds).tolist()),
        edge_count=sum(len(edges.sources) for edges in graph.edges),
        event_count=len(graph.events.times) if graph.events else 0,
        curves_uri=curves_uri,
        evaluation=evaluation,
        sections=[(section, _list_tables(section)) for section in evaluation.list_sections()],
        projection_uri=projection_uri,
        samples=samples,
    )


def _list_tables(section: Section) -> list[tuple[str, ScoreTable]]:
    """Returns the title and the table of each metric that `section` has."""
    return [
        (title.format(k=section.k), table)
        for metric, title in _METRIC_TITLES.items()
        if (table := ScoreTable.from_scenarios(section.scenarios, metric)).rows
    ]


def _to_data_uri(figure: Figure) -> str:
    figure.savefig(svg_buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg_buffer.getvalue()).decode()


def _plot_curves(curves: TrainingCurves) -> Figure:
    figure = Figure((9, 2.8))
    loss_axes, score_axes = figure.subplots(1, 2)
    fractional_epochs = [
        epoch + (index + 1) / len(losses)
        for epoch, losses in enumerate(curves.losses)
        for index in range(len(losses))
    ]
    loss_axes.plot(fractional_epochs, [loss for losses in curves.losses for loss in losses], color=BLUE)
    epochs = np.arange(1, len(curves.scores) + 1)
    score_axes.plot(epochs, np.array(curves.scores, float), "o-", color=ORANGE, markersize=3)
    score_axes.set_visible(any(score is not None for score in curves.scores))
    for axes, title in ((loss_axes, "Training loss"), (score_axes, f"Validation {curves.score_name}")):
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def _plot_projection(samples: Samples, type_names: tuple[str, ...]) -> Figure:
    """Plots two principal components, after normalization, so that large norms do not dominate."""
    stored_embeddings = normalize_rows(samples.embeddings)
    mean_embedding = stored_embeddings.mean(axis=0)
    components = np.linalg.svd(stored_embeddings - mean_embedding, full_matrices=False)[2][:2]
    components = np.pad(components, ((0, 2 - len(components)), (0, 0)))
    figure = Figure((9, 5.5))
    axes = figure.subplots()

    def plot_points(vectors: FloatArray, **style: Any) -> Any:
        x, y = components @ (vectors - mean_embedding).T
        return axes.scatter(x, y, **style)

    legend_entries = [
        (
            plot_points(
                stored_embeddings[samples.types == type_index], s=9, color=color, linewidths=0, alpha=0.55
            ),
            name,
        )
        for (type_index, name), color in zip(enumerate(type_names), cycle(_TYPE_COLORS))
    ]
    if 0 < samples.is_unseen.sum() < len(stored_embeddings):
        unseen_markers = plot_points(
            stored_embeddings[samples.is_unseen], s=22, facecolors="none", edgecolors="black", linewidths=0.5
        )
        legend_entries.append((unseen_markers, "not seen in training"))
    query_embeddings = normalize_rows(samples.query_embeddings)
    query_markers = plot_points(
        query_embeddings, s=90, marker="*", color=ORANGE, edgecolors="white", linewidths=0.5
    )
    legend_entries.append((query_markers, "query nodes"))
    figure.legend(*zip(*legend_entries), loc="outside right upper", frameon=False, markerscale=1.5)
    axes.set_axis_off()
    return figure
