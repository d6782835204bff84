"""Exports a trained model to a directory of verified ONNX graphs."""

from nodekin_export.onnx_export import ExportError
from nodekin_export.save import from_pyg, save_model

__all__ = ["ExportError", "from_pyg", "save_model"]
