"""A small op that stands for one that is too large to measure."""

from __future__ import annotations

from typing import Any

from lowtide.ir import Builder, Op, TensorType, Value
from lowtide.ir.operators import RNG

_LEAST_SIZE = 64


def shrunk(op: Op, most_bytes: float) -> tuple[Op, float] | None:
    """`op` with its long axes cut down, and the most that any of its tensors has shrunk by."""
    tensors = (*op.operands, *op.defined)
    if RNG in op.args or not all(v.type.is_dense or v.type.overlaps for v in tensors):
        return None
    longest = max((size for value in tensors for size in value.type.shape), default=0)
    while sum(_cut(value.type, longest).nbytes for value in tensors) > most_bytes:
        if (longest := longest // 2) < _LEAST_SIZE:
            return None
    sizes = {size for value in tensors for size in value.type.shape}

    def cut(arg: Any) -> Any:
        if type(arg) is tuple:
            return tuple(map(cut, arg))
        if type(arg) is Value:
            return Value(_cut(arg.type, longest))
        return min(arg, longest) if type(arg) is int and arg in sizes else arg

    try:
        small = Builder().append(op.operator, {slot: cut(arg) for slot, arg in op.args.items()})
    except Exception:  # Its sizes depend on each other in some other way.
        return None
    pairs = zip(tensors, (*small.operands, *small.defined))
    return small, max(old.type.numel / max(new.type.numel, 1) for old, new in pairs)


def _cut(kind: TensorType, longest: int) -> TensorType:
    shape, strides, step = tuple(min(n, longest) for n in kind.shape), list(kind.strides), 1
    for axis in sorted(range(len(shape)), key=kind.strides.__getitem__):
        if strides[axis]:
            strides[axis], step = step, step * shape[axis]
    return kind._replace(shape=shape, strides=tuple(strides))
