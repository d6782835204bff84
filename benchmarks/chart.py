"""Draws the README's chart of the `side-by-side` results."""

import matplotlib
from matplotlib.figure import Figure

BAR_COLORS = ["#2563a8", "#9aa5b1", "#9aa5b1", "#dde2e7"]  # nodekin, the two PyG servers and the echo
MODEL_LABELS = {"sage": "GraphSAGE", "gat": "GAT"}
# By title: the load, the metric, the factor that converts it to the title's unit, and the label format.
PANELS = {
    "One caller: p50 in ms\n(lower is better)": ("1 caller", "p50", 1e3, "{:.1f}"),
    "32 callers: calls per second": ("32 callers", "rate", 1, "{:,.0f}"),
    "64 nodes per call: nodes per second": ("64 nodes, 4 callers", "rate", 64, "{:,.0f}"),
}


def write_chart(results, path):
    """Writes an SVG chart of `results[model name, load][server][metric]`, whose last server is the echo."""
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}):
        figure = Figure((9, 3.3), layout="constrained")
        grid = figure.subplots(len(MODEL_LABELS), len(PANELS), sharex="col", sharey=True)
        for (model_name, model_label), axes_row in zip(MODEL_LABELS.items(), grid):
            all_servers = list(results[model_name, "1 caller"])
            for (title, (load, metric, factor, label_format)), axes in zip(PANELS.items(), axes_row):
                # The echo does no work per node, so its rate in nodes per second is meaningless.
                servers = all_servers[:-1] if factor == 64 else all_servers
                values = [results[model_name, load][server][metric] * factor for server in servers]
                axes.bar_label(axes.barh(servers, values, color=BAR_COLORS), fmt=label_format, padding=3)
                axes.set(title=title if axes in grid[0] else "", xticks=[], xmargin=0.2, ylim=(3.6, -0.6))
                axes.spines[["top", "right", "bottom"]].set_visible(False)
                axes.tick_params(length=0)
            axes_row[0].set_ylabel(model_label, weight="bold")
        figure.savefig(path, metadata={"Date": None})
