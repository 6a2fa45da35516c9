"""Keeps `torch.autograd.grad(loss, hidden)` from returning a part of the gradient as the whole.

Autograd cannot see that one output of a step was computed from another, and a step cannot see which
gradients `torch.autograd.grad` will return. So each output gets a node that runs before that of the
output made before it, and sends it a `_Partial` if some of its gradient stays inside the step.
That output's own node takes the mark off again, so only a caller who asked for it meets it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from lowtide import _torch
from lowtide.driver.joint import passing_gradients_on
from lowtide.errors import LowtideError
from lowtide.ir import Op, Value, defined_at

aten = torch.ops.aten


def guarded(
    outputs: Mapping[Value, Tensor], ops: list[Op], refusal: Callable[[], LowtideError]
) -> dict[Value, Tensor]:
    position = defined_at(ops)
    flow, results = _Flow(ops, refusal), {}
    previous: tuple[Value | None, Tensor | None] = (None, None)
    with torch.enable_grad():
        for value in sorted(outputs, key=lambda value: position.get(value, -1)):
            results[value] = _Output.apply((flow, value, previous[0]), outputs[value], previous[1])
            previous = (value, results[value])
    return results


class _Flow:
    """Which outputs the running backward has reached."""

    def __init__(self, ops: list[Op], refusal: Callable[[], LowtideError]) -> None:
        self._ops, self._refusal = ops, refusal
        self._reached: dict[int, list[Value]] = {}

    def reach(self, output: Value) -> None:
        self._reached.setdefault(_torch.backward_id(), []).append(output)

    def mark_for(self, output: Value) -> Tensor | None:
        reached = tuple(self._reached.get(_torch.backward_id(), ()))
        if output not in passing_gradients_on(self._ops, reached):
            return None
        return _Partial.of(output.type, None, self._refusal)


class _Partial(Tensor):
    """A gradient of which only the part from `outside` the step is known."""

    outside: Tensor | None
    refusal: Callable[[], LowtideError]
    __torch_function__ = _torch.disabled_torch_function

    @classmethod
    def of(cls, like: Any, outside: Tensor | None, refusal: Callable[[], LowtideError]) -> Tensor:
        partial = _torch.make_wrapper(cls, like.shape, dtype=like.dtype, device=like.device)
        partial.outside, partial.refusal = outside, refusal
        return partial

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        partial = next(leaf for leaf in _torch.tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        if _torch.backward_id() >= 0:
            if func is aten.isnan.default:  # Anomaly detection asks.
                return torch.tensor(False)
            if func is aten.add.Tensor and not kwargs:  # Autograd sums the uses.
                other = args[1] if args[0] is partial else args[0]
                outside = other if partial.outside is None else partial.outside + other
                return cls.of(partial, outside, partial.refusal)
        raise partial.refusal()


class _Output(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, payload: tuple[_Flow, Value, Value | None], output: Tensor, _: Tensor | None
    ) -> Tensor:
        ctx.flow, ctx.value, ctx.previous = payload
        ctx.set_materialize_grads(False)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, tangent: Tensor | None) -> Any:
        if not _torch.backward_has_chosen_inputs():
            return None, tangent, None
        if isinstance(tangent, _Partial):
            tangent = tangent.outside
        if tangent is not None:
            ctx.flow.reach(ctx.value)
        return None, tangent, None if ctx.previous is None else ctx.flow.mark_for(ctx.previous)
