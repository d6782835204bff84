"""Detects overflow in a model's output."""

import numpy as np

from nodekin_graph.arrays import FloatArray
from nodekin_graph.errors import InputError


def validate_finite(outputs: FloatArray) -> FloatArray:
    """Returns `outputs`, or raises `InputError` if it contains a NaN or an infinity."""
    if not np.isfinite(outputs).all():
        raise InputError(
            f"the features are too large for this model: expected finite outputs, got "
            f"{outputs[~np.isfinite(outputs)][0]}; check the units of the features"
        )
    return outputs
