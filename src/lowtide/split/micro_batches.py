"""Turns the forward of a batch into the forward of any one of its micro-batches."""

from collections.abc import Callable
from dataclasses import replace

from lowtide.ir import Builder, Op, Program, Value
from lowtide.ir.facts import SUM
from lowtide.ir.operators import RNG
from lowtide.ir.program import map_values
from lowtide.split.analysis import Cut
from lowtide.split.batch_axis import BatchAxis
from lowtide.split.pieces import piece_of, take


def micro_batch(
    program: Program,
    axis: BatchAxis,
    rows: Value,
    samples: int,
    own_state: Callable[[Builder, Value], Value],
) -> Program:
    """Restrict `program` to the samples indexed by `rows`, an extra input, out of `samples`.

    Sums over the batch are scaled up, so that the micro-batches' weighted mean is the batch's sum.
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
            builder.ops.append(op.reading(scaled))
            continue
        operands = [operand(op, *pair) for pair in zip(op.operands, cuts.operands)]
        pieces.update(zip(op.defined, piece_of(builder, op, cuts, size, operands)))
        for value in filter(axis.reductions.__contains__, op.defined):
            part = pieces[value]
            if axis.reductions[value] == SUM and value.type.is_inexact:
                part = builder.call("aten.mul.Tensor", part, samples / size)
            scaled[value] = builder.with_strides(part, value.type.strides)
    outputs = map_values(lambda v: scaled.get(v) or pieces.get(v, v), program.outputs)
    return replace(program, ops=builder.ops, outputs=outputs).pruned()
