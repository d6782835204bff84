"""Opens ONNX Runtime sessions. No other module imports onnxruntime directly."""

import os
from typing import Any

from nodekin_graph.errors import StateError, format_list

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # telemetry is on by default, and the variable is read at import
import onnxruntime as ort

__all__ = ["CUDA_PROVIDER", "open_session", "ort", "validate_provider_assignment"]

CUDA_PROVIDER = "CUDAExecutionProvider"
# The CUDA provider has kernels for all of these, and assigns one to the CPU only if it computes a shape.
SHAPE_OPERATORS = {
    "Shape",
    "Gather",
    "Slice",
    "Concat",
    "Squeeze",
    "Unsqueeze",
    "Reshape",
    "Cast",
    "Add",
    "Mul",
}


def open_session(graph: bytes, device: str = "cpu", record_assignment: bool = False) -> Any:
    """Returns a single-threaded session for a serialized `graph` on `device`, which is "cpu" or "cuda".

    A CUDA session raises StateError rather than fall back to the CPU. `record_assignment` makes a CPU
    session usable with `validate_provider_assignment`.
    """
    options = ort.SessionOptions()
    # A graph may refer to external weight files. No file exists under this path, so it cannot read any.
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
    # The callers provide the parallelism. A spinning pool would take cores from gRPC and FAISS.
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_mem_pattern = False  # it would keep an allocation plan for every input shape
    options.log_severity_level = 4  # errors are also raised as exceptions
    if device == "cuda" or record_assignment:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    # TF32 would change embeddings by about 1e-3. The arena never shrinks, so it must not grow by doubling.
    cuda_provider = (CUDA_PROVIDER, {"use_tf32": "0", "arena_extend_strategy": "kSameAsRequested"})
    providers = [cuda_provider if device == "cuda" else "CPUExecutionProvider"]
    session = ort.InferenceSession(graph, options, providers=providers, enable_fallback=0)
    if device == "cuda":
        if CUDA_PROVIDER not in session.get_providers():
            raise StateError(
                "ONNX Runtime could not start its CUDA provider; it requires CUDA 13 and cuDNN 9, "
                "so run `pip install 'onnxruntime-gpu[cuda,cudnn]'`"
            )
        validate_provider_assignment(session, CUDA_PROVIDER)
    return session


def validate_provider_assignment(session: Any, provider: str) -> None:
    """Raises StateError if an operator, other than a shape operator, is not assigned to `provider`.

    An operator with no kernel for it would run on the CPU without a warning, copying its data both ways.
    """
    unassigned_operators = {
        node.op_type
        for subgraph in session.get_provider_graph_assignment_info()
        if subgraph.ep_name != provider
        for node in subgraph.get_nodes()
    }
    if cpu_operators := sorted(unassigned_operators - SHAPE_OPERATORS):
        raise StateError(
            f"ONNX Runtime would run {format_list(cpu_operators)} on the CPU instead of {provider}; "
            "use --backend torch for this model"
        )
