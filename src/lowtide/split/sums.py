"""Gradient accumulation: adds each piece's share of a weight's gradient straight into the total.

The total is an input, such as an existing `.grad`, or the program allocates it. The kernel that
computes a term also adds it, so the term is never allocated.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any, NamedTuple

from torch import Tensor

from lowtide.ir import (
    Builder,
    Op,
    Operator,
    Program,
    TensorType,
    Value,
    defined_at,
    operator,
)
from lowtide.ir.in_place import rows_per_piece
from lowtide.ir.loops import Loop, loop
from lowtide.ir.operators import Work
from lowtide.ir.program import NEVER_AGAIN, in_dependency_order
from lowtide.ir.registry import primitive
from lowtide.passes.rewrite import Producer, rewrite_chains

_INTO_TOTAL: dict[str, Any] = {
    "writes": ("total",),
    "returned_slots": ("total",),
    "result_types": lambda total, **_: (total.type,),
}


@primitive(**_INTO_TOTAL, work=Work.MATMUL)
def add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return total.addmm_(left, right)


@primitive(**_INTO_TOTAL, work=Work.MATMUL)
def add_narrow_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Add a product into a total of a wider dtype. No kernel does that, so go by blocks of rows."""
    step = rows_per_piece(total)
    for rows, factor in zip(total.split(step), left.split(step)):
        rows.add_(factor @ right)
    return total


@primitive(**_INTO_TOTAL)
def add_rows(total: Tensor, grad: Tensor, indices: Tensor, padding: int) -> Tensor:
    """Adds the gradient of an embedding."""
    rows, indices = grad.reshape(-1, total.shape[1]).to(total.dtype), indices.flatten()
    if padding >= 0:
        rows = rows.masked_fill((indices == padding)[:, None], 0)
    return total.index_add_(0, indices, rows)


def _sink(adder: Callable[..., Tensor], name: str, work: Work) -> Operator:
    """A variant of `adder` that changes its total, and returns an empty tensor, the receipt.

    Whatever reads the total takes the receipts too, so no sink is dropped or comes late.
    """

    @wraps(adder)
    def kernel(*args: Any, **kwargs: Any) -> Tensor:
        return adder(*args, **kwargs).new_empty(0)

    def receipt(total: Value, **_: Any) -> tuple[TensorType]:
        return (TensorType.contiguous([0], total.type.dtype, total.type.device),)

    kernel.__name__ = name
    return primitive(accumulates="total", result_types=receipt, work=work)(kernel)


sink = _sink(lambda total, term: total.add_(term), "sink", Work.STREAM)
sink_copy = _sink(lambda total, term: total.copy_(term), "sink_copy", Work.STREAM)
_SINKS = {
    adder: _sink(adder.kernel, adder.kernel.__name__.replace("add", "sink"), adder.work)
    for adder in (add_product, add_narrow_product, add_rows)
}


@primitive(**_INTO_TOTAL, work=Work.NONE)
def settled(total: Tensor, receipts: Sequence[Tensor]) -> Tensor:
    """`total`, once all its terms are in."""
    return total


class _Term(NamedTuple):
    """One term of a gradient's sum, with transposes stripped off."""

    value: Value
    is_transposed: bool
    producer: Op | None
    """The op that makes the value, if nothing else reads it."""

    @staticmethod
    def of(value: Value, is_transposed: bool, sole: Producer) -> _Term:
        while (op := sole(value)) and op.operator is operator("aten.t"):
            value, is_transposed = op.operands[0], not is_transposed
        return _Term(value, is_transposed, op)

    def adder(self, builder: Builder, total: Value) -> tuple[Operator, Sequence[Any]] | None:
        """The kernel that computes this term and adds it to `total`, and its other arguments."""
        op = self.producer
        if op and op.operator is operator("aten.mm"):
            factors = [builder.call("aten.t", v) for v in op.operands[::-1] if self.is_transposed]
            is_wider = total.type.dtype != self.value.type.dtype
            return add_narrow_product if is_wider else add_product, factors or op.operands
        is_lookup = op and op.operator is operator("aten.embedding_dense_backward")
        if op and is_lookup and not (self.is_transposed or op.args["scale_grad_by_freq"]):
            return add_rows, (*op.operands, op.args["padding_idx"])
        return None


def accumulate_in_place(program: Program) -> Program:
    """Merge each addition into a running total with the kernel that makes its term."""
    return rewrite_chains(program, _accumulate)


def _accumulate(builder: Builder, op: Op, sole: Producer) -> Sequence[Value] | None:
    if not is_sum(op):
        return None
    (total, term), (result,) = op.operands, op.defined
    if total.type.packed() != result.type.packed() or not total.type.is_dense or total.type.conj:
        return None
    if not (found := _Term.of(term, False, sole).adder(builder, total)):
        return None
    return [builder.with_strides(builder.call(found[0], total, *found[1]), result.type.strides)]


def into_totals(program: Program, totals: Mapping[int, Value], earliest: int = 0) -> Program:
    """Add the outputs that `totals` indexes into their totals, no sooner than op `earliest`.

    The result returns the other outputs, and then the sinks' receipts.
    """
    return _outputs_sunk(program, {at: _Target(total) for at, total in totals.items()}, earliest)


def sum_loops_in_place(program: Program) -> Program:
    """Give each sum with a term from a backward's loop one total, which all its terms go into."""
    if not (sums := _sums_of_loops(program)):
        return program
    sinks, zeros, totals = _Sinks(program), Builder(), dict[Value, Value]()
    for value, op in sums.items():
        zeros.origin, zeros.scope = op.origin, op.scope._replace(region=NEVER_AGAIN)
        totals[value] = zeros.with_strides(zeros.full(value.type, 0), value.type.strides)
        sinks.plan(_Term(value, False, op), totals[value])
    builder = Builder()
    for op in program.ops:
        sinks.append(builder, op)
        for value in filter(sums.__contains__, op.defined):
            builder.scope = op.scope._replace(region=NEVER_AGAIN)
            args = {"total": totals[value], "receipts": tuple(sinks.receipts[totals[value]])}
            builder.define(settled, args, (value,))
    ops = [op for op in builder.ops if not (is_sum(op) and op.defined[0] in sums)]
    return program.with_ops(in_dependency_order(ops + zeros.ops)).pruned()


def _sums_of_loops(program: Program) -> dict[Value, Op]:
    """The whole sums that the backward's loops give terms of, each with its last op."""
    backward = [op for op in program.ops if op.operator is loop and op.scope.region == NEVER_AGAIN]
    if not backward:
        return {}
    uses, sums = program.use_counts(), {}
    readers = {value: op for op in program.ops for value in op.operands if uses[value] == 1}
    for op in backward:
        for value in (v for v, axis in zip(op.defined, op.args["joins"]) if axis is None):
            last = op
            while (reader := readers.get(value)) and is_sum(reader):
                value, last = reader.defined[0], reader
            sums[value] = last
    return sums


class _Target(NamedTuple):
    total: Value
    is_transposed: bool = False


def _outputs_sunk(program: Program, targets: Mapping[int, _Target], earliest: int = 0) -> Program:
    sinks, builder = _Sinks(program, earliest), Builder()
    for at, (total, is_transposed) in targets.items():
        sinks.plan(_Term.of(program.outputs[at], is_transposed, sinks.sole), total)
    for op in program.ops:
        sinks.append(builder, op)
    others = [value for at, value in enumerate(program.outputs) if at not in targets]
    receipts = dict.fromkeys(each for own in sinks.receipts.values() for each in own)
    return replace(program, ops=builder.ops, outputs=(*others, *receipts)).pruned()


class _Sinks:
    """Copies a program's ops, and adds each term of some sums into a total as soon as it exists."""

    def __init__(self, program: Program, earliest: int = 0) -> None:
        uses, self._ops, self._earliest = program.use_counts(), program.ops, earliest
        self._position = defined_at(program.ops)
        self.sole = {v: op for v, op in program.producers().items() if uses[v] == 1}.get
        self._due: dict[Op, list[tuple[_Term, Value]]] = defaultdict(list)
        self._inside: dict[Op, dict[int, _Target]] = defaultdict(dict)
        self.receipts: dict[Value, list[Value]] = defaultdict(list)

    def plan(self, whole: _Term, total: Value) -> None:
        pending = [whole]
        while pending:
            value, is_transposed, op = term = pending.pop()
            if op and (is_sum(op) or self._is_needless_cast(op, total)):
                pending += [_Term.of(each, is_transposed, self.sole) for each in op.operands]
            elif op and op.operator is loop and op.args["joins"][op.defined.index(value)] is None:
                self._inside[op][op.defined.index(value)] = _Target(total, is_transposed)
            elif not (op and op.operator is operator("aten.full") and op.args["fill_value"] == 0):
                at = max(self._position.get(value, 0), self._earliest)
                self._due[self._ops[at]].append((term, total))

    def _is_needless_cast(self, op: Op, total: Value) -> bool:
        """Whether `op` widens a term, or rounds a sum of terms that are as wide as `total`."""
        if op.operator is not operator("aten._to_copy") or not _keeps_shape(op):
            return False
        source, result = op.operands[0].type.dtype, op.defined[0].type.dtype
        if not (source.is_floating_point and result.is_floating_point):
            return False
        maker = self.sole(op.operands[0])
        is_total = maker is not None and (maker.operator is loop or is_sum(maker))
        return source.itemsize < result.itemsize or (is_total and source == total.type.dtype)

    def append(self, builder: Builder, op: Op) -> None:
        builder.follow(op)
        builder.ops.append(self._sinking(op) if op in self._inside else op)
        for term, total in self._due.get(op, ()):
            self._add(builder, term, total)

    def _add(self, builder: Builder, term: _Term, total: Value) -> None:
        if found := term.adder(builder, total):
            receipt = builder.call(_SINKS[found[0]], total, *found[1])
        else:
            addend = builder.call("aten.t", term.value) if term.is_transposed else term.value
            receipt = builder.call(sink, total, addend)
        self.receipts[total].append(receipt)

    def _sinking(self, op: Op) -> Op:
        """The loop `op`, with a body that adds some of its outputs into totals."""
        old, targets = Loop(**op.args), self._inside[op]
        totals = tuple(dict.fromkeys(total for total, _ in targets.values()))
        body = _outputs_sunk(replace(old.body, inputs=old.body.inputs + totals), targets)
        left = [at for at in range(len(old.joins)) if at not in targets]
        joins = tuple(old.joins[at] for at in left)
        new = old._replace(totals=old.totals + totals, joins=joins, body=body)
        for total in totals:
            self.receipts[total].append(op.defined[-1])
        return op.replace(
            loop, new._asdict(), (tuple(op.defined[at] for at in left), op.results[1])
        )


def is_sum(op: Op) -> bool:
    is_addition = op.operator is operator("aten.add.Tensor") and op.arg("alpha") == 1
    return is_addition and len(op.operands) == 2 and _keeps_shape(op)


def _keeps_shape(op: Op) -> bool:
    return len({(v.type.shape, v.type.device) for v in (*op.operands, *op.defined)}) == 1
