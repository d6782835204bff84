"""The ONNX Runtime back ends, and the graph rewrites that they need."""
