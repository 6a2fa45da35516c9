"""Computes only the part of a tensor that is read, as when a classifier takes one token."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from lowtide.autodiff.templates import registered_rules
from lowtide.cost.estimate import likely
from lowtide.ir import Builder, Op, Program, Value, operator, primitives, values_in
from lowtide.ir.assumptions import decided
from lowtide.split.analysis import Cut, Demands, OpCuts, cut_rule
from lowtide.split.gaps import close_gaps, define_as
from lowtide.split.pieces import piece_of, take
from lowtide.split.prepare import prepare
from lowtide.split.routing import resort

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
    return close_gaps(resort(program.with_ops(_narrowed(program.ops, members)).pruned()), watched)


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


def _bounds(op: Op) -> tuple[int, int] | None:
    picked = _picked(op)
    return picked and (picked[1].start, picked[1].stop)


def _members(program: Program, watched: Collection[Value]) -> Members:
    """The ops whose readers all want the same part of their results."""

    def may_skip_rows(op: Op, cuts: OpCuts) -> bool:
        """A bad index must still raise, and a custom backward may give unread rows a gradient."""
        is_aten = op.operator.name.startswith(("aten.", "lowtide."))
        return is_aten and not op.operator.index_range and op.operator is not primitives.custom

    rule = cut_rule(program.use_counts(), may_skip_rows)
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


def _narrowed(ops: Sequence[Op], members: Members) -> list[Op]:
    """`ops` with members that compute only the part that is read. Other values keep their types."""
    builder, pieces = Builder(), dict[Value, Value]()
    narrowed = {value for op in members for value in op.defined}
    picks = {op: picked for op in ops if (picked := _picked(op)) and op.operands[0] in narrowed}
    bounds = {units: slice(*decided(_bounds, op) or ()) for op, (_, units) in picks.items()}
    for op in ops:
        builder.follow(op)
        if op in members:
            cuts, units = members[op]
            operands = [
                pieces.get(value) or take(builder, value, cut, bounds[units]) if cut else value
                for value, cut in zip(op.operands, cuts.operands)
            ]
            pieces.update(zip(op.defined, piece_of(builder, op, cuts, len(units), operands)))
        elif op in picks:
            piece, dim = pieces[op.operands[0]], picks[op][0].dim
            pick = (_SELECT, piece, dim, 0) if op.operator is _SELECT else (_ALIAS, piece)
            define_as(builder, op.defined[0], builder.call(*pick))
        else:
            builder.ops.append(op)
    return builder.ops
