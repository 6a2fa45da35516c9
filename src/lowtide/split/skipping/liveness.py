"""Finds the live rows of every tensor of a forward, from its results backwards."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from lowtide.autodiff.templates import registered_rules
from lowtide.cost.estimate import multiplications
from lowtide.ir import Builder, Op, Program, Value, operator, primitives, values_in
from lowtide.ir.live_rows import live_rows
from lowtide.passes.rewrite import rewrite
from lowtide.split.analysis import assume_cuts, op_cuts
from lowtide.split.attention import fused
from lowtide.split.axes import is_reshape
from lowtide.split.gaps import watched_in
from lowtide.split.pieces import reshape
from lowtide.split.skipping import products, seeds
from lowtide.split.skipping.attention import Attention
from lowtide.split.skipping.finite import Finiteness
from lowtide.split.skipping.host import Host
from lowtide.split.skipping.rows import Rows, Sets
from lowtide.split.skipping.spans import gains_from_spans

_PRODUCTS = (operator("aten.mm"), operator("aten.addmm"))
_FLAGS_FOR_A_ROW = 8
"""Masks and labels may be so much larger than the rows of the largest product."""


class Marked(NamedTuple):
    """A forward with marks, and why it has no more of them, if there is a cause to name."""

    forward: Program
    obstacle: str = ""


def mark_live_rows(forward: Program, wrt: Collection[Value], may_wait: bool) -> Marked:
    """Mark the results of large products and attention, where the batch decides the live rows.

    `may_wait` says whether labels and masks may be copied from a device.
    """
    candidates = [op for op in forward.ops if _is_worth_marking(op)]
    if not candidates or any(op.operator is primitives.overwritten for op in forward.ops):
        return Marked(forward)
    most = _FLAGS_FOR_A_ROW * max(math.prod(op.defined[0].type.shape[:-1]) for op in candidates)
    host = Host(forward, most, may_wait)
    liveness = _Liveness(forward, {*wrt, *watched_in(forward)}, host, Sets(host.builder, most))
    results = [op.defined[0] for op in (*candidates, *filter(gains_from_spans, forward.ops))]
    flags = {value: found for value in results if (found := liveness.flags(value))}
    varying = set(values_in(forward.inputs))
    for op in host.builder.ops:
        varying.update(() if varying.isdisjoint(op.operands) else op.defined)
    flags = {value: own for value, own in flags.items() if own in varying}

    def marked(builder: Builder, op: Op) -> Sequence[Value] | None:
        if not (op.defined and op.defined[0] in flags):
            return None
        builder.ops.append(op)
        result = builder.call(live_rows, op.defined[0], flags[op.defined[0]])
        result.stop_gradient = op.defined[0].stop_gradient
        return [result, *op.defined[1:]]

    program = rewrite(replace(forward, ops=[*host.builder.ops, *forward.ops]), marked).pruned()
    cause = liveness.obstacle(candidates, flags)
    obstacle = cause and f"rows that cannot reach the loss are computed, as {cause}"
    return Marked(program if flags else forward, obstacle)


def _is_worth_marking(op: Op) -> bool:
    """A product, or the result of a `Function` that may be one. Its backward can still skip."""
    if op.operator in _PRODUCTS:
        return products.is_large(multiplications(op), op.operands[-1].type.shape)
    if op.operator is not primitives.graft or len((kind := op.defined[0].type).shape) < 2:
        return False
    return products.is_large(kind.numel * kind.shape[-1], kind.shape[-1:])


class _Liveness:
    """The live rows of a forward's values. A value that has None is live as a whole."""

    def __init__(self, forward: Program, watched: set[Value], host: Host, sets: Sets) -> None:
        self._host, self._sets = host, sets
        self._attention = Attention(forward, watched, host, sets)
        self._live: dict[Value, Rows | None] = dict.fromkeys(values_in(forward.outputs))
        self._live |= dict.fromkeys([*forward.writes.values(), *watched])
        self._keys: dict[tuple[Op, int], Rows] = {}
        self._flags: dict[tuple[Rows, Sequence[int]], Value] = {}
        self._stops: list[Op] = []
        """The ops that need all of an operand, though only some rows of their result are live."""
        self._computed = _after_products(forward)
        self._finiteness = Finiteness(forward, self._computed)
        for op in reversed(forward.ops):
            self._visit(op)

    def flags(self, value: Value) -> Value | None:
        """One for each row of `value`."""
        rows, shape = self._live.get(value), value.type.shape[:-1]
        if not rows or any(cut.dim == len(shape) for cut in rows.cuts):
            return None
        if (rows, shape) not in self._flags:
            builder, mask = self._host.builder, self._sets.mask(rows, shape)
            mask = mask if mask.type.shape == shape else builder.call("aten.expand", mask, shape)
            self._flags[rows, shape] = reshape(builder, mask, shape)
        return self._flags[rows, shape]

    def obstacle(self, candidates: Sequence[Op], marked: Collection[Value]) -> str:
        if all(op.defined[0] in marked for op in candidates):
            return ""
        if self._host.lacked_a_copy:
            return "labels and masks are on the GPU alone: move the batch in the forward"
        if not (marked and self._stops):
            return ""
        stop = self._stops[0]
        return f"{stop.operator.name} at {stop.origin.without_folders()} needs all of them"

    def _visit(self, op: Op) -> None:
        results = [(at, value) for at, value in enumerate(op.defined) if value in self._live]
        read = _read_by(op)
        if op.operator.effect or op.operator in registered_rules:
            self._live |= dict.fromkeys(read)
            return
        if [at for at, _ in results] == [0]:
            self._keys |= self._attention.keys(op, self._live[op.defined[0]])
        indices = (
            [each.indices for each in op.operator.index_range(op.args)]
            if op.operator.index_range
            else []
        )
        for position, operand in enumerate(op.operands):
            if operand not in read or operand not in self._computed:
                continue
            for at, result in results:
                # A bad index must raise in any row, and only eager's may.
                rows = None if operand in indices else self._read(op, position, at)
                if self._live[result] and not rows:
                    self._stops.append(op)
                known = self._live.get(operand, rows)
                self._live[operand] = self._sets.union(known, rows, operand.type.shape)

    def _read(self, op: Op, position: int, at: int) -> Rows | None:
        """The rows of an operand that the live rows of result number `at` depend on."""
        operand, rows = op.operands[position], self._live[op.defined[at]]
        if keys := self._keys.get((op, position)):
            return keys
        if op.operator in fused.KERNELS:
            is_by_query = rows and not (position or at) and all(cut.dim < 3 for cut in rows.cuts)
            return rows if is_by_query else None
        if is_reshape(op):
            return rows and rows.in_shape(op.defined[0].type.shape, operand.type.shape)
        if rows and not self._finiteness.holds(op, operand):
            return None
        found = rows and _by_axes(op, position, at, rows)
        found = found or seeds.moved(op, position, rows, self._host, self._sets)
        mask = seeds.unmasked(op, operand, self._host)
        own = self._sets.of_mask(mask, operand.type.shape) if mask else None
        return self._sets.intersection(found, own, operand.type.shape)


def _by_axes(op: Op, position: int, at: int, rows: Rows) -> Rows | None:
    """The same rows of an operand, if the op treats them apart."""
    cuts = []
    for cut in rows.cuts:
        found = op_cuts(op, len(op.operands) + at, cut, draws=True)
        if not (found and (own := found.operands[position])):
            return None
        if op.operator is not primitives.custom:
            assume_cuts(op, found)
        cuts.append(own)
    return rows._replace(cuts=tuple(cuts))


def _read_by(op: Op) -> list[Value]:
    """The operands whose contents matter, or whose gradient does."""
    return op.operands if op.operator.mark else op.data_operands


def _after_products(forward: Program) -> set[Value]:
    """The values whose rows matter: those that a candidate's result or gradient passes."""
    found: set[Value] = set()
    for op in forward.ops:
        if _is_worth_marking(op) or not found.isdisjoint(_read_by(op)):
            found.update(op.defined)
    return found
