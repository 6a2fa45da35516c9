"""Runs the 3D convolutions of one small sample in oneDNN, as ATen runs those of larger ones.

ATen unfolds them instead, which takes up to ten times as long and a copy of the input for each tap.
A slice of a batch, a slab and a rank's part of a volume are often that small.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowtide.backends.cpu.products import has_onednn
from lowtide.cost.estimate import multiplications
from lowtide.ir import Builder, Op, Program, TensorType, Value, operator
from lowtide.ir.operators import Work
from lowtide.ir.registry import primitive
from lowtide.passes.rewrite import rewrite

Sizes = Sequence[int]
_FORWARD, _BACKWARD = operator("aten.convolution"), operator("aten.convolution_backward")
_MOST_UNFOLDED = 20480
"""ATen unfolds a single sample whose channels, depth and height multiply to at most this."""
_LEAST_MULTIPLICATIONS, _LEAST_CHANNELS = 1 << 22, 4


def _output_type(
    input: Value, weight: Value, stride: Sizes, padding: Sizes, dilation: Sizes, **_: Any
) -> tuple[TensorType]:
    (batch, _channels, *sizes), (filters, _channels, *taps) = input.type.shape, weight.type.shape
    axes = zip(sizes, taps, stride, padding, dilation)
    sizes = [(size + 2 * pad - gap * (n - 1) - 1) // step + 1 for size, n, step, pad, gap in axes]
    return (TensorType.contiguous((batch, filters, *sizes), input.type.dtype),)


def _gradient_types(
    input: Value, weight: Value, output_mask: Sequence[bool], **_: Any
) -> tuple[TensorType | None, ...]:
    shapes = (input.type.shape, weight.type.shape, weight.type.shape[:1])
    return tuple(
        TensorType.contiguous(shape, weight.type.dtype) if is_wanted else None
        for shape, is_wanted in zip(shapes, output_mask)
    )


@primitive(result_types=_output_type, work=Work.CONVOLUTION)
def onednn_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
) -> Tensor:
    operands = input.contiguous(), weight.contiguous(), None if bias is None else bias.contiguous()
    return torch.mkldnn_convolution(*operands, padding, stride, dilation, groups=1).contiguous()


@primitive(
    result_types=_gradient_types,
    returned_slots=(None, None, None),
    shape_only=_BACKWARD.shape_only,
    work=Work.CONVOLUTION,
)
def onednn_convolution_backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    output_mask: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    """ATen has no op for this, but turns to oneDNN if the input is in oneDNN's own layout."""
    operands = grad_output.contiguous(), input.contiguous().to_mkldnn(), weight.contiguous()
    geometry = stride, padding, dilation, False, (0, 0, 0), 1
    gradients = _BACKWARD.kernel(*operands, weight.shape[:1], *geometry, output_mask)
    return tuple(
        gradient.to_dense().contiguous() if is_wanted else None
        for gradient, is_wanted in zip(gradients, output_mask)
    )


def convolve_in_onednn(program: Program) -> Program:
    def replace(builder: Builder, op: Op) -> Sequence[Value] | None:
        if op.operator not in (_FORWARD, _BACKWARD) or not _is_unfolded(op) or not _gains(op):
            return None
        kernel = onednn_convolution if op.operator is _FORWARD else onednn_convolution_backward
        args = {slot: op.args[slot] for slot in kernel.slots}
        for slot in ("stride", "padding", "dilation"):
            args[slot] *= 3 // len(args[slot])
        if op.operator is _BACKWARD:
            args["output_mask"] = tuple(result is not None for result in op.results)
        return builder.append(kernel, args).defined

    return rewrite(program, replace) if has_onednn() else program


def _is_unfolded(op: Op) -> bool:
    shape = op.args["input"].type.shape
    is_small_volume = len(shape) == 5 and shape[0] == 1 and math.prod(shape[:4]) <= _MOST_UNFOLDED
    return is_small_volume and op.args["groups"] == 1 and not op.args["transposed"]


def _gains(op: Op) -> bool:
    """With one tap there is nothing to unfold, and a few channels do not fill oneDNN's vectors."""
    _, channels, *taps = op.args["weight"].type.shape
    is_plain = all(
        value.type == TensorType.contiguous(value.type.shape, torch.float32) for value in op.defined
    )
    is_large = multiplications(op) >= _LEAST_MULTIPLICATIONS and channels >= _LEAST_CHANNELS
    return is_plain and is_large and math.prod(taps) > 1
