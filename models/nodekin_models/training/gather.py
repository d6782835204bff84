"""Many small gathers from one table that accumulate into a single gradient."""

from typing import Any

import torch
from torch import Tensor

from nodekin_graph.arrays import FloatArray, IndexArray, jit


class SharedTable:
    """A table whose gathers all add into one gradient buffer.

    Autograd would allocate a gradient as large as the table for each gather. Avoiding that lets training work
    in blocks that fit in the CPU cache, as serving does.
    """

    def __init__(self, table: Tensor) -> None:
        self._values = table.detach()
        self._gradient = torch.zeros_like(self._values) if table.requires_grad else None
        self._token = _Source.apply(table, self._gradient)

    def __getitem__(self, indices: Tensor) -> Tensor:
        rows: Tensor = _Gather.apply(self._token, self._values, self._gradient, indices)
        return rows


class _Source(torch.autograd.Function):
    """Passes the accumulated gradient to the table. Every gather depends on its token, so it runs last."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, gradient: Tensor) -> Tensor:
        ctx.gradient = gradient
        return table.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.gradient, None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: Tensor, values: Tensor, gradient: Tensor, indices: Tensor) -> Tensor:
        ctx.gradient = gradient
        ctx.indices = indices.ravel()
        return torch.embedding(values, indices)

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, None, None, None]:
        row_gradients = output_gradient.contiguous().view(len(ctx.indices), -1)
        if output_gradient.is_cuda:
            ctx.gradient.index_add_(0, ctx.indices, row_gradients)
        else:  # several times as fast as `index_add_` on a CPU
            _add_rows(ctx.gradient.numpy(), ctx.indices.numpy(), row_gradients.numpy())
        return output_gradient.new_zeros(()), None, None, None


@jit
def _add_rows(table: FloatArray, indices: IndexArray, values: FloatArray) -> None:
    for source_index, target_index in enumerate(indices):
        target, source = table[target_index], values[source_index]
        for column in range(len(target)):
            target[column] += source[column]
