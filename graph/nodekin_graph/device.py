"""Loads a model on the requested device. Every fallback to the CPU reports its reason."""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from nodekin_graph.backends.accelerator import Runtime
from nodekin_graph.backends.offload import OffloadingBackend
from nodekin_graph.backends.onnx.cuda import OnnxRuntime
from nodekin_graph.backends.self_test import run_self_test
from nodekin_graph.embedder import Embedder
from nodekin_graph.errors import InputError, StateError
from nodekin_graph.files.checksums import wrap_corruption_errors
from nodekin_graph.model.directory import Model


class LoadedModel(NamedTuple):
    """A model that is ready to run, and the device that it runs on."""

    embedder: Embedder
    device: Device  # its name is never "auto"
    reason: str  # the GPU's name and self-test result, or the reason for using the CPU

    @property
    def description(self) -> str:
        """The device and the backend that run the model, with the reason for the choice."""
        return f"{self.device.name} with {self.device.runtime.name} ({self.reason})"

    def with_assets(self, model: Model) -> LoadedModel:
        """Returns a copy that reuses the back end for `model`, which is another copy of the same model."""
        manifest = model.manifest
        return self._replace(
            embedder=Embedder(manifest, self.embedder.backend, manifest.build_layout(model.assets))
        )


@dataclass(frozen=True)
class Device:
    """Selects the processor and the library that run a model."""

    name: Literal["auto", "cpu", "cuda"] = "cpu"
    runtime: Runtime = field(default_factory=OnnxRuntime)
    half: bool = False  # stores the GPU's copy of the rows as float16

    def load_model(self, model: Model) -> LoadedModel:
        """Loads `model`. Without a usable GPU, "auto" selects the CPU and "cuda" raises StateError."""
        if self.half and self.name == "cpu":
            raise InputError("--half applies only to a GPU, but the device is 'cpu'; remove --half")
        manifest, assets = model.manifest, model.assets
        with wrap_corruption_errors(model.directory):
            embedder = Embedder(manifest, self.runtime.open_cpu_backend(model), manifest.build_layout(assets))
            embedder.validate_widths()
        reason = "as requested"
        if self.name != "cpu":
            try:
                return self._load_on_gpu(model, embedder)
            except Exception as error:  # the libraries' errors share no base class
                reason = str(error).strip().partition("\n")[0][:500]
                if not isinstance(error, StateError):
                    reason += "; `nodekin doctor` may find the cause"
                if self.name == "cuda":
                    raise StateError(f"--device cuda cannot be used: {reason}") from None
        return LoadedModel(embedder, replace(self, name="cpu", half=False), reason)

    def _load_on_gpu(self, model: Model, cpu_embedder: Embedder) -> LoadedModel:
        """Loads `model` and runs the self-test, since libraries such as cuDNN load at the first inference."""
        gpu_name = self.runtime.get_gpu_name()
        manifest, cpu_backend, input_width = model.manifest, cpu_embedder.backend, cpu_embedder.input_width
        accelerator = self.runtime.open_accelerator(model, self.half)
        backend = OffloadingBackend(accelerator, cpu_backend, input_width, manifest.channels, self.half)
        reference = OnnxRuntime().open_cpu_backend(model)
        max_error = run_self_test(backend, cpu_backend, reference, manifest, input_width, self.half)
        precision = " with half-precision rows" if self.half else ""
        reason = f"{gpu_name}; a test run{precision} is within {max_error:.0e} of the CPU"
        if backend.min_batched_entries:
            reason += (
                f"; requests with fewer than {backend.min_batched_entries} edges run on the CPU, "
                "which is faster for them"
            )
        embedder = Embedder(manifest, backend, cpu_embedder.layout)
        return LoadedModel(embedder, replace(self, name="cuda"), reason)


CPU = Device()


def open_cpu_embedder(model: Model) -> Embedder:
    """Loads `model` with ONNX Runtime on the CPU."""
    return CPU.load_model(model).embedder
