"""Rebuilds a traced PyG model as a network, and verifies it against the source model."""

from collections.abc import Sequence

import msgspec
import numpy as np
import torch
from torch import nn

from nodekin_export.onnx_export import ExportError
from nodekin_export.pyg.functions import ConvertedStep
from nodekin_export.pyg.hetero import convert_hetero_trace
from nodekin_export.pyg.reference import LayerList, ReferenceModel, generate_test_graph
from nodekin_export.pyg.trace_parser import convert_homogeneous_trace
from nodekin_export.pyg.tracer import Call
from nodekin_export.verify import TOLERANCE
from nodekin_graph.embedder import Embedder
from nodekin_graph.errors import InputError, format_list
from nodekin_graph.features.encoders import VectorEncoder
from nodekin_graph.features.layout import Assets
from nodekin_graph.inference.full_graph import embed_graph
from nodekin_graph.model.manifest import Architecture, Step
from nodekin_graph.schema import Schema
from nodekin_graph.similarity import METRICS, Metric
from nodekin_models.backends.cpu import TorchBackend
from nodekin_models.families.builder import ModelBundle
from nodekin_models.layers import LAYERS
from nodekin_models.network import Network


@torch.no_grad()
def import_model(
    model: nn.Module | LayerList,
    layers: LayerList | None,
    metric: Metric,
    labels: Sequence[str],
    directed: bool = False,
) -> ModelBundle:
    """Returns a nodekin model with the same embeddings as `model`. See `from_pyg` for the arguments."""
    if metric not in METRICS:
        raise InputError(f"unknown metric {metric!r}; expected one of {format_list(METRICS)}")
    has_no_forward = isinstance(model, nn.Module) and type(model).forward is nn.Module.forward
    reference = ReferenceModel(layers if layers is not None and has_no_forward else model)
    traced_model = reference if layers is None else ReferenceModel(layers)
    schema, outputs = _trace_model(traced_model, directed)
    if traced_model.conv_types:
        converted_steps = convert_hetero_trace(outputs, schema, traced_model.conv_types)
    else:
        converted_steps = convert_homogeneous_trace(*outputs.values())
    output_width = next(iter(outputs.values())).width
    with torch.random.fork_rng(devices=[]):
        bundle = _build_model(converted_steps, schema, output_width, metric, tuple(map(str, labels)))
    _verify_model(bundle, reference, None)
    if "weight" in bundle.manifest.left_open:
        try:
            _verify_model(bundle, reference, "weight")
        except ExportError:  # its `forward` does not pass the edge weights to every convolution
            return bundle._replace(manifest=msgspec.structs.replace(bundle.manifest, left_open=("directed",)))
    return bundle


def _trace_model(model: ReferenceModel, directed: bool) -> tuple[Schema, dict[str, Call]]:
    """Returns the first candidate schema on which the model runs, and the last call for each node type."""
    failures = []
    for schema in model.list_candidate_schemas(directed):
        try:
            outputs = model.trace_model(generate_test_graph(schema, np.random.default_rng(0)))
        except Exception as error:  # the user's code can raise anything
            failures.append(str(error))
            continue
        if outputs:
            return schema, outputs
        failures.append(
            "it returns no embedding tensor; a model with several node types must come from `to_hetero`"
        )
    failure = failures[0] if failures else "it has no weight matrix"
    raise ExportError(
        f"the model cannot be run as model(x, edge_index) or model(data): {failure}. Import the module that "
        "contains the convolutions, such as model.encoder, or a list of its layers and activations"
    )


def _build_model(
    converted_steps: list[ConvertedStep],
    schema: Schema,
    output_width: int,
    metric: Metric,
    labels: tuple[str, ...],
) -> ModelBundle:
    steps = tuple(converted_step.step for converted_step in converted_steps)
    architecture = _build_architecture(steps, output_width, labels)
    network = Network(architecture).eval()
    for module, converted_step in zip(network.iterate_step_modules(), converted_steps, strict=True):
        zero_weights = {name: torch.zeros_like(tensor) for name, tensor in module.state_dict().items()}
        module.load_state_dict({**zero_weights, **converted_step.weights})
    open_options = []
    if len(schema.node_types) == len(schema.relations) == 1:
        open_options.append("directed")
        if all(layer.shape.weighted for layer in network.layers):
            open_options.append("weight")
    manifest = network.build_manifest(
        architecture=architecture,
        metric=metric,
        max_neighbors=None,
        marks_type=any(step.kind == "per_type" for step in steps),
        labels=labels,
        multi_label=bool(labels) and steps[-1].kind == "sigmoid",
        left_open=tuple(open_options),
        schema=schema,
        encoders=tuple(
            (VectorEncoder.create_identity("x", node_type.columns[0].width),)
            for node_type in schema.node_types
        ),
    )
    return ModelBundle(network, manifest, Assets())


def _build_architecture(steps: tuple[Step, ...], output_width: int, labels: tuple[str, ...]) -> Architecture:
    layer_kinds = [step.kind for step in steps if step.kind in LAYERS]
    if not layer_kinds:
        raise ExportError("the model has no SAGEConv, GCNConv, GATConv or GATv2Conv between x and its output")
    head: tuple[Step, ...] = ()
    if labels:
        if not len(set(labels)) == len(labels) == output_width:
            raise InputError(
                f"`labels` must have one distinct name for each of the model's {output_width} outputs, "
                f"got {len(labels)} names of which {len(set(labels))} are distinct"
            )
        # Probabilities pass through hardtanh unchanged. Softmax converts both logits and log-probabilities.
        returns_probabilities = steps[-1].kind in ("softmax", "sigmoid")
        head = (Step("hardtanh", {"min_val": 0}) if returns_probabilities else Step("softmax"),)
    return Architecture("+".join(dict.fromkeys(layer_kinds)), len(layer_kinds), output_width, 0, steps, head)


def _verify_model(bundle: ModelBundle, reference: ReferenceModel, weight_column: str | None) -> None:
    """Raises `ExportError` unless both models give the same embeddings on undirected and directed graphs."""
    network, manifest, assets = bundle
    embedder = Embedder(manifest, TorchBackend(network), manifest.build_layout(assets))
    rng = np.random.default_rng(1)
    schemas = dict.fromkeys(
        manifest.with_edge_options(directed, weight_column).schema for directed in (False, True)
    )
    for graph in (generate_test_graph(schema, rng) for schema in schemas):
        try:
            expected_embeddings = reference.embed_nodes(graph).numpy()
        except Exception as error:  # the user's code can raise anything
            raise ExportError(
                f"the model cannot be run on a test graph to verify its import: {error}"
            ) from error
        actual_embeddings = embed_graph(embedder, graph, graph.build_adjacency(), threads=1)[-1]
        max_difference = (
            np.abs(actual_embeddings - expected_embeddings).max()
            if actual_embeddings.shape == expected_embeddings.shape
            else np.inf
        )
        limit = TOLERANCE * max(1, np.abs(expected_embeddings).max())
        if not max_difference <= limit:  # also rejects NaN
            step_kinds = ", ".join(step.kind for step in manifest.architecture.steps)
            raise ExportError(
                f"the model was converted to [{step_kinds}], but that differs from its `forward` by "
                f"{max_difference:.3g} (limit {limit:.3g})"
            )
