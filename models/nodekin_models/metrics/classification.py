"""Accuracy and F1 of predicted label probabilities."""

import numpy as np

from nodekin_graph.arrays import FloatArray
from nodekin_graph.labels import select_labels


def compute_label_metrics(
    probabilities: FloatArray, indicators: FloatArray, multi_label: bool
) -> dict[str, float]:
    """Returns `accuracy`, `micro_f1` and `macro_f1`. Both arrays have shape [rows, labels].

    Accuracy is the fraction of rows whose labels are all correct. With one label per row, it equals micro-F1.
    """
    predicted_mask = select_labels(probabilities, multi_label)
    expected_mask = indicators > 0
    true_positives = (predicted_mask & expected_mask).sum(axis=0)
    label_counts = predicted_mask.sum(axis=0) + expected_mask.sum(axis=0)
    label_occurs = label_counts > 0
    accuracy = float((predicted_mask == expected_mask).all(axis=1).mean())
    return {
        "accuracy": accuracy,
        "micro_f1": float(2 * true_positives.sum() / max(label_counts.sum(), 1)) if multi_label else accuracy,
        "macro_f1": float(np.mean(2 * true_positives[label_occurs] / label_counts[label_occurs]))
        if label_occurs.any()
        else 0.0,
    }


def format_label_metrics(accuracy: float, micro_f1: float, macro_f1: float) -> str:
    """Formats the three metrics for display."""
    return f"accuracy {accuracy:.3f}, micro-F1 {micro_f1:.3f}, macro-F1 {macro_f1:.3f}"
