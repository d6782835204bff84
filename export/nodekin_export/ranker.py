"""Exports a ranker to ONNX. The graph is written directly, because a trace has a high fixed cost."""

from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import onnx

from nodekin_export.verify import TOLERANCE, check_output
from nodekin_graph.backends.onnx.cpu import OPSET
from nodekin_graph.model.file_names import RANKER_FILE
from nodekin_graph.model.ranker import RankerWeights
from nodekin_graph.ranking.features import FEATURE_COUNT
from nodekin_graph.ranking.ranker import Ranker
from nodekin_models.ranking.network import RankerNetwork, compute_scores

_GRAPH = f"""
<ir_version: 10, opset_import: ["" : {OPSET}]>
ranker (float[candidates, {FEATURE_COUNT}] features) => (float[candidates] scores) {{
    preactivations = Gemm(features, hidden, bias)
    activations = Tanh(preactivations)
    hidden_scores = MatMul(activations, output)
    linear_scores = MatMul(features, linear)
    scores = Add(linear_scores, hidden_scores)
}}
"""


def export_ranker(weights: RankerWeights, output_directory: Path) -> None:
    """Writes ranker.onnx. Raises `ExportError` if it differs from the torch module."""
    model = onnx.parser.parse_model(_GRAPH)
    for name, values in msgspec.structs.asdict(weights).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(values, np.float32), name))
    (output_directory / RANKER_FILE).write_bytes(model.SerializeToString())
    features = np.random.default_rng(0).uniform(-2, 6, (100, FEATURE_COUNT)).astype(np.float32)
    expected_scores = compute_scores(RankerNetwork(weights).requires_grad_(False), features)
    compute_output = partial(Ranker(output_directory).compute_scores, features)
    check_output("random features", TOLERANCE, "the ranker", compute_output, expected_scores)
