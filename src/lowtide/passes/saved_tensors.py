"""Lossless rewrites that shrink the activations saved for the backward.

The planner keeps its choice: compress early and keep the small form, or keep the large one.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection

import torch

from lowtide.ir import Builder, Op, Operator, Program, Value, defined_at, operator
from lowtide.ir.assumptions import decided
from lowtide.passes.bits import packed

WORTHWHILE_BYTES = 32 << 10
Restore = Callable[[Builder], Value]
Codec = Callable[[Builder, Op, Value], Restore]
"""Appends ops that compress an operand. Returns a function that appends the decompression."""


def typed_like(builder: Builder, value: Value, like: Value) -> Value:
    return builder.with_strides(builder.cast(value, like.type.dtype), like.type.strides)


def _backward_readers(program: Program, forward: Collection[Value]) -> Counter[Value]:
    """For each storage, how many kernels of the backward read it."""
    roots = program.storage_roots()
    kernels = [op for op in program.ops if op.defined and not op.operator.view_of]
    return Counter(
        roots[value] for op in kernels if op.defined[0] not in forward for value in op.data_operands
    )


def _is_bound_exact(op: Op) -> bool:
    bounds = [op.args["min_val"], op.args["max_val"]]
    dtype = op.args["self"].type.dtype
    return dtype.itemsize >= 4 or all(bound in range(-256, 257) for bound in bounds)


_SIDES: dict[Operator, tuple[Operator, Callable[[Op, Op], bool]]] = {
    operator(f"aten.{backward}"): (operator(f"aten.{activation}"), agrees)
    for backward, activation, agrees in (
        ("threshold_backward", "relu", lambda op, forward: op.args["threshold"] == 0),
        (
            "leaky_relu_backward",
            "leaky_relu",
            lambda op, forward: forward.arg("negative_slope") > 0,
        ),
        (
            "hardtanh_backward",
            "hardtanh",
            lambda op, forward: (
                _is_bound_exact(op)
                and all(op.args[bound] == forward.arg(bound) for bound in ("min_val", "max_val"))
            ),
        ),
    )
}
"""Backward ops that can read their activation's input or output alike, and on what condition."""


def read_the_side_that_is_kept(program: Program, forward: Collection[Value]) -> Program:
    """Make an activation's backward read its input or output, whichever is saved anyway."""
    activations = {activation for activation, _ in _SIDES.values()}
    other_side = {
        (op.operator, one): (other, op)
        for op in program.ops
        if op.operator in activations and op.operands[0].type == op.defined[0].type
        for one, other in ((op.operands[0], op.defined[0]), (op.defined[0], op.operands[0]))
    }
    if not other_side:
        return program
    roots, readers = program.storage_roots(), _backward_readers(program, forward)

    def switched(op: Op) -> Op:
        activation, agrees = _SIDES[op.operator]
        read = op.args["self"]
        other, source = other_side.get((activation, read), (None, None))
        if other and source and readers[roots[read]] == 1 and readers[roots[other]]:
            args = {**op.args, "self": other}
            return op.replace(op.operator, args) if decided(agrees, op, source) else op
        return op

    position = defined_at(program.ops)
    ops = [switched(op) if op.operator in _SIDES else op for op in program.ops]
    is_ready = [all(position.get(v, -1) < at for v in op.operands) for at, op in enumerate(ops)]
    return program.with_ops([a if ok else b for a, b, ok in zip(ops, program.ops, is_ready)])


def _signs(builder: Builder, op: Op, value: Value) -> Restore:
    """Compress a ReLU's saved tensor to a mask of where the gradient passes, NaNs included."""
    passes = builder.call("aten.logical_not", builder.call("aten.le.Scalar", value, 0))
    unpack = packed(builder, passes)
    return lambda builder: typed_like(builder, unpack(builder), value)


def _index_dtype(op: Op) -> torch.dtype:
    plane = math.prod(op.args["self"].type.shape[-3 if "3d" in op.operator.name else -2 :])
    fitting = (torch.uint8, torch.uint16, torch.int32, torch.int64)
    return next(dtype for dtype in fitting if plane - 1 <= torch.iinfo(dtype).max)


def _narrow_indices(builder: Builder, op: Op, indices: Value) -> Restore:
    narrow = builder.call("aten._to_copy", indices, dtype=decided(_index_dtype, op))
    return lambda builder: typed_like(builder, narrow, indices)


_CODECS: dict[Operator, tuple[str, Codec]] = {
    operator(f"aten.{name}"): (slot, codec)
    for names, slot, codec in (
        ("threshold_backward", "self", _signs),
        ("native_dropout_backward", "mask", lambda builder, op, mask: packed(builder, mask)),
        (
            "max_pool2d_with_indices_backward max_pool3d_with_indices_backward "
            "adaptive_max_pool2d_backward adaptive_max_pool3d_backward",
            "indices",
            _narrow_indices,
        ),
    )
    for name in names.split()
}


def compactable(program: Program, forward: Collection[Value]) -> dict[Op, Value]:
    """The backward ops that are the only ones to read a large activation they can compress."""
    candidates = [op for op in program.ops if op.operator in _CODECS]
    if not candidates:
        return {}
    roots, readers = program.storage_roots(), _backward_readers(program, forward)
    return {
        op: value
        for op in candidates
        if (value := op.args[_CODECS[op.operator][0]]) in forward
        and op.args.get("threshold", 0) == 0
        and readers[roots[value]] == 1
        and roots[value].type == value.type
        and value.type.is_dense
        and value.type.nbytes >= WORTHWHILE_BYTES
    }


def compact(program: Program, sites: dict[Op, Value]) -> Program:
    """Compress the activations at `sites`. That costs time, so steps are also planned without."""
    readers: dict[Value, list[Op]] = defaultdict(list)
    for op, value in sites.items():
        readers[value].append(op)
    builder = Builder()
    restore: dict[Op, Restore] = {}
    for op in program.ops:
        builder.follow(op)
        builder.ops.append(op.reading({sites[op]: restore[op](builder)}) if op in restore else op)
        for value in op.defined:
            for reader in readers.get(value, ()):
                restore[reader] = _CODECS[reader.operator][1](builder, reader, value)
    return program.with_ops(builder.ops)
