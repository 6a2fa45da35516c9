"""Computes only that part of a tensor which is read, as when a classifier takes one token.

The demand for the part is followed upstream, through each op that can work in pieces.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from lowtide.autodiff.templates import registered_rules
from lowtide.cost.estimate import likely
from lowtide.ir import Builder, Op, Program, Value, operator, primitives, values_in
from lowtide.ir.operators import RNG
from lowtide.split.axes import axes_of, is_reshape
from lowtide.split.cuts import Cut, OpCuts, op_cuts
from lowtide.split.prepare import prepare
from lowtide.split.tiles import piece_of, reshape

_SELECT, _SLICE, _ALIAS = (operator(f"aten.{n}") for n in ("select.int", "slice.Tensor", "alias"))
_LEAST_GAIN = 0.01


class _Part(NamedTuple):
    cut: Cut
    first: int
    units: int


Members = dict[Op, tuple[OpCuts, _Part]]


def narrow(forward: Program, wrt: Collection[Value]) -> Program:
    """`forward` itself, unless a share of its time is saved."""
    marks = [op for op in forward.ops if op.operator.mark and op.operator.effect]
    if not any(map(_picked, forward.ops)) or any(
        op.operator is not primitives.hook for op in marks
    ):
        return forward
    watched = {*wrt, *(op.args["value"] for op in marks)}
    program = prepare(forward)
    members = _members(program, watched)
    seconds = {op: likely(op).seconds for op in program.ops if not op.operator.view_of}
    saved = sum(seconds.get(op, 0) * (1 - p.units / p.cut.units) for op, (_, p) in members.items())
    if saved <= _LEAST_GAIN * sum(seconds.values()):
        return forward
    return program.with_ops(_Narrower(watched).run(program.ops, members)).pruned()


def _picked(op: Op) -> _Part | None:
    """What `op` reads of its operand, if that is half at the most."""
    if op.operator not in (_SELECT, _SLICE) or op.operator in registered_rules:
        return None
    if op.defined[0].type.overlaps:  # No copy can have its strides.
        return None
    shape = op.args["self"].type.shape
    dim = op.arg("dim") % len(shape)
    every = range(shape[dim])
    if op.operator is _SELECT:
        read = every[op.args["index"] :][:1]
    else:
        read = every[op.arg("start") : op.arg("end") : op.arg("step")]
    is_small = read.step == 1 and 0 < 2 * len(read) <= len(every) and 0 not in shape
    return _Part(Cut(dim, 1, len(every)), read.start, len(read)) if is_small else None


def _members(program: Program, watched: Collection[Value]) -> Members:
    """The ops of whose results all readers want the same part."""
    whole = [*values_in(program.outputs), *program.writes.values(), *watched]
    wanted: dict[Value, _Part | None] = dict.fromkeys(whole)
    members: Members = {}
    for op in reversed(program.ops):
        parts: Sequence[_Part | None] = [None] * len(op.operands)
        demands = {i: wanted[value] for i, value in enumerate(op.defined) if value in wanted}
        if picked := _picked(op):
            parts = [picked]
        elif member := _member(op, demands):
            way, part = members[op] = member
            parts = [cut and part._replace(cut=cut) for cut in way.operands]
        for value, each in zip(op.operands, parts):
            wanted[value] = each if wanted.get(value, each) == each else None
    return members


def _member(op: Op, demands: dict[int, _Part | None]) -> tuple[OpCuts, _Part] | None:
    position, part = next(iter(demands.items()), (0, None))
    # A bad index must fail wherever it lies.
    if not part or op.operator in registered_rules or op.operator.index_range:
        return None
    way = op_cuts(op, len(op.operands) + position, part.cut)
    if not way:
        return None
    given = [cut and part._replace(cut=cut) for cut in way.results]
    return (way, part) if all(each and given[i] == each for i, each in demands.items()) else None


class _Narrower:
    """Values outside the members keep their identity, and so their types."""

    def __init__(self, watched: Collection[Value]) -> None:
        self._builder, self._watched = Builder(), watched
        self._pieces: dict[Value, Value] = {}
        self._gapless: dict[Value, Value] = {}
        """For a view with gaps, its elements alone. Readers take these where they can."""

    def run(self, ops: Sequence[Op], members: Members) -> list[Op]:
        builder = self._builder
        for op in ops:
            builder.follow(op)
            if op in members:
                way, part = members[op]
                pairs = zip(op.operands, way.operands)
                operands = [
                    self._piece(v, part._replace(cut=cut)) if cut else v for v, cut in pairs
                ]
                self._pieces.update(
                    zip(op.defined, piece_of(builder, op, way, part.units, operands))
                )
            elif (picked := _picked(op)) and (piece := self._pieces.get(op.operands[0])):
                is_select = op.operator is _SELECT
                pick = (_SELECT, piece, picked.cut.dim, 0) if is_select else (_ALIAS, piece)
                self._define(op, [builder.call(*pick)])
            elif any(value in self._gapless for value in op.operands) and _takes_any_strides(op):
                self._define(op, self._without_gaps(op))
            else:
                builder.ops.append(op)
        return builder.ops

    def _piece(self, value: Value, part: _Part) -> Value:
        if value in self._pieces:
            return self._pieces[value]
        builder, shape, (dim, outer, units) = self._builder, value.type.shape, part.cut
        apart = (*shape[:dim], outer, units, shape[dim] // outer // units, *shape[dim + 1 :])
        whole = reshape(builder, value, apart)
        piece = builder.call(_SLICE, whole, dim + 1, part.first, part.first + part.units)
        return reshape(builder, piece, part.cut.piece(shape, part.units))

    def _without_gaps(self, op: Op) -> Sequence[Value]:
        if is_reshape(op):
            return [reshape(self._builder, self._gapless[op.operands[0]], op.defined[0].type.shape)]
        return self._builder.append(op.operator, op.reading(self._gapless).args).defined

    def _define(self, op: Op, results: Sequence[Value]) -> None:
        for old, new in zip(op.defined, results):
            new.stop_gradient = old.stop_gradient
            same = self._builder.with_strides(new, old.type.strides)
            self._builder.ops.append(op.replace(_ALIAS, {"self": same}, (old,)))
            if not old.type.is_dense and old not in self._watched:
                self._gapless[old] = new


def _takes_any_strides(op: Op) -> bool:
    if op.operator in registered_rules or any(value.type.overlaps for value in op.defined):
        return False
    is_aten = op.operator.name.startswith("aten.") and not (op.operator.writes or RNG in op.args)
    return is_reshape(op) or (is_aten and axes_of(op) is not None)
