"""Checks that a valid request can be answered by the current model and state."""

from nodekin_graph.errors import StateError
from nodekin_graph.model.manifest import Manifest


def validate_prediction_level(manifest: Manifest, is_graph_level: bool) -> None:
    """Raises StateError unless the model has labels of the requested level: whole graphs or nodes."""
    if not manifest.labels:
        raise StateError("this model has no labels to predict; train one with --task label --label COLUMN")
    if is_graph_level and not manifest.structure.pooling:
        raise StateError("this model predicts the labels of nodes, not of whole graphs; call predict")
    if not is_graph_level and manifest.structure.pooling:
        raise StateError("this model predicts the labels of whole graphs, not of nodes; call predict_graphs")
