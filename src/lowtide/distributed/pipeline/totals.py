"""The sums of a step's weight gradients, over micro-batches, stages and replicas."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from lowtide.ir import TensorType, kernels
from lowtide.parameters.optimizer.in_step import DROPPED
from lowtide.target import allocated


def total_type(weight: TensorType) -> TensorType:
    """The type in which a weight's gradient is summed: dense, and at least float32."""
    kind = weight if weight.is_dense else weight.packed()
    return kind._replace(dtype=torch.promote_types(kind.dtype, torch.float32))


def gradient_bytes(weight: TensorType, grad_dtype: torch.dtype | None = None) -> int:
    """The most that a step allocates for one weight's gradient."""
    total, dtype = total_type(weight), grad_dtype or weight.dtype
    cast = total.numel * dtype.itemsize if total.dtype != dtype else 0
    return allocated(total.nbytes, total.device) + allocated(cast, total.device)


class Totals:
    """The gradient accumulators of this rank's weights. Where possible, each is `.grad` itself.

    Ranks that share a weight hold equal gradients from earlier steps. Only the rank that `leads`
    keeps them, so that the sum over ranks counts them once.
    """

    def __init__(self, weights: Mapping[int, Tensor], leads: Mapping[int, bool]) -> None:
        self._weights = weights
        self._had_gradients = any(weight.grad is not None for weight in weights.values())
        self.tensors: dict[int, Tensor] = {}
        for number, weight in weights.items():
            kind, earlier = total_type(TensorType.of(weight)), weight.grad
            if earlier is None or kind.dtype != earlier.dtype:
                total = kind.zeros()
            else:
                total = kernels.laid_out(earlier.detach().to_dense(), kind)
                total = total if leads[number] else total.zero_()
            self.tensors[number] = total

    def settle(self, number: int) -> None:
        """Make the finished total the weight's `.grad`."""
        weight, total = self._weights[number], self.tensors.pop(number)
        if weight.grad is not None and total.dtype != weight.grad.dtype:
            weight.grad.add_(total)
        else:
            weight.grad = total.to(weight.grad_dtype or weight.dtype)

    def discard(self, error: BaseException) -> None:
        """Clear the gradients after a failure, so that no partial sum passes for a whole one."""
        if self._had_gradients:
            error.add_note(DROPPED)
        for weight in self._weights.values():
            weight.grad = None
