"""Finds the box that a strided read or write covers in its base, as `x[:, 2, :5]` does."""

from __future__ import annotations

from typing import NamedTuple

from lowtide.ir import Op, TensorType


class Box(NamedTuple):
    """A range along each axis of a dense base."""

    axes: tuple[int | None, ...]
    """For each axis of the window, that of the base. None for one of length one."""
    starts: tuple[int, ...]
    """For each axis of the base."""


def window_shape(op: Op) -> tuple[int, ...]:
    return (op.args.get("source") or op.defined[0]).type.shape


def box_of(op: Op) -> Box | None:
    """That of a `window` or a `scatter`, if it is one."""
    base = op.args["base"].type
    if not base.is_dense or not base.numel:
        return None
    unused = {step: axis for axis, step in enumerate(base.strides) if base.shape[axis] > 1}
    starts = tuple(op.args["offset"] // step % n if n > 1 else 0 for n, step in zip(*base[:2]))
    axes: list[int | None] = []
    for n, step in zip(window_shape(op), op.args["stride"]):
        axis = unused.pop(step, None) if n > 1 else None
        if n != 1 and (axis is None or starts[axis] + n > base.shape[axis]):
            return None
        axes.append(axis)
    return Box(tuple(axes), starts)


def offset_and_strides(op: Op, piece: Op) -> tuple[int, ...] | None:
    """Where the box of `op` lies in the result of `piece`, a dense piece of its base."""
    if not (box := box_of(op)):
        return None
    kind: TensorType = piece.defined[0].type
    offset = sum(start * step for start, step in zip(box.starts, kind.strides))
    return offset, *(1 if axis is None else kind.strides[axis] for axis in box.axes)


def stays_within_rows(op: Op) -> bool:
    """Whether each row of the window lies in that row of the base, as an RNN cell's gates do."""
    base, shape, strides = op.args["base"].type, window_shape(op), op.args["stride"]
    if not (shape and base.shape and base.is_dense):
        return False
    reach = op.args["offset"] + sum((n - 1) * step for n, step in zip(shape[1:], strides[1:]))
    is_outermost = base.shape[0] * base.strides[0] == base.numel
    is_alike = (shape[0], strides[0]) == (base.shape[0], base.strides[0])
    return is_outermost and is_alike and reach < strides[0]
