"""Turns each `routed_product` into a grouped product of sorted rows."""

from __future__ import annotations

from collections.abc import Sequence

from lowtide.ir import Builder, Op, Program, Value
from lowtide.ir.provenance import product
from lowtide.passes.rewrite import keeping_stop, rewrite
from lowtide.split.analysis import OpCuts
from lowtide.split.gaps import watched_in
from lowtide.split.routing.rows import GROUPED, reordered, routed_product, row_cuts


def resort(program: Program) -> Program:
    """Products with the same keys share a sort, and the rows stay sorted from one to the next."""
    all_keys = {op.args["keys"] for op in program.ops if op.operator is routed_product}
    if not all_keys:
        return program
    sorts = {keys: _Sort() for keys in all_keys}
    watched, follows = watched_in(program), dict(sorts)
    """For each value that is best computed on sorted rows, their sort."""

    def replacement(builder: Builder, op: Op) -> Sequence[Value] | None:
        if op.operator is routed_product:
            own = sorts[op.args["keys"]]
            result = own.product(builder, op)
            if op.defined[0] in watched:  # Its gradient must not pass by on the sorted rows.
                return [builder.call("aten.alias", result)]
            follows[result] = own
            return [result]
        if not watched.isdisjoint(op.defined):
            return None
        for at, value in enumerate(op.operands):
            if (sort := follows.get(value)) and sort.takes(op) and (cuts := row_cuts(op, at)):
                sort.by_rows.update(dict.fromkeys(op.defined, (op, cuts)))
                follows.update((v, sort) for v in op.defined if v not in sorts)
                break
        return None

    return rewrite(program, replacement).pruned()


class _Sort:
    """One sort of rows by their keys, whose ops are added as they are needed."""

    def __init__(self) -> None:
        self._order: Value | None = None
        self._piece: int | None = None
        self._sorted: dict[Value, Value] = {}
        self.by_rows: dict[Value, tuple[Op, OpCuts]] = {}
        """The ops that follow from the keys or from a product, row by row."""

    def takes(self, op: Op) -> bool:
        """Whether the op is in the same piece of the split as the products so far."""
        return self._piece in (None, op.scope.piece)

    def product(self, builder: Builder, op: Op) -> Value:
        rows, bank, keys = op.operands
        if self._piece != op.scope.piece:
            ordered, self._order = builder.call("aten.sort", keys)
            self._sorted, self._piece = {keys: keeping_stop(builder, keys, ordered)}, op.scope.piece
        rows = self._rows(builder, rows, op)
        builder.follow(op)
        kind, (old,) = keys.type, op.defined
        experts = builder.call(
            "aten.arange", product(bank.type.shape[0]), dtype=kind.dtype, device=kind.device
        )
        ordered = builder.with_strides(self._sorted[keys], (1,))
        ends = builder.call(
            "aten.searchsorted.Tensor", ordered, experts, out_int32=True, right=True
        )
        rows = builder.with_strides(rows, rows.type.packed().strides)
        result = keeping_stop(builder, old, builder.call(GROUPED, rows, bank, ends))
        plain = builder.call("aten.index_copy_", builder.blank(old.type), 0, self._order, result)
        plain.stop_gradient = old.stop_gradient
        self._sorted[plain] = result
        return plain

    def _rows(self, builder: Builder, value: Value, user: Op) -> Value:
        """The rows of `value`, sorted."""
        if value in self._sorted:
            return self._sorted[value]
        op, cuts = self.by_rows.get(value, (None, None))
        if op and cuts and op.scope.piece == self._piece:
            twins = reordered(builder, op, cuts, lambda operand: self._rows(builder, operand, op))
            self._sorted.update(zip(op.defined, twins))
        else:
            builder.follow(user)
            picked = builder.call("aten.index_select", value, 0, self._order)
            self._sorted[value] = _with_type_of(builder, value, picked)
        return self._sorted[value]


def _with_type_of(builder: Builder, old: Value, new: Value) -> Value:
    """Axes that are broadcast in `old` become so again."""
    for axis, (n, step) in enumerate(zip(old.type.shape, old.type.strides)):
        new = builder.call("aten.slice.Tensor", new, axis, 0, 1) if n > 1 and not step else new
    if new.type.shape != old.type.shape:
        return builder.call("aten.expand", new, old.type.shape)
    return keeping_stop(builder, old, new)
