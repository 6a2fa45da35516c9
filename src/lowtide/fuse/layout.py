"""Keeps tensors channels-last between convolutions, whose kernels otherwise copy to and from it."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from lowtide.cost.estimate import multiplications
from lowtide.fuse.dialect import Dialect
from lowtide.ir import Builder, Op, Program, Value, operator, primitives, substitute
from lowtide.ir.assumptions import decided
from lowtide.ir.operators import RNG
from lowtide.passes.rewrite import rewrite
from lowtide.target import WIDEST_VECTOR

_CONVOLUTION = operator("aten.convolution")
_KEEPS_THE_LAYOUT = {
    operator(f"aten.{name}")
    for name in (
        *("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"),
        *("max_pool2d_with_indices", "avg_pool2d", "constant_pad_nd"),
        *("upsample_nearest2d", "upsample_bilinear2d", "cat", "_to_copy"),
    )
}
_LEAST_CHANNELS = 64
"""With fewer channels, the weight gradients slow down by more than the copies cost."""


def channels_last(forward: Program, wrt: Collection[Value], dialect: Dialect) -> Program:
    convolutions = [op for op in forward.ops if _is_plane_convolution(op)]
    suited = sum(multiplications(op) for op in convolutions if _gains(op, dialect))
    is_watched = any(op.operator.mark and op.operator.effect for op in forward.ops)
    if is_watched or 4 * suited <= 3 * sum(map(multiplications, convolutions)):
        return forward
    watched = set(wrt)
    turned: dict[Value, Value] = {}
    """Maps a value in the model's layout to its channels-last version."""

    def turn(builder: Builder, op: Op) -> Sequence[Value] | None:
        follows = op.operator.pointwise or op.operator in _KEEPS_THE_LAYOUT
        if RNG in op.args or not watched.isdisjoint(op.defined):
            return None
        if _is_plane_convolution(op) and not decided(_overruns, op):
            if (image := op.args["input"]) not in turned:
                turned[image] = _laid_out(builder, image, _strides(image.type.shape))
        elif not follows or turned.keys().isdisjoint(op.operands):
            return None
        args = {slot: substitute(arg, turned) for slot, arg in op.args.items()}
        results = []
        for old, new in zip(op.defined, builder.append(op.operator, args).defined):
            new.stop_gradient = old.stop_gradient
            results.append(back := _laid_out(builder, new, old.type.strides))
            if back is not new:
                turned[back] = new
        return results

    return rewrite(forward, turn).pruned()


def _is_plane_convolution(op: Op) -> bool:
    return op.operator is _CONVOLUTION and len(op.args["weight"].type.shape) == 4


def _overruns(op: Op) -> bool:
    """Whether it is strided, 1x1 and narrower than a vector.

    With the channels last, oneDNN's kernel for such a weight gradient is wrong, and may crash.
    """
    _, channels, *taps = op.args["weight"].type.shape
    return taps == [1, 1] and max(op.args["stride"]) > 1 and channels < WIDEST_VECTOR


def _gains(op: Op, dialect: Dialect) -> bool:
    image, result = op.args["input"].type, op.defined[0].type
    has_kernel = image.dtype in dialect.channels_last_dtypes
    return has_kernel and min(image.shape[1], result.shape[1]) >= _LEAST_CHANNELS


def _strides(shape: Sequence[int]) -> tuple[int, ...]:
    _, channels, height, width = shape
    return (height * width * channels, 1, width * channels, channels)


def _laid_out(builder: Builder, value: Value, strides: tuple[int, ...]) -> Value:
    if value.type.strides == strides:
        return value
    copy = builder.call(primitives.relayout, value, strides)
    copy.stop_gradient = value.stop_gradient
    return copy
