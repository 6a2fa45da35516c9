"""Turns the forward of a batch into the forward of any one of its micro-batches."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from lowtide.ir import Builder, Op, Program, Value
from lowtide.ir.facts import SUM
from lowtide.ir.operators import RNG
from lowtide.ir.ssa import map_values
from lowtide.split.analysis import Cut
from lowtide.split.batch_axis import BatchAxis
from lowtide.split.pieces import in_float32, piece_of, take
from lowtide.split.routing import resort


def micro_batch(
    program: Program,
    axis: BatchAxis,
    rows: Value,
    samples: int,
    own_state: Callable[[Builder, Value], Value],
) -> Program:
    """Restrict `program` to the samples indexed by `rows`, an extra input, out of `samples`.

    Sums over the batch are scaled up, so that the micro-batches' weighted mean is the batch's sum.
    Such totals are left in float32 if they have half precision, even among the outputs.
    `own_state` gives the generator state that the micro-batch draws from, in place of the batch's.
    """
    builder, size = Builder(), rows.type.numel
    pieces: dict[Value, Value] = {}
    taken: dict[tuple[Value, Cut], Value] = {}
    scaled: dict[Value, Value] = {}

    def operand(op: Op, value: Value, cut: Cut | None) -> Value:
        if value is op.args.get(RNG):
            return own_state(builder, value)
        if value in pieces or cut is None:
            return pieces.get(value, value)
        if (value, cut) not in taken:
            taken[value, cut] = take(builder, value, cut, rows)
        return taken[value, cut]

    for op in program.ops:
        builder.follow(op)
        if not (cuts := axis.members.get(op)):
            op = op.reading(scaled)
            is_narrow = any(value.type.is_narrow for value in (*op.operands, *op.defined))
            if is_narrow and not axis.totals.keys().isdisjoint(op.defined):
                scaled.update(zip(op.defined, _widened(builder, op)))
            else:
                builder.ops.append(op)
            continue
        operands, piece = [operand(op, *pair) for pair in zip(op.operands, cuts.operands)], op
        if cuts.reduction and op.defined[0].type.is_narrow:
            piece, operands = in_float32(builder, op, operands)
        pieces.update(zip(op.defined, piece_of(builder, piece, cuts, size, operands)))
        for value in filter(axis.reductions.__contains__, op.defined):
            part = pieces[value]
            if axis.reductions[value] == SUM and value.type.is_inexact:
                part = builder.call("aten.mul.Tensor", part, samples / size)
            scaled[value] = builder.with_strides(part, value.type.strides)
    outputs = map_values(lambda v: scaled.get(v) or pieces.get(v, v), program.outputs)
    return resort(replace(program, ops=builder.ops, outputs=outputs).pruned())


def _widened(builder: Builder, op: Op) -> Sequence[Value]:
    """Append `op` with float32 in the place of each half-precision type."""

    def operand(value: Value) -> Value:
        if not value.type.is_narrow:
            return value
        return builder.with_strides(builder.cast(value, torch.float32), value.type.strides)

    def result(value: Value) -> Value:
        is_narrow = value.type.is_narrow
        return value.retyped(value.type._replace(dtype=torch.float32) if is_narrow else value.type)

    args = {slot: map_values(operand, arg) for slot, arg in op.args.items()}
    if args.get("dtype") and op.defined[0].type.is_narrow:
        args["dtype"] = torch.float32
    builder.ops.append(op.replace(op.operator, args, map_values(result, op.results)))
    return builder.ops[-1].defined
