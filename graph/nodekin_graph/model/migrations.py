"""Reads the models of earlier releases. No other module depends on a model's format number.

- Format 1 was first written without a manifest checksum, and with one `has_self_term` flag for all layers.
  Those manifests also have no `steps`. The steps cannot be reconstructed, so they stay empty, and such a
  model runs only on ONNX Runtime.
- Format 2 added `structure`.
- Format 3 added erased vectors, encoder limits, text bounds, `ignored_columns`, the text settings file
  and the ranker.

A model's id hashes its `files` and its `encoders`, so a migration must not change either. A migrated model,
and a store's copy of it, may therefore lack the text settings and the encoder limits. `get_text_settings`
and `get_range_check` supply their replacements.
"""

from typing import Any

import numpy as np

from nodekin_graph.arrays import Array, FloatArray
from nodekin_graph.features.encoders import Encoder, NumberEncoder, VectorEncoder
from nodekin_graph.features.layout import RangeCheck
from nodekin_graph.features.text_settings import TextSettings
from nodekin_graph.schema import NodeType

MODEL_FORMAT = 3
CHECKSUM_REQUIRED_FROM = 2  # the first format that was never written without a manifest checksum
MAX_UNCLIPPED_NUMBER = 16.0  # after asinh: 4 million median distances
MAX_UNCLIPPED_DEVIATIONS = 8.0  # the root mean square of a standardized vector's nonzero dimensions


def migrate_manifest(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the decoded JSON of a manifest of any format in the current format.

    Invalid fields are left unchanged, for the conversion to `Manifest` to report.
    """
    migrated_fields = fields | {"format": MODEL_FORMAT}
    match fields:
        case {"has_self_term": bool(has_self_term), "row_widths": list(row_widths)}:
            migrated_fields["has_self_term"] = [has_self_term] * len(row_widths)
    return migrated_fields


def get_text_settings(text_first_token: bool) -> TextSettings:
    """Returns the settings of a text model that was saved without a settings file."""
    return TextSettings(max_tokens=256, pooling_modes=("cls" if text_first_token else "sum",))


def get_range_check(encoder: Encoder) -> RangeCheck | None:
    """Returns the check for the writes to a column whose encoder was fitted without limits, else None.

    Such an encoder does not clip, so one node with an extreme value could rank first for every query.
    """
    if isinstance(encoder, NumberEncoder) and not encoder.limits:
        return RangeCheck(np.abs, MAX_UNCLIPPED_NUMBER)
    if isinstance(encoder, VectorEncoder) and not encoder.max_norm and not encoder.is_identity:
        return RangeCheck(_compute_nonzero_rms, MAX_UNCLIPPED_DEVIATIONS)
    return None


def may_have_unrecorded_columns(node_type: NodeType) -> bool:
    """Returns whether the tables of `node_type` may have had columns that it neither stores nor lists.

    Formats 1 and 2 did not record `ignored_columns`, and a type that had no table has none to record.
    """
    return node_type.ignored_columns is None


def _compute_nonzero_rms(encoded_rows: FloatArray) -> Array:
    """Returns the root mean square of the nonzero elements of each row."""
    rows = encoded_rows.astype(np.float64)
    return np.asarray(np.sqrt(np.vecdot(rows, rows) / np.count_nonzero(rows, axis=1).clip(1)))
