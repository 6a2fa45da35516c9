"""Turns a 3x3 convolution of a doubled image into a transposed convolution of the image itself.

Decoders and U-Nets repeat each pixel four times before they convolve. Taps that meet copies of one
pixel can be added first, which leaves 4/9 of the multiplications and no doubled image.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

import torch

from lowtide.autodiff.templates import registered_rules
from lowtide.cost.estimate import likely
from lowtide.ir import Builder, Op, Program, Value, operator
from lowtide.ir.assumptions import decided
from lowtide.ir.provenance import product
from lowtide.passes.rewrite import Producer, keeping_stop, rewrite_chains

_CONVOLUTION, _JOIN = operator("aten.convolution"), operator("aten.cat")
_UPSAMPLES = (operator("aten.upsample_nearest2d"), operator("aten._upsample_nearest_exact2d"))
_COPIES = (operator("aten._to_copy"), operator("aten.clone"))


class _Part(NamedTuple):
    """Some channels of a convolution's input: `image`, cast to each of `dtypes` in turn."""

    image: Value
    is_doubled: bool = False
    dtypes: tuple[torch.dtype, ...] = ()


def convolve_before_doubling(forward: Program) -> Program:
    """Rewrite each such convolution that gets faster, and whose filters stay under its input."""
    if not any(op.operator in _UPSAMPLES for op in forward.ops):
        return forward
    return rewrite_chains(forward, _fold)


def _fold(builder: Builder, op: Op, sole: Producer) -> Sequence[Value] | None:
    if op.operator is not _CONVOLUTION or not _suits(op):
        return None
    parts, replaced = _parts(op.args["input"], sole, op.defined[0].stop_gradient)
    if not any(part.is_doubled for part in parts):
        return None
    trial, old = Builder(), [*replaced, op]
    trial.follow(op)
    result = keeping_stop(trial, op.defined[0], _convolved(trial, op, parts))
    is_free = not any(e.scope.region or e.operator in registered_rules for e in old + trial.ops)
    is_lean = 16 * op.args["weight"].type.numel <= 9 * op.args["input"].type.numel
    if not (is_free and is_lean and _seconds(trial.ops) < _seconds(old)):
        return None
    for superseded in old:
        decided(_suits, superseded)
    builder.ops += trial.ops
    return [result]


def _suits(op: Op) -> bool:
    """Whether `op` is the plain convolution, or an op that may come before it."""
    if op.operator is _CONVOLUTION:
        ones = (*op.args["stride"], *op.args["padding"], *op.args["dilation"], op.args["groups"])
        is_3x3 = op.args["weight"].type.shape[2:] == (3, 3)
        return is_3x3 and set(ones) == {1} and not op.args["transposed"]
    if op.operator is _JOIN:
        is_whole = all(
            len(operand.type.shape) == 4 and operand.type.numel for operand in op.operands
        )
        return is_whole and op.arg("dim") in (1, -3)
    if op.operator in _UPSAMPLES:
        doubled = tuple(2 * size for size in op.args["self"].type.shape[2:])
        scales = {op.arg("scales_h"), op.arg("scales_w")}
        return op.defined[0].type.shape[2:] == doubled and scales <= {None, 2}
    return op.operator in _COPIES and op.args["self"].type.device == op.defined[0].type.device


def _parts(value: Value, sole: Producer, is_stopped: bool) -> tuple[list[_Part], list[Op]]:
    """The parts of `value` along its channels, and the ops that make it of them."""
    op = sole(value)
    if not op or not _suits(op) or op.operator is _CONVOLUTION or value.stop_gradient > is_stopped:
        return [_Part(value)], []
    if op.operator in _UPSAMPLES:
        return [_Part(op.args["self"], is_doubled=True)], [op]
    found = [_parts(operand, sole, is_stopped) for operand in op.operands]
    parts = [
        part._replace(dtypes=(*part.dtypes, value.type.dtype)) for some, _ in found for part in some
    ]
    if not any(part.is_doubled for part in parts):
        return [_Part(value)], []
    return parts, [op, *(op for _, ops in found for op in ops)]


def _convolved(builder: Builder, op: Op, parts: Sequence[_Part]) -> Value:
    call, widths = builder.call, [part.image.type.shape[1] for part in parts]
    weights = call("aten.split_with_sizes", op.args["weight"], widths, 1)
    terms: list[Value] = []
    for part, weight in zip(parts, weights):
        image = reduce(builder.cast, part.dtypes, part.image)
        args = {**op.args, "input": image, "weight": weight} | ({"bias": None} if terms else {})
        if part.is_doubled:
            taps = call("aten.flip", call("aten.transpose.int", weight, 0, 1), (2, 3))
            sums = call("aten.avg_pool2d", taps, (product(2),) * 2, (1, 1), (1, 1), False, True, 1)
            args |= {"weight": sums, "stride": (2, 2), "transposed": True}
        terms += builder.append(_CONVOLUTION, args).defined
    return reduce(partial(call, "aten.add.Tensor"), terms)


def _seconds(ops: Sequence[Op]) -> float:
    return sum(likely(op).seconds for op in ops if not op.operator.view_of)
