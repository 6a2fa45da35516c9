"""Hands gradients to autograd through a chain of `Function`s, each running part of the backward.

Between two links, autograd accumulates the gradients into `.grad` and frees them, so there is never
a second copy of all gradients. Parameter hooks, `torch.autograd.grad` and DDP work as usual.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from lowtide import _torch
from lowtide.compiler.deliveries import GradTarget
from lowtide.compiler.executable import Executable

_LINK_BYTES = 8 << 20
"""Gradients that outlive the step anyway share a link, up to this many bytes."""


class Backward(Protocol):
    """A backward pass that the chain starts, and then advances one link at a time."""

    def start(self, tangents: Sequence[Tensor | None]) -> None: ...

    def gradients(self, receivers: Sequence[int], finish: bool) -> list[Tensor | None]: ...


def attach(
    backward: Backward,
    outputs: Sequence[Tensor],
    tensors: Sequence[Tensor],
    receivers: Sequence[GradTarget],
    executable: Executable,
) -> tuple[Tensor, ...]:
    """Connect `outputs` to `tensors` in autograd's graph, in the order of their deliveries."""
    token = torch.empty(0, device=outputs[0].device)
    with torch.enable_grad():
        if not tensors:
            token.requires_grad_()  # There may still be hooks to call.
        for number, group in enumerate(reversed(_groups(tensors, receivers, executable))):
            token = _Link.apply((backward, group, number == 0), token, *(tensors[i] for i in group))
        return _Head.apply((backward, outputs), token)


def _groups(
    tensors: Sequence[Tensor], receivers: Sequence[GradTarget], executable: Executable
) -> list[list[int]]:
    # A hook after accumulation may step an optimizer, while a recomputation still needs the weight.
    prompt = [i for i in executable.deliveries if not _torch.has_accumulation_hooks(tensors[i])]
    followed = {i for update in executable.shared_updates for i in update.receivers[:-1]}
    groups: list[list[int]] = [[]]
    size = 0
    for index in prompt:
        value, keeps, has_hooks = receivers[index][:3]
        groups[-1].append(index)
        size += value.type.nbytes
        is_added = not keeps or (tensors[index].is_leaf and tensors[index].grad is not None)
        if (size > _LINK_BYTES or has_hooks or is_added) and index not in followed:
            groups.append([])
            size = 0
    groups[-1] += sorted(set(range(len(tensors))).difference(prompt))
    return [*filter(None, groups)] or [[]]  # Autograd would skip an empty last link.


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, payload: tuple[Backward, Sequence[Tensor]], token: Tensor) -> Any:
        ctx.step, outputs = payload
        ctx.device = token.device
        ctx.set_materialize_grads(False)
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> Any:
        ctx.step.start(tangents)
        return None, torch.empty(0, device=ctx.device)


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, payload: tuple[Backward, list[int], bool], token: Tensor, *_: Tensor
    ) -> Tensor:
        ctx.step, ctx.receivers, ctx.is_last = payload
        return torch.empty_like(token)

    @staticmethod
    def backward(ctx: Any, token: Tensor) -> Any:
        return None, token, *ctx.step.gradients(ctx.receivers, ctx.is_last)
