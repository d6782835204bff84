"""The scale, the warm start and the optimizer of the known vectors in link training."""

import numpy as np

from nodekin_graph.arrays import Array, FloatArray, IndexArray, jit, split_range
from nodekin_models.data.splits import GraphSplit
from nodekin_models.data.targets import get_channel_links
from nodekin_models.steps.link import DEGREE_POWER

# At this norm the untrained network's scores are near the scale that minimizes the loss. At a tenth of it,
# Adam's first steps on the bias terms exceed a query's mean of its neighbors, and all queries rank alike.
BASE_VECTOR_NORM = 2.0
BASE_DEGREE = 40  # the highest typical neighbor degree that BASE_VECTOR_NORM suits
MAX_VECTOR_NORM = 32.0
MIN_INPUT_SCALE = 0.8  # for a model with smaller known vectors, or with none
SAMPLE_SIZE = 20_000  # nodes
# A warm start's weight for the current graph's SVD. The remainder keeps what earlier training has learned.
SVD_WEIGHT = 0.5


def compute_initial_norm(split: GraphSplit) -> float:
    """Returns the median norm of the initial vectors.

    It offsets the network's division of a neighbor's state by its degree ** DEGREE_POWER.
    """
    _, neighbors = get_channel_links(split.graph, split.channel)
    degrees = split.adjacency.lengths[neighbors[:: 1 + len(neighbors) // SAMPLE_SIZE]]
    degree = max(BASE_DEGREE, float(np.median(degrees))) if len(degrees) else BASE_DEGREE
    return float(min(MAX_VECTOR_NORM, BASE_VECTOR_NORM * (degree / BASE_DEGREE) ** DEGREE_POWER))


def compute_input_scale(vectors: Array) -> float:
    """Returns the factor for the learning rates of the network's inputs: the known vectors' median norm."""
    norms = np.linalg.norm(vectors[:: 1 + len(vectors) // SAMPLE_SIZE].astype(np.float32), axis=1)
    return max(MIN_INPUT_SCALE, float(np.median(norms[norms > 0]))) if norms.any() else MIN_INPUT_SCALE


def blend_svd_vectors(vectors: FloatArray, svd_vectors: FloatArray) -> None:
    """Moves `vectors`, in place, towards `svd_vectors` rotated to their basis. Zero rows are replaced.

    The learned vectors do not reflect the edges that were added since, and a short epoch changes them little.
    A least-squares map, unlike a rotation, would shrink the components that only those edges produce.
    """
    has_vector = vectors.any(axis=1)
    nodes = np.flatnonzero(has_vector)
    nodes = nodes[:: 1 + len(nodes) // SAMPLE_SIZE]
    left_vectors, _, right_vectors = np.linalg.svd(svd_vectors[nodes].T @ vectors[nodes])
    rotation = left_vectors @ right_vectors
    weights = (np.where(has_vector, SVD_WEIGHT, 1) * svd_vectors.any(axis=1)).astype(np.float32)[:, None]
    for start, stop in split_range(0, len(vectors), SAMPLE_SIZE):
        vectors[start:stop] += weights[start:stop] * (
            svd_vectors[start:stop] @ rotation - vectors[start:stop]
        )


@jit
def update_vectors(
    vectors: FloatArray,
    rmsprop_state: FloatArray,
    nodes: IndexArray,
    gradients: FloatArray,
    rows: IndexArray,
    learning_rate: float,
) -> None:
    """Applies RMSprop to the vectors of `nodes[rows]`. A zero vector stays zero.

    `rmsprop_state` [nodes, 2] holds a decayed sum of each node's mean squared gradient, and a decayed count.
    """
    for row in rows:
        vector, gradient, state = vectors[nodes[row]], gradients[row], rmsprop_state[nodes[row]]
        if vector.any():
            state[0] = 0.99 * state[0] + np.dot(gradient, gradient) / len(gradient)
            state[1] = 0.99 * state[1] + 1
            step_size = np.float32(
                learning_rate * min(1, state[1] / 10) / (np.sqrt(state[0] / state[1]) + 1e-12)
            )
            for column in range(len(vector)):
                vector[column] -= step_size * gradient[column]
