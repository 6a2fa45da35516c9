"""Draws eager's CPU dropout masks directly as packed bits, in a fraction of ATen's time.

ATen takes two Mersenne Twister outputs per element, one call at a time; this version is vectorised.
PyTorch builds differ, so it is used only if `matches_aten` finds the same draws.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowtide import _torch
from lowtide.ir import Builder, Op, Program, TensorType, Value, operator
from lowtide.ir.operators import RNG
from lowtide.ir.registry import primitive
from lowtide.passes.bits import packed, packed_shape, unpacked
from lowtide.passes.rewrite import keeping_stop, rewrite
from lowtide.passes.saved_tensors import WORTHWHILE_BYTES, typed_like
from lowtide.support.jit import jit

_WORDS, _SHIFT = 624, 397
_LEFT, _NEXT, _STATE = 2, 2, 3
"""Offsets in a generator's state: `_LEFT` in 32-bit words, the others in 64-bit words."""
_BLOCK = 1024


@jit
def _twist(state: Any) -> None:
    """Advance the state, in runs that read none of their own results and so can be vectorised."""
    old = np.append(state, np.uint32(0))
    for start in range(0, _WORDS, _WORDS - _SHIFT):
        count = min(_WORDS - _SHIFT, _WORDS - start)
        far = old[_SHIFT:] if start == 0 else state[start + _SHIFT - _WORDS :]
        this, following, new = old[start:], old[start + 1 :], state[start:]
        for i in range(count):
            y = np.uint32(this[i] & 0x80000000 | following[i] & 0x7FFFFFFF)
            new[i] = far[i] ^ np.uint32(y >> 1) ^ np.uint32((y & 1) * 0x9908B0DF)
        old[_WORDS] = state[0]


@jit
def _temper(source: Any, target: Any) -> None:
    for i in range(len(target)):
        y = np.uint32(source[i] ^ source[i] >> 11)
        y = np.uint32(y ^ y << 7 & 0x9D2C5680)
        y = np.uint32(y ^ y << 15 & 0xEFC60000)
        target[i] = y ^ y >> 18


@jit
def _draw(state: Any, used: int, limit: int, bits: Any) -> int:
    outputs, flags = np.empty(16 * _BLOCK, np.uint32), np.empty(8 * _BLOCK, np.uint8)
    for first in range(0, len(bits), _BLOCK):
        block, filled = bits[first : first + _BLOCK], 0
        while filled < 16 * len(block):
            if used == _WORDS:
                _twist(state)
                used = 0
            count = min(_WORDS - used, 16 * len(block) - filled)
            _temper(state[used:], outputs[filled : filled + count])
            used, filled = used + count, filled + count
        pairs, words = outputs.view(np.int64), flags.view(np.int64)
        for i in range(8 * len(block)):
            flags[i] = ((pairs[i] & 0x1FFFFF) << 32 | pairs[i] >> 32 & 0xFFFFFFFF) < limit
        for i in range(len(block)):
            block[i] = words[i] * 0x0102040810204080 >> 56
    return used


def _types(shape: Sequence[int], rng: Any, **_: Any) -> tuple[TensorType, TensorType]:
    return TensorType.contiguous(shape, torch.uint8), rng.type


@primitive(draws=True, result_types=_types)
def draw_bits(shape: Sequence[int], p: float, generator: torch.Generator) -> Tensor:
    """What `bernoulli_(p)` would draw, at eight elements a byte."""
    bits, whole = torch.empty(shape, dtype=torch.uint8, device="cpu"), generator.get_state()
    narrow, wide = whole.numpy().view(np.int32), whole.numpy().view(np.uint64)
    state, used = wide[_STATE:][:_WORDS].astype(np.uint32), _WORDS + 1 - int(narrow[_LEFT])
    used = _draw(state, used, math.ceil(p * 2**53), bits.numpy().reshape(-1))
    narrow[_LEFT], wide[_NEXT], wide[_STATE:][:_WORDS] = _WORDS + 1 - used, used, state
    generator.set_state(whole)
    return bits


@cache
def matches_aten() -> bool:
    ours, theirs = (torch.Generator().manual_seed(5) for _ in range(2))
    with _torch.plain_dispatch():
        for count in (3, 200):
            mask = torch.empty(8 * count, dtype=torch.bool, device="cpu").bernoulli_(
                0.7, generator=theirs
            )
            bits = draw_bits.kernel([count], 0.7, ours)
            if (np.packbits(mask.numpy(), bitorder="little") != bits.numpy()).any():
                return False
        return torch.equal(ours.get_state(), theirs.get_state())


def draw_masks_as_bits(forward: Program) -> Program:
    """Draw large float masks as bits or booleans, for which `bernoulli_` gives the same values."""

    def narrow(builder: Builder, op: Op) -> Sequence[Value] | None:
        if op.operator is not operator("aten.bernoulli_.float"):
            return None
        target = op.args["self"]
        kind = target.type
        is_plain = kind.dtype.is_floating_point and kind.is_dense and kind.device.type == "cpu"
        if target.differentiable or not is_plain or kind.nbytes < WORTHWHILE_BYTES:
            return None
        if (shape := packed_shape(kind)) and 0 <= op.arg("p") <= 1 and matches_aten():
            bits, state = builder.call(draw_bits, shape, op.arg("p"), rng=op.args[RNG])
            mask = unpacked(builder, bits, kind)
        else:
            blank = builder.blank(kind._replace(dtype=torch.bool))
            mask, state = builder.append(op.operator, {**op.args, "self": blank}).results
            mask = packed(builder, mask)(builder)
        floats = typed_like(builder, mask, target)
        return [keeping_stop(builder, op.defined[0], floats), state]

    return rewrite(forward, narrow)
