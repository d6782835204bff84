"""Selects a device and a backend by name."""

import logging
from typing import TYPE_CHECKING, Literal, get_args

from nodekin_api.arguments import validate_choice

if TYPE_CHECKING:
    from nodekin_graph.device import Device
    from nodekin_graph.embedder import Embedder
    from nodekin_graph.model.directory import Model

DeviceName = Literal["auto", "cpu", "cuda"]
BackendName = Literal["onnx", "torch"]

logger = logging.getLogger(__name__)


def create_device(name: DeviceName, backend: BackendName, half: bool = False) -> Device:
    """Returns the device `name` with the runtime of `backend`. Only the torch backend imports torch."""
    validate_choice("device", name, get_args(DeviceName))
    validate_choice("backend", backend, get_args(BackendName))
    from nodekin_graph.device import Device

    if backend == "onnx":
        return Device(name, half=half)
    from nodekin_models.backends.cuda import TorchRuntime

    return Device(name, TorchRuntime(), half)


def open_embedder(device: Device, model: Model) -> Embedder:
    """Loads `model` on `device`, logs the selected device, and returns the embedder."""
    loaded_model = device.load_model(model)
    logger.info("embedding on %s", loaded_model.description)
    return loaded_model.embedder
