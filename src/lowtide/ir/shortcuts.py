"""Fast type inference for the commonest ops, twenty times faster than fake tensors.

Speed matters because each new sequence length brings hundreds of ops with unseen types.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from lowtide import _torch
from lowtide.ir import kernels
from lowtide.ir.formulas import FORMULAS, by_formula
from lowtide.ir.operators import RNG, Arguments, Operator
from lowtide.ir.placement import result_device
from lowtide.ir.ssa import Value, map_values, values_in
from lowtide.ir.types import CPU, TensorType

Answer = tuple[tuple[Any, ...], tuple[int, ...]]
"""The results' types, and for views their offsets."""


def infer(operator: Operator, args: Arguments) -> Answer | None:
    """The op's result types, or None if there is no shortcut or the operands are invalid."""
    operands = values_in(args.values())
    is_aten = operator.name.startswith("aten.")
    if not (operands and is_aten) or operator.writes or RNG in args:
        return None
    try:
        if operator.name in FORMULAS:
            types = by_formula(operator, args)
            return (types, ()) if types else None
        with _torch.plain_dispatch():
            if operator.view_of and len(operands) == 1 and "device" not in args:
                return _view(operator, args, operands[0].type)
            if operator.pointwise or (operator.name == "aten._to_copy" and _only_casts(args)):
                return _pointwise(operator, args, operands)
    except Exception:  # Full inference will report the error.
        return None
    return None


def _only_casts(args: Arguments) -> bool:
    return args.keys() == {"self", "dtype"} and args["self"].type.is_contiguous


def _view(operator: Operator, args: Arguments, base: TensorType) -> Answer:
    blank = base.on_meta()
    results = kernels.apply(operator, {**args, str(operator.view_of): blank})
    (made,) = results
    offsets = [t.storage_offset() * t.itemsize for t in (made if type(made) is tuple else results)]
    types = kernels.map_tensors(lambda t: TensorType.of(t)._replace(device=base.device), results)
    return types, tuple(offsets)


def _pointwise(operator: Operator, args: Arguments, operands: list[Value]) -> Answer | None:
    """Find the dtype and axis order by running the kernel on at most two elements per axis."""
    shape = np.broadcast_shapes(*(value.type.shape for value in operands))
    device = result_device([value.type for value in operands])
    is_here = (
        v.type.device == device or (v.type.device == CPU and not v.type.shape) for v in operands
    )
    if len(shape) > 8 or 0 in shape or not all(is_here):
        return None

    def miniature(value: Value) -> torch.Tensor:
        kind = value.type
        strides, step = [0] * len(kind.shape), 1
        for axis in sorted(range(len(strides)), key=lambda i: (kind.strides[i], -i)):
            strides[axis] = step if kind.strides[axis] else 0
            step *= min(kind.shape[axis], 2) if kind.strides[axis] else 1
        sizes = tuple(min(n, 2) for n in kind.shape)
        return kind._replace(shape=sizes, strides=tuple(strides), device=CPU).zeros()

    (small,) = kernels.apply(operator, {slot: map_values(miniature, a) for slot, a in args.items()})
    if small.shape != tuple(min(n, 2) for n in shape) or small.is_conj() or small.is_neg():
        return None
    if small.is_contiguous():
        return (TensorType.contiguous(shape, small.dtype, device),), ()
    if 1 in shape:  # The strides of such axes are a matter of convention.
        return None
    strides, step = [0] * len(shape), 1
    for axis in sorted(range(len(shape)), key=small.stride):
        strides[axis], step = step, step * shape[axis]
    return (TensorType(shape, tuple(strides), small.dtype, device),), ()
