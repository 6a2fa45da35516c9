"""Lets the regions that read a norm's result compute it, from the norm's input and statistics.

The backward needs those anyway. So the result is never kept, and a recomputation of the activation
that follows a norm is one pass over the input, with no reduction.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from lowtide.fuse.dialect import Dialect
from lowtide.fuse.members import members_of
from lowtide.fuse.regions import worth_a_kernel
from lowtide.ir import Builder, Op, Operator, Program, Value, operator, values_in
from lowtide.passes.rewrite import rewrite
from lowtide.target import Target

Shape = tuple[int, ...]


class _Parts(NamedTuple):
    """A norm's statistics, and the shapes in which they broadcast with its input and weights."""

    mean: Value | None
    scale: Value
    input_shape: Shape
    statistics_shape: Shape
    affine_shape: Shape


def _batch_norm(op: Op) -> _Parts:
    shape = op.args["input"].type.shape
    channels = (-1, *[1] * len(shape[2:]))
    return _Parts(op.defined[1], op.defined[2], shape, channels, channels)


def _group_norm(op: Op) -> _Parts:
    (batch, _, *plane), groups = op.args["input"].type.shape, op.args["group"]
    ones = [1] * len(plane)
    shapes = (batch, groups, -1, *plane), (batch, groups, 1, *ones), (groups, -1, *ones)
    return _Parts(op.defined[1], op.defined[2], *shapes)


def _layer_norm(op: Op) -> _Parts:
    shape, row = op.args["input"].type.shape, tuple(op.args["normalized_shape"])
    _, *mean, scale = op.defined  # An RMS norm has no mean.
    rows = (*shape[: -len(row)], *[1] * len(row))
    return _Parts(mean[0] if mean else None, scale, shape, rows, row)


_PARTS: dict[Operator, Callable[[Op], _Parts]] = {
    operator("aten.native_batch_norm"): _batch_norm,
    operator("aten.cudnn_batch_norm"): _batch_norm,
    operator("aten.native_group_norm"): _group_norm,
    operator("aten.native_layer_norm"): _layer_norm,
    operator("aten._fused_rms_norm"): _layer_norm,
}


def norms_from_statistics(
    program: Program, least_gain: float, target: Target, dialect: Dialect
) -> Program:
    """Spell out each norm's result that would be kept, if only smooth, fusible ops read it.

    Before a ReLU nothing would be saved, and some values would round to its other side.
    """
    norms = [op for op in program.ops if op.operator in _PARTS and _has_statistics(op)]
    if not norms:
        return program
    readers, roots = program.readers(), program.storage_roots()
    results = {roots[value] for value in values_in(program.outputs)}

    def suits(op: Op) -> bool:
        result, reading = op.defined[0], set(readers[op.defined[0]])
        members = members_of(reading, target.device, dialect)
        is_smooth = {member for member in members if not members[member].has_kink} == reading
        is_lean = roots[op.args["input"]].type.nbytes <= result.type.nbytes
        is_kept = len(reading) > 1 and bool(readers[_PARTS[op.operator](op).scale])
        return is_smooth and is_lean and is_kept and result not in results

    chosen = {op.defined[0] for op in worth_a_kernel(filter(suits, norms), program, least_gain)}

    def spell_out(builder: Builder, op: Op) -> Sequence[Value] | None:
        if chosen.isdisjoint(op.defined):
            return None
        builder.ops.append(op)
        return [_normalised(builder, op, _PARTS[op.operator](op))]

    return rewrite(program, spell_out).pruned() if chosen else program


def _has_statistics(op: Op) -> bool:
    """Whether the norm computes statistics, gives them unrounded, and was not marked by hand."""
    dtype = _PARTS[op.operator](op).scale.type.dtype
    return op.args.get("training", True) and dtype.itemsize >= 4 and not op.scope.region


def _normalised(builder: Builder, op: Op, parts: _Parts) -> Value:
    call, kind = builder.call, op.defined[0].type
    value = call("aten.view", op.args["input"], parts.input_shape)
    for name, operand, shape in (
        ("sub", parts.mean, parts.statistics_shape),
        ("mul", parts.scale, parts.statistics_shape),
        ("mul", op.args.get("weight"), parts.affine_shape),
        ("add", op.args.get("bias"), parts.affine_shape),
    ):
        if operand:
            value = call(f"aten.{name}.Tensor", value, call("aten.view", operand, shape))
    strides = call("aten.view", op.defined[0], parts.input_shape).type.strides
    value = builder.with_strides(builder.cast(value, kind.dtype), strides)
    return builder.with_strides(call("aten.view", value, kind.shape), kind.strides)
