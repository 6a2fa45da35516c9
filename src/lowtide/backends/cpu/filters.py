"""Computes a convolution's weight gradient as one matmul for each tap (position in the filter).

With AVX2, oneDNN's own kernel reaches half to two thirds of a matmul's speed on wide layers.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product

import torch

from lowtide.ir import Builder, Op, Program, TensorType, Value, operator, primitives
from lowtide.ir.assumptions import decided
from lowtide.passes.rewrite import rewrite

_BACKWARD = operator("aten.convolution_backward")
_CHANNELS_LAST, _CHANNELS_SECOND = (0, 2, 3, 1), (0, 3, 1, 2)
_LEAST_CHANNELS = 128
"""With fewer channels, copying each tap's pixels costs more than the matmuls save."""


def filter_gradients_as_products(program: Program) -> Program:
    if torch.backends.cpu.get_cpu_capability() != "AVX2":
        return program
    return rewrite(program, lambda builder, op: _as_products(builder, op) if _gains(op) else None)


def _gains(op: Op) -> bool:
    if op.operator is not _BACKWARD or op.args["output_mask"][:2] != (False, True):
        return False
    image, grad = op.args["input"].type, op.args["grad_output"].type
    is_plain = len(image.shape) == 4 and op.args["groups"] == 1 and not op.args["transposed"]
    has_kernel = image.dtype == torch.float32 and image.device.type == "cpu" and image.numel > 0
    is_turned = image.strides[1] == grad.strides[1] == 1
    is_wide = min(image.shape[1], grad.shape[1]) >= _LEAST_CHANNELS
    return is_plain and has_kernel and is_turned and is_wide


def _as_products(builder: Builder, op: Op) -> Sequence[Value]:
    grad = builder.call("aten.permute", op.args["grad_output"], _CHANNELS_LAST)
    rows, (_, weight, bias) = _as_rows(builder, grad), op.results
    columns, (outputs, inputs, *taps) = builder.call("aten.t", rows), weight.type.shape
    windows = _windows(builder, op, grad.type)
    products = [builder.call("aten.mm", columns, _as_rows(builder, window)) for window in windows]
    joined = builder.call("aten.cat", products, 1) if len(products) > 1 else products[0]
    filters = builder.call("aten.view", joined, (outputs, *taps, inputs))
    filters = builder.call("aten.permute", filters, _CHANNELS_SECOND)
    sums = [builder.call("aten.sum.dim_IntList", rows, (0,))] if bias else []
    return [builder.with_strides(filters, weight.type.strides), *sums]


def _windows(builder: Builder, op: Op, grad: TensorType) -> list[Value]:
    """For each tap, a view of the input pixels that it multiplies."""
    stride, padding = _pair(op, "stride"), _pair(op, "padding")
    image = builder.call("aten.permute", op.args["input"], _CHANNELS_LAST)
    if any(padding):
        margins = (0, 0, padding[1], padding[1], padding[0], padding[0])
        image = builder.call("aten.constant_pad_nd", image, margins)
    sample, row, column, channel = image.type.strides
    shape = (*grad.shape[:3], image.type.shape[3])
    strides = (sample, row * stride[0], column * stride[1], channel)
    offsets = decided(_offsets, op, builder.ops[-1])
    return [builder.call(primitives.window, image, shape, strides, offset) for offset in offsets]


def _offsets(op: Op, padding: Op) -> tuple[int, ...]:
    """Where each tap's first pixel lies in the image that `padding` gives."""
    (_, row, column, _), dilation = padding.defined[0].type.strides, _pair(op, "dilation")
    taps = product(*map(range, op.args["weight"].type.shape[2:]))
    return tuple(i * dilation[0] * row + j * dilation[1] * column for i, j in taps)


def _pair(op: Op, slot: str) -> tuple[int, ...]:
    return (op.args[slot] * 2)[:2]


def _as_rows(builder: Builder, pixels: Value) -> Value:
    packed = builder.with_strides(pixels, pixels.type.packed().strides)
    return builder.call("aten.view", packed, (-1, pixels.type.shape[-1]))
