"""From the forward of a batch to the forward of one micro-batch."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch

from lowtide.errors import CaptureError
from lowtide.ir import Builder, Op, Program, TensorType, Value, operator
from lowtide.ir.facts import SUM
from lowtide.ir.operators import RNG
from lowtide.ir.program import map_values
from lowtide.pipeline.batch_axis import BatchAxis, Coupling
from lowtide.pipeline.streams import with_streams
from lowtide.split.cuts import Cut
from lowtide.split.prepare import is_mean_of_picked_losses, label_count, prepare
from lowtide.split.tiles import piece_of, reshape

Join = Literal["mean", "sum", "same"] | int
"""How the micro-batches' values give the batch's. A number is an axis to concatenate along."""


@dataclass(frozen=True, eq=False)
class Body:
    """The batch's loss is the weighted mean of its micro-batches' first outputs."""

    program: Program
    """It takes the recording's inputs, the step's seeds, its own seeds, and its samples' rows."""
    joins: tuple[Join, ...]
    weights: Mapping[Value, int]
    trained: Sequence[Value]


class Forward:
    """A recorded forward that holds no tensor. Its first output is the loss."""

    def __init__(
        self,
        program: Program,
        weights: Mapping[Value, int],
        trained: Sequence[Value],
        arguments: Sequence[Value],
        generator_ends: Sequence[Value],
    ) -> None:
        self._weights, self._trained, self._arguments = weights, trained, arguments
        self._program, self.roots, root_of = with_streams(program)
        self._program = self._program.pruned()
        self.final_roots = [root_of.get(value) for value in generator_ends]
        """For each generator that was drawn from, the root at which it was last set."""
        self._divisions: dict[int, list[Body] | str] = {}

    @cached_property
    def digest(self) -> str:
        """Equal on ranks that recorded the same."""
        lines = [
            (op.operator.name, [arg for arg in op.args.values() if isinstance(arg, int | float)])
            for op in self._program.ops
        ]
        types = [(v.type.shape, v.type.dtype, v.stop_gradient) for v in self._program.values()]
        return hashlib.sha256(repr((lines, types)).encode()).hexdigest()

    @cached_property
    def label_count(self) -> Program | None:
        """Computes what the loss is a mean over, if it is a mean over labels."""
        producers, value = self._program.producers(), self._program.outputs[0]
        while (op := producers.get(value)) and not is_mean_of_picked_losses(op):
            is_scaled = op.operator.affine in ("in each", "in the first")
            if len(op.operands) != 1 or not (
                is_scaled or op.operator.view_of or op.operator is _CAST
            ):
                return None
            value = op.operands[0]
        if op is None:
            return None
        builder = Builder(self._program.ops)
        cone = self._program.with_ops(builder.ops).cone([label_count(builder, op)])
        is_known = self._weights.keys().isdisjoint(cone.inputs)
        if not is_known or self._program.inputs[-1] in cone.inputs:
            return None
        return replace(cone, inputs=self._program.inputs[:-1])

    @cached_property
    def whole(self) -> Body:
        """For a batch that is one micro-batch."""
        others: list[Join] = ["same" for _ in self._program.outputs[1:]]
        return self._body(self._program, _extra_inputs(self._program, 0), ("mean", *others))

    def on_its_own(self, is_sampled: Sequence[bool]) -> Body:
        """For one of several micro-batches that were recorded apart."""
        joins: list[Join] = []
        for value, has_samples in zip(self._program.outputs, is_sampled):
            if not has_samples and not (value.type.numel == 1 and value.type.is_inexact):
                raise _unjoinable(value)
            joins.append(0 if has_samples else "mean")
        return replace(self.whole, joins=tuple(joins))

    def divided(self, most: int) -> list[Body]:
        """A body for each micro-batch. Raises `Coupling`."""
        if most not in self._divisions:
            try:
                self._divisions[most] = self._divide(most)
            except Coupling as reason:
                self._divisions[most] = str(reason)
        if isinstance(known := self._divisions[most], str):
            raise Coupling(known)
        return known

    def _divide(self, most: int) -> list[Body]:
        shapes = [value.type.shape for value in self._arguments if value.type.shape]
        if most == 1 or not shapes or max(shape[0] for shape in shapes) <= 1:
            return [self.whole]
        program, reasons = prepare(self._program), []
        samples = next(shape[0] for shape in shapes if shape[0] > 1)
        # Some models take the sequence first.
        for cut in [Cut(0, 1, samples), *(Cut(1, 1, n) for n in shapes[0][1:2] if n > 1)]:
            hints = {v: cut for v in self._arguments if v.type.shape[cut.dim :][:1] == (cut.units,)}
            try:
                axis = BatchAxis(program, hints, self._weights)
            except Coupling as reason:
                reasons.append(reason)
                continue
            count = min(most, cut.units)
            sizes = [cut.units // count + (i < cut.units % count) for i in range(count)]
            bodies = {size: self._piece(program, axis, size, cut.units) for size in set(sizes)}
            return [bodies[size] for size in sizes]
        raise reasons[0]

    def _piece(self, program: Program, axis: BatchAxis, size: int, samples: int) -> Body:
        builder, (own_seeds, rows) = Builder(), _extra_inputs(program, size)
        producers = program.producers()
        pieces: dict[Value, Value] = {}
        slices: dict[tuple[Value, Cut], Value] = {}
        scaled: dict[Value, Value] = {}

        def operand(op: Op, value: Value, cut: Cut | None) -> Value:
            if value is op.args.get(RNG):
                source = producers[value]
                return builder.append(source.operator, {**source.args, "seeds": own_seeds}).defined[
                    0
                ]
            if value in pieces or cut is None:
                return pieces.get(value, value)
            if (value, cut) not in slices:
                slices[value, cut] = _rows_of(builder, value, cut, rows)
            return slices[value, cut]

        for op in program.ops:
            builder.origin = op.origin
            if not (way := axis.members.get(op)):
                builder.ops.append(op.reading(scaled))
                continue
            operands = [operand(op, *pair) for pair in zip(op.operands, way.operands)]
            pieces.update(zip(op.defined, piece_of(builder, op, way, size, operands)))
            for value in filter(axis.reductions.__contains__, op.defined):
                part = pieces[value]
                if axis.reductions[value] == SUM and value.type.is_inexact:
                    part = builder.call("aten.mul.Tensor", part, samples / size)
                    part.differentiable = value.differentiable
                scaled[value] = builder.with_strides(part, value.type.strides)

        def join(value: Value) -> Join:
            if value in axis.totals:
                return "mean" if value.type.is_inexact else "sum"
            if (cut := axis.cuts.get(value)) and cut.outer > 1:
                raise _unjoinable(value)
            return cut.dim if cut else "same"

        outputs = map_values(lambda v: scaled.get(v) or pieces.get(v, v), program.outputs)
        piece = replace(program, ops=builder.ops, outputs=outputs).pruned()
        return self._body(piece, (own_seeds, rows), ("mean", *map(join, program.outputs[1:])))

    def _body(self, program: Program, extra: Sequence[Value], joins: tuple[Join, ...]) -> Body:
        program = replace(program, inputs=(*program.inputs, *extra))
        return Body(program, joins, self._weights, self._trained)


_CAST = operator("aten._to_copy")


def _extra_inputs(program: Program, samples: int) -> tuple[Value, Value]:
    rows = TensorType.contiguous([samples], torch.int64)
    return Value(program.inputs[-1].type, stop_gradient=True), Value(rows, stop_gradient=True)


def _rows_of(builder: Builder, value: Value, cut: Cut, rows: Value) -> Value:
    shape, dim = value.type.shape, cut.dim
    apart = (*shape[:dim], cut.outer, cut.units, shape[dim] // cut.outer // cut.units)
    whole = reshape(builder, value, (*apart, *shape[dim + 1 :]))
    picked = builder.call("aten.index_select", whole, dim + 1, rows)
    picked.differentiable = value.differentiable
    return reshape(builder, picked, cut.piece(shape, rows.type.numel))


def _unjoinable(value: Value) -> CaptureError:
    return CaptureError(
        f"loss= returns a tensor of type {value.type.packed()} that cannot be put together from "
        "micro-batches. Return means, or tensors whose first axis is the batch."
    )
