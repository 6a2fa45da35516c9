"""Computes only the part of a tensor that is read, as when a classifier takes one token."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from lowtide.autodiff.templates import registered_rules
from lowtide.cost.estimate import likely
from lowtide.ir import Builder, Op, Program, Value, operator, primitives, values_in
from lowtide.ir.operators import RNG
from lowtide.split.analysis import Cut, Demands, OpCuts, cut_rule
from lowtide.split.axes import axes_of, is_reshape
from lowtide.split.pieces import piece_of, reshape, take
from lowtide.split.prepare import prepare

_SELECT, _SLICE, _ALIAS = (operator(f"aten.{n}") for n in ("select.int", "slice.Tensor", "alias"))
_LEAST_GAIN = 0.01


Members = dict[Op, tuple[OpCuts, range]]
"""The ops to narrow, each with its cuts and the units that are read."""


def narrow(forward: Program, wrt: Collection[Value]) -> Program:
    """Shrink the ops upstream of each small select or slice, if that saves enough time."""
    marks = [op for op in forward.ops if op.operator.mark and op.operator.effect]
    if not any(map(_picked, forward.ops)) or any(
        op.operator is not primitives.hook for op in marks
    ):
        return forward
    watched = {*wrt, *(op.args["value"] for op in marks)}
    program = prepare(forward)
    members = _members(program, watched)
    seconds = {op: likely(op).seconds for op in program.ops if not op.operator.view_of}
    saved = sum(
        seconds.get(op, 0) * (1 - len(units) / next(filter(None, cuts.results)).units)
        for op, (cuts, units) in members.items()
    )
    if saved <= _LEAST_GAIN * sum(seconds.values()):
        return forward
    return program.with_ops(_Narrower(watched).run(program.ops, members)).pruned()


def _picked(op: Op) -> tuple[Cut, range] | None:
    """The part of its operand that a select or slice reads, if that is half at the most."""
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
    return (Cut(dim, 1, len(every)), read) if is_small else None


def _members(program: Program, watched: Collection[Value]) -> Members:
    """The ops whose readers all want the same part of their results."""
    # Ops that check indices stay whole, so that a bad index in the unread part still raises.
    rule = cut_rule(program.use_counts(), lambda op, cuts: not op.operator.index_range)
    demands = Demands(rule, [*values_in(program.outputs), *program.writes.values(), *watched])
    members: Members = {}
    for op in reversed(program.ops):
        if picked := _picked(op):
            demands.add(op, OpCuts(picked[:1], (None,), None), picked[1])
            continue
        cuts, units = demands.meet(op)
        demands.add(op, cuts, units)
        if cuts and units:
            members[op] = cuts, units
    return members


class _Narrower:
    """Rewrites the members to compute only the part that is read. Other values keep their types."""

    def __init__(self, watched: Collection[Value]) -> None:
        self._builder, self._watched = Builder(), watched
        self._pieces: dict[Value, Value] = {}
        self._gapless: dict[Value, Value] = {}
        """For each view with gaps, the narrowed tensor that readers take instead where they can."""

    def run(self, ops: Sequence[Op], members: Members) -> list[Op]:
        builder = self._builder
        for op in ops:
            builder.follow(op)
            if op in members:
                cuts, units = members[op]
                operands = [
                    self._pieces.get(value) or take(builder, value, cut, units) if cut else value
                    for value, cut in zip(op.operands, cuts.operands)
                ]
                results = piece_of(builder, op, cuts, len(units), operands)
                self._pieces.update(zip(op.defined, results))
            elif (picked := _picked(op)) and (piece := self._pieces.get(op.operands[0])):
                is_select = op.operator is _SELECT
                pick = (_SELECT, piece, picked[0].dim, 0) if is_select else (_ALIAS, piece)
                self._define(op, [builder.call(*pick)])
            elif any(value in self._gapless for value in op.operands) and _takes_any_strides(op):
                self._define(op, self._without_gaps(op))
            else:
                builder.ops.append(op)
        return builder.ops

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
