"""Runs a model once, and records the call that produced each tensor.

Unlike symbolic tracing, this puts no restrictions on how `forward` is written.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch_geometric.nn import MessagePassing


@dataclass(eq=False)
class Call:
    """A traced call of a torch function or of a convolution."""

    name: str  # "input" for the features
    location: str = ""  # the module that it ran in, for error messages
    sources: list[Call] = field(default_factory=list)  # the producers of the arguments that depend on x
    arguments: tuple[Any, ...] = ()
    keywords: dict[str, Any] = field(default_factory=dict)
    conv: nn.Module | None = None
    width: int = 0  # the size of the result's last axis

    def __str__(self) -> str:
        return f"{self.name} (in {self.location})" if self.location else self.name


class Tracer(TorchFunctionMode):
    """Records the calls that depend on `inputs`. A convolution counts as one call."""

    def __init__(self, modules: dict[str, nn.Module], inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._modules = modules
        # Keyed by `id`. Each entry references its tensor, so that no other tensor can reuse that id.
        self._producers = {id(x): (x, Call("input", width=x.shape[1])) for x in inputs}
        self._location_stack: list[str] = []
        self._conv_depth = 0

    def run(self, forward: Callable[[], Any]) -> Any:
        """Calls `forward` with tracing enabled, and returns its result."""
        with ExitStack() as stack:
            for name, module in self._modules.items():
                stack.enter_context(module.register_forward_pre_hook(partial(self._enter_module, name)))
                stack.enter_context(module.register_forward_hook(self._exit_module, with_kwargs=True))
            with self:
                return forward()

    def get_producer(self, value: Any) -> Call | None:
        """Returns the call that produced `value`, or None if `value` does not depend on the inputs."""
        return self._producers[id(value)][1] if id(value) in self._producers else None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if not self._conv_depth:
            name = getattr(function, "__name__", str(function))
            output = args[0] if name == "__setitem__" else result
            self._record_call(Call(name.strip("_"), keywords=kwargs or {}), args, output)
        return result

    def _enter_module(self, name: str, module: nn.Module, args: Any) -> None:
        self._location_stack.append(f"{name or 'the model'}, a {type(module).__name__}")
        if isinstance(module, MessagePassing):
            self._conv_depth += 1

    def _exit_module(self, module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        if isinstance(module, MessagePassing):
            # This precedes the decrement, because recording reads shapes, which are torch functions too.
            if self._conv_depth == 1:
                self._record_call(Call(type(module).__name__, keywords=kwargs, conv=module), args, result)
            self._conv_depth -= 1
        self._location_stack.pop()

    def _record_call(self, call: Call, args: tuple[Any, ...], result: Any) -> None:
        call.sources = list(filter(None, map(self.get_producer, tree_leaves([args, call.keywords]))))
        if not call.sources:
            return
        call.arguments = args
        call.location = self._location_stack[-1] if self._location_stack else ""
        for value in tree_leaves(result):
            if isinstance(value, Tensor):
                call.width = value.shape[-1] if value.dim() else 0
                self._producers[id(value)] = value, call
