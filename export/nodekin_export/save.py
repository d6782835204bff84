"""Writes a model directory."""

from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
import safetensors.torch
from torch import Tensor, nn

from nodekin_export.onnx_export import export_graphs
from nodekin_export.ranker import export_ranker
from nodekin_export.verify import verify_graphs
from nodekin_graph.errors import InputError, quote_value
from nodekin_graph.features.layout import Assets
from nodekin_graph.files import atomic
from nodekin_graph.files.checksums import compute_checksums, write_metadata
from nodekin_graph.model.directory import Model, require_model_target
from nodekin_graph.model.manifest import MANIFEST_FILE, WEIGHTS_FILE, Manifest
from nodekin_graph.similarity import Metric
from nodekin_models.network import Network


def save_model(network: Network, manifest: Manifest, assets: Assets, output_directory: Path) -> Model:
    """Exports `network` to ONNX, writes the model directory and opens it.

    The directory appears atomically, and only after the ONNX graphs have been verified against the network.
    """
    require_model_target(output_directory)
    with atomic.write_atomically(output_directory) as temporary_directory:
        temporary_directory.mkdir()
        input_width = manifest.build_layout(assets).width + manifest.structure.width
        export_graphs(network.eval(), input_width, manifest.architecture.dim, temporary_directory)
        verify_graphs(network, input_width, temporary_directory)
        if manifest.ranker:
            export_ranker(manifest.ranker.weights, temporary_directory)
        assets.write(temporary_directory)
        (temporary_directory / WEIGHTS_FILE).write_bytes(safetensors.torch.save(network.state_dict()))
        manifest = msgspec.structs.replace(manifest, files=compute_checksums(temporary_directory))
        write_metadata(temporary_directory / MANIFEST_FILE, manifest)
    return Model.open(output_directory)


def from_pyg(
    model: nn.Module | Sequence[Callable[..., Tensor]],
    output_directory: str | Path,
    *,
    metric: Metric = "dot",
    layers: Sequence[Callable[..., Tensor]] | None = None,
    directed: bool = False,
    weight: str | None = None,
    labels: Sequence[str] = (),
) -> Model:
    """Writes a trained PyG model as a model directory. Its input is one unscaled vector column named "x".

    Args:
        model: The trained module, or a list of its modules and functions in order.
        output_directory: The output directory.
        metric: The similarity that the model was trained for: "dot", "cosine" or "l2".
        layers: The model's modules and functions in order, if its `forward` cannot be traced.
        directed: Whether edges are directed. `nodekin build` can also set it.
        weight: The column of edge weights, for GCNs only. `nodekin build` can also set it.
        labels: The label names for `predict`, if the model's outputs are label scores.
    """
    from nodekin_export.pyg.importer import import_model  # PyG is an optional dependency

    output_directory = Path(output_directory)
    require_model_target(output_directory)
    network, manifest, assets = import_model(model, layers, metric, labels, directed)
    if weight and "weight" not in manifest.left_open:
        raise InputError(
            f"`weight` is {quote_value(weight)}, but edge weights require a model of GCNConv layers whose "
            "`forward` passes its third argument, or data.edge_weight, to each of them"
        )
    return save_model(network, manifest.with_edge_options(directed, weight), assets, output_directory)
