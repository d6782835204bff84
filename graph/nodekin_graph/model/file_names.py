"""The names of the files in a model directory."""

from nodekin_graph.features.node_vectors import BASIS_FILES, KNOWN_FILES, SUPERSEDED_FILE
from nodekin_graph.features.text_model import TEXT_MODEL_FILES
from nodekin_graph.model.manifest import WEIGHTS_FILE

START_FILE = "start.onnx"
UNSEEN_NODE_FILE = "arrive.onnx"
PREDICT_FILE = "predict.onnx"
FULL_MODEL_FILE = "model.onnx"
RANKER_FILE = "ranker.onnx"


def get_layer_file_name(layer: int) -> str:
    """Returns the name of the graph that computes the output rows of `layer`."""
    return f"layer-{layer}.onnx"


def get_weights_file_name(layer: int) -> str:
    """Returns the name of the optional graph that computes the neighbor weights of `layer`."""
    return f"shares-{layer}.onnx"


def list_embedding_files(layer_count: int) -> list[str]:
    """Returns the names of the graphs that every model needs to compute embeddings."""
    return [START_FILE, UNSEEN_NODE_FILE, *map(get_layer_file_name, range(layer_count))]


def list_optional_graph_files(layer_count: int) -> list[str]:
    """Returns the names of the graphs for predictions and explanations, which only some models have."""
    return [PREDICT_FILE, *map(get_weights_file_name, range(layer_count))]


def list_model_files(layer_count: int) -> list[str]:
    """Returns the name of every file, except the manifest, that a model directory can have."""
    return [
        *list_embedding_files(layer_count),
        *list_optional_graph_files(layer_count),
        FULL_MODEL_FILE,
        RANKER_FILE,
        WEIGHTS_FILE,
        *KNOWN_FILES,
        *BASIS_FILES,
        SUPERSEDED_FILE,
        *TEXT_MODEL_FILES,
    ]
