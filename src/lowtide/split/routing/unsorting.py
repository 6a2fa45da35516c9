"""Rewrites the ops between a sort of tokens and its undoing into ops on the unsorted tokens."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lowtide.autodiff.templates import registered_rules
from lowtide.ir import Builder, Op, Program, Value
from lowtide.ir.provenance import product
from lowtide.passes.cleanup import filled_with
from lowtide.passes.rewrite import keeping_stop, rewrite
from lowtide.split.gaps import watched_in
from lowtide.split.pieces import reshape
from lowtide.split.routing.numbers import (
    are_ends,
    are_experts,
    keeps_numbers,
    name_of,
    repetition,
    source_of,
)
from lowtide.split.routing.rows import is_by_rows_of_a_bank, reordered, routed_product, row_cuts

_GATHERS = ("index", "index_select", "gather")
_SCATTERS = ("index_put", "index_copy", "scatter", "index_add", "scatter_add")


class _Sorted(NamedTuple):
    """A value whose rows are those of `plain`, in the order that `sort` has found."""

    sort: Op
    plain: Value


def unsort(program: Program) -> Program:
    """The program with a `routed_product` for each grouped one between a sort and its undoing."""
    products = [*filter(is_by_rows_of_a_bank, program.ops)]
    refused = set[Value]()
    while products:
        unsorter = _Unsorter(refused)
        result = rewrite(program, unsorter.replacement).pruned()
        # A sort must be seen through entirely, or its products would be computed twice.
        needed = {value for op in result.ops for value in op.defined}
        failed = {sort for sort, made in unsorter.products.items() if not made or made & needed}
        failed |= unsorter.orders_of(watched_in(program))
        if failed == unsorter.products.keys():
            break
        if not failed:
            return result
        refused |= failed
    return program


class _Unsorter:
    """Adds beside each op on sorted rows its twin on plain ones. Undoing the sort takes that."""

    def __init__(self, refused: set[Value]) -> None:
        self._refused = refused
        self.products: dict[Value, set[Value]] = {}
        """For the order that each sort finds, the results of its grouped products."""
        self._sorted: dict[Value, _Sorted] = {}
        self._inverses: dict[Value, Op] = {}
        """The permutations that undo a sort."""
        self._producers: dict[Value, Op] = {}
        self._builder, self._indexed = Builder(), 0

    def orders_of(self, values: Iterable[Value]) -> set[Value]:
        """Those that these values are sorted by."""
        return {self._sorted[value].sort.defined[1] for value in values if value in self._sorted}

    def _producer(self, value: Value) -> Op | None:
        for op in self._builder.ops[self._indexed :]:
            self._producers.update(dict.fromkeys(op.defined, op))
        self._indexed = len(self._builder.ops)
        return self._producers.get(value)

    def replacement(self, builder: Builder, op: Op) -> Sequence[Value] | None:
        self._builder, name = builder, name_of(op)
        if op.operator in registered_rules:
            return None
        if name == "sort":
            self._sort(op)
            return None
        if self._sorted.keys().isdisjoint(op.operands):
            return None
        if name in _GATHERS + _SCATTERS and (index := self._row_index(op)):
            undone = self._gathered(op, index) if name in _GATHERS else self._scattered(op, index)
            if undone:
                return [keeping_stop(builder, op.defined[0], undone)]
        if is_by_rows_of_a_bank(op):
            self._product(op)
        elif op.defined and op.defined[0] not in self._sorted:
            self._by_rows(op)
        return None

    def _note(self, value: Value, sort: Op, plain: Value) -> None:
        self._sorted[value] = _Sorted(sort, keeping_stop(self._builder, value, plain))

    def _sort(self, op: Op) -> None:
        (keys,), (ordered, order) = op.operands, op.defined
        if len(keys.type.shape) != 1 or keys.type.is_inexact or op.arg("descending"):
            return
        if sort := self._order_in(keys):
            self._inverses[order] = sort
        elif order not in self._refused and keys.type.numel > 1:
            kind, call = order.type, self._builder.call
            numbers = call("aten.arange", product(kind.numel), dtype=kind.dtype, device=kind.device)
            self._note(ordered, op, keys)
            self._note(order, op, numbers)
            self.products[order] = set()

    def _order_in(self, value: Value) -> Op | None:
        """The sort, if `value` is the order that one has found."""
        found = self._sorted.get(value)
        return found.sort if found and self._counts(found.plain) else None

    def _counts(self, value: Value) -> bool:
        return repetition(value, self._producer) == (1, value.type.numel, 1)

    def _plain(self, value: Value, sort: Op) -> Value | None:
        if found := self._sorted.get(value):
            return found.plain if found.sort is sort else None
        return value if self._is_uniform(value) else None

    def _is_uniform(self, value: Value) -> bool:
        op = self._producer(source_of(value, self._producer))
        return op is not None and (filled_with(op) is not None or op.operator.leaves_unset)

    def _by_rows(self, op: Op) -> None:
        at, sort = next(
            (i, self._sorted[v].sort) for i, v in enumerate(op.operands) if v in self._sorted
        )
        if not (cuts := row_cuts(op, at)):
            return
        plain = {v: self._plain(v, sort) for v, cut in zip(op.operands, cuts.operands) if cut}
        if all(plain.values()):
            twins = reordered(self._builder, op, cuts, lambda value: plain[value] or value)
            self._sorted.update({old: _Sorted(sort, new) for old, new in zip(op.defined, twins)})

    def _product(self, op: Op) -> None:
        rows, bank, _ = op.operands
        if not (found := self._sorted.get(rows)) or not rows.type.is_contiguous:
            return
        (keys,), (_, order) = found.sort.operands, found.sort.defined
        source = source_of(keys, self._producer)
        copies = [
            v for v, s in self._sorted.items() if s.sort is found.sort and self._is(s, source)
        ]
        if are_experts(keys, op, self._producer) and any(
            are_ends(op, {source, *copies}, copy, self._producer) for copy in copies
        ):
            plain = self._builder.call(routed_product, found.plain, bank, keys)
            self._note(op.defined[0], found.sort, plain)
            self.products[order].add(op.defined[0])

    def _is(self, found: _Sorted, source: Value) -> bool:
        return source_of(found.plain, self._producer) is source

    def _row_index(self, op: Op) -> Value | None:
        """The indices, if the op gathers or scatters whole rows. They may have any shape."""
        if "indices" in op.args:
            first, *others = op.args["indices"]
            is_numbers = first and first.type.dtype.itemsize >= 4
            return first if is_numbers and not any(others) else None
        index, shape = op.args["index"], op.operands[0].type.shape
        if not shape or op.args["dim"] % len(shape):
            return None
        if name_of(op).startswith("index") or len(shape) == 1:
            return index
        maker = self._producer(index)
        if not maker or name_of(maker) != "expand" or index.type.shape[1:] != shape[1:]:
            return None
        column = maker.operands[0].type
        is_column = len(column.shape) == len(shape) and column.numel == column.shape[0]
        return maker.operands[0] if is_column and column.numel == index.type.shape[0] else None

    def _gathered(self, op: Op, index: Value) -> Value | None:
        """The result, if it undoes a sort. If it sorts, its twin only repeats the rows."""
        builder, rows, (result,) = self._builder, op.operands[0], op.defined
        if found := self._sorted.get(rows):
            is_inverse = self._inverses.get(self._before_copies(index)) is found.sort
            return reshape(builder, found.plain, result.type.shape) if is_inverse else None
        if not (found := self._sorted.get(index)) or index.type.numel != index.type.shape[0]:
            return None
        outer, count, inner = repetition(found.plain, self._producer) or (0, 0, 0)
        if count and count == rows.type.shape[0]:
            if outer * inner > 1:
                rest = rows.type.shape[1:]
                rows = reshape(builder, rows, (1, count, 1, *rest))
                rows = builder.call("aten.expand", rows, (outer, count, inner, *rest))
            self._note(result, found.sort, reshape(builder, rows, result.type.shape))
        return None

    def _before_copies(self, value: Value) -> Value:
        while value not in self._inverses and (op := self._producer(value)) and keeps_numbers(op):
            value = op.operands[0]
        return value

    def _scattered(self, op: Op, index: Value) -> Value | None:
        """The result, if it puts sorted rows back, or adds those of each token."""
        builder, target, terms = self._builder, op.operands[0], op.operands[-1]
        if not (found := self._sorted.get(index)) or len(op.operands) != 3 or op.args.get("reduce"):
            return None
        outer, count, inner = repetition(found.plain, self._producer) or (0, 0, 0)
        rest, adds = target.type.shape[1:], "add" in name_of(op) or op.args.get("accumulate")
        if count != target.type.shape[0] or terms.type.shape != (index.type.numel, *rest):
            return None
        is_permutation = outer == inner == 1
        if not (plain := self._plain(terms, found.sort)):
            if is_permutation and not (adds or rest) and self._counts(terms):
                self._inverses[op.defined[0]] = found.sort
            return None
        if plain.type.dtype != target.type.dtype or op.args.get("alpha", 1) != 1:
            return None
        if not adds:
            gets_zeros = target.differentiable and not self._is_uniform(target)  # As its gradient.
            return plain if is_permutation and not gets_zeros else None
        apart = reshape(builder, plain, (outer, count, inner, *rest))
        sums = builder.call("aten.sum.dim_IntList", apart, (0, 2), dtype=target.type.dtype)
        return builder.call("aten.add.Tensor", target, sums)
