"""Masks at one bit an element."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowtide.ir import Builder, TensorType, Value
from lowtide.ir.in_place import rows_per_piece
from lowtide.ir.operators import Work
from lowtide.ir.registry import primitive

# Eight bytes are worked on at once, as an int64.
_GATHER = 0x0102040810204080
"""As a factor, moves the lowest bit of byte i to bit i of the top byte."""
_REPEAT = 0x0101010101010101
_BIT_I_OF_BYTE_I = 0x8040201008040201 - 2**64


def _resized(value: Value, factor: float, dtype: torch.dtype) -> tuple[TensorType]:
    *leading, last = value.type.shape
    return (TensorType.contiguous((*leading, int(last * factor)), dtype, value.type.device),)


@primitive(result_types=lambda mask: _resized(mask, 1 / 8, torch.uint8))
def pack_bits(mask: Tensor) -> Tensor:
    """`mask` is contiguous, and its rows are a multiple of eight long."""
    words = mask.view(-1).view(torch.int64)
    bits = torch.empty_like(words, dtype=torch.uint8)
    step = rows_per_piece(words[:, None])
    for source, target in zip(words.split(step), bits.split(step)):
        target.copy_((source * _GATHER).view(torch.uint8)[7::8])
    return bits.view(*mask.shape[:-1], -1)


def _unpacked_type(bits: Any) -> tuple[TensorType]:
    return _resized(bits, 8, torch.bool)


@primitive(result_types=_unpacked_type, work=Work.STREAM)
def unpack_bits(bits: Tensor) -> Tensor:
    words = bits.to(torch.int64, memory_format=torch.contiguous_format)
    words.mul_(_REPEAT).bitwise_and_(_BIT_I_OF_BYTE_I)
    return words.view(torch.uint8).clamp_max_(1).view(torch.bool)


def packed(builder: Builder, mask: Value) -> Callable[[Builder], Value]:
    """Append what packs a fresh boolean `mask`. Returns what appends its unpacking."""
    if not (shape := packed_shape(mask.type)):
        return lambda builder: mask
    bits = builder.call(pack_bits, builder.call("aten.view", mask, (*shape[:-1], -1)))
    return lambda builder: unpacked(builder, bits, mask.type)


def packed_shape(mask: TensorType) -> tuple[int, ...] | None:
    """As many axes as can be stay, so that a piece can unpack its own part."""
    shape = mask.shape
    axes = [i for i in range(len(shape)) if math.prod(shape[i:]) % 8 == 0]
    if not (axes and mask.is_contiguous and sys.byteorder == "little"):
        return None
    return (*shape[: axes[-1]], math.prod(shape[axes[-1] :]) // 8)


def unpacked(builder: Builder, bits: Value, like: TensorType) -> Value:
    whole = builder.call("aten.view", builder.call(unpack_bits, bits), like.shape)
    return builder.with_strides(whole, like.strides)
