"""Replaces a region by one copy of it for each piece."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

import torch

from lowtide.ir import Builder, Op, Value, operator, primitives
from lowtide.ir.facts import MEAN
from lowtide.ir.operators import Work
from lowtide.ir.program import Scope, map_values
from lowtide.split.axes import is_reshape
from lowtide.split.cuts import Cut, OpCuts
from lowtide.split.regions import Region

TRANSPOSES = frozenset(operator(f"aten.{name}") for name in ("t", "transpose.int"))
Tag = Callable[[Scope, int], Scope]
"""The scope of an op's copy in piece number i."""


def shares(units: int, pieces: int) -> list[int]:
    return [units // pieces + (i < units % pieces) for i in range(pieces)]


def piece_of(
    builder: Builder, op: Op, way: OpCuts, units: int, operands: Sequence[Value]
) -> Sequence[Value]:
    """Append `op` for a piece of so many units, on the pieces of its operands."""
    pieces = iter(operands)
    takes_gaps = op.operator.view_of or op.operator.work in (Work.STREAM, Work.MATMUL)

    def operand(value: Value) -> Value:
        piece = next(pieces)
        if takes_gaps or piece.type.is_dense or not value.type.is_dense:
            return piece
        return builder.call("aten.clone", piece)  # Some kernels count on their callers for this.

    args = {slot: map_values(operand, arg) for slot, arg in op.args.items()}
    first, cut = op.defined[0], way.results[0]
    if cut and is_reshape(op):
        results = [reshape(builder, args[op.operator.slots[0]], cut.piece(first.type.shape, units))]
    else:
        if op.operator in (
            primitives.window,
            primitives.scatter,
        ):  # Its elements are addressed by strides.
            args["base"] = builder.with_strides(args["base"], op.args["base"].type.strides)
        if cut and "size" in args:
            args["size"] = cut.piece(first.type.shape, units)
        if cut and "N" in args:
            args["N"] = cut.piece(first.type.shape, units)[0]
        results = builder.append(op.operator, args).defined
    for old, new in zip(op.defined, results):
        new.stop_gradient = old.stop_gradient
    return results


class Tiler:
    """Values that are read outside keep their identity, so no other op changes."""

    def __init__(self, region: Region, pieces: int, transposes: Mapping[Value, Op]) -> None:
        self._region = region
        self._shares = shares(region.units, pieces)
        self._transposes = transposes
        self._builder = Builder()
        self._pieces: dict[Value, list[Value]] = {value: [] for value in region.cuts}
        self._slices: dict[tuple[Value, Cut], Sequence[Value]] = {}
        self._shared: dict[Value, Value] = {}

    def run(self, span: Sequence[Op], read_outside: Collection[Value], tag: Tag) -> list[Op]:
        """What takes the place of `span`, the ops from the first member to the last."""
        builder, region = self._builder, self._region
        members, late, afterwards = [], set(region.cuts), []
        for op in span:
            if op in region.members:
                members.append(op)
                self._copy(op, region.members[op], 0, tag(op.scope, 0))
            elif late.isdisjoint(op.operands):
                builder.ops.append(op)
            else:
                late.update(op.defined)
                afterwards.append(op)
        for number in range(1, len(self._shares)):
            for op in members:
                self._copy(op, region.members[op], number, tag(op.scope, number))

        needed = region.needed_whole(span, read_outside)
        for op in members:
            builder.follow(op)
            if op.operator.view_of and not needed.isdisjoint(op.defined):
                builder.ops.append(op)
                continue
            for value in filter(needed.__contains__, op.defined):
                whole = builder.with_strides(self._joined(value, op), value.type.strides)
                builder.ops.append(op.replace(operator("aten.alias"), {"self": whole}, (value,)))
        return builder.ops + afterwards

    def _copy(self, op: Op, way: OpCuts, number: int, scope: Scope) -> None:
        self._builder.origin = op.origin
        cuts = zip(op.operands, way.operands)
        operands = [self._operand(value, cut, number, op.scope, scope) for value, cut in cuts]
        self._builder.scope = scope
        results = piece_of(self._builder, op, way, self._shares[number], operands)
        for old, new in zip(op.defined, results):
            self._pieces[old].append(new)

    def _operand(
        self, value: Value, cut: Cut | None, number: int, outer: Scope, own: Scope
    ) -> Value:
        builder = self._builder
        if value in self._pieces:
            return self._pieces[value][number]
        if cut is None:
            return self._whole(value, outer, own)
        shape = value.type.shape
        if (value, cut) not in self._slices:
            builder.scope = outer
            apart = reshape(builder, value, _apart(shape, cut)) if cut.outer > 1 else value
            sizes = [shape[cut.dim] // cut.outer // cut.units * units for units in self._shares]
            axis = cut.dim + (cut.outer > 1)
            self._slices[value, cut] = builder.call("aten.split_with_sizes", apart, sizes, axis)
        builder.scope, piece = own, self._slices[value, cut][number]
        return (
            piece
            if cut.outer == 1
            else reshape(builder, piece, cut.piece(shape, self._shares[number]))
        )

    def _whole(self, value: Value, outer: Scope, own: Scope) -> Value:
        """All the gradients of a weight must meet in one sum, whichever view of it is read."""
        builder, views = self._builder, []
        if not value.differentiable:
            return value
        while value in self._transposes and value not in self._pieces:
            views.append(self._transposes[value])
            value = views[-1].args["self"]
        if value.type.dtype in (torch.float16, torch.bfloat16):
            if value not in self._shared:
                builder.scope = outer
                self._shared[value] = builder.call(primitives.shared, value)
            value = self._shared[value]
        builder.scope = own
        for view in reversed(views):
            (value,) = builder.append(view.operator, {**view.args, "self": value}).defined
        return value

    def _joined(self, value: Value, op: Op) -> Value:
        builder, pieces, cut = self._builder, self._pieces[value], self._region.cuts[value]
        if cut and cut.outer == 1:
            return builder.call("aten.cat", pieces, cut.dim)
        if cut:
            apart = [reshape(builder, piece, _apart(piece.type.shape, cut)) for piece in pieces]
            return reshape(builder, builder.call("aten.cat", apart, cut.dim + 1), value.type.shape)
        dtype, total = value.type.dtype, None
        wide = torch.promote_types(dtype, torch.float32) if value.type.is_inexact else dtype
        for piece, units in zip(pieces, self._shares):
            term = builder.cast(piece, wide)
            if self._region.members[op].reduction == MEAN:
                term = builder.call("aten.mul.Tensor", term, units / self._region.units)
            total = builder.call("aten.add.Tensor", total, term) if total else term
        assert total
        return builder.cast(total, dtype)


def _apart(shape: Sequence[int], cut: Cut) -> tuple[int, ...]:
    return (*shape[: cut.dim], cut.outer, shape[cut.dim] // cut.outer, *shape[cut.dim + 1 :])


def reshape(builder: Builder, value: Value, shape: Sequence[int]) -> Value:
    source = value
    if not value.type.can_view_as(shape):
        source = builder.call("aten.clone", value, memory_format=torch.contiguous_format)
    return builder.call("aten.view", source, shape)
