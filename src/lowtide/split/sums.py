"""Gradient accumulation: adds each piece's share of a weight's gradient straight into the total.

For slices and tiles the program allocates the total. Micro-batches are separate runs, so theirs is
an input. The kernel that computes a term also adds it, so the term is never allocated.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from lowtide.ir.operators import Work
from lowtide.ir.registry import primitive
from lowtide.passes.rewrite import rewrite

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
    """A variant of `adder` for a total that is an input. It returns an empty tensor, the receipt.

    Nothing reads a total before the step ends. Receipts are kept, so no sink is dropped or rerun.
    """

    @wraps(adder)
    def kernel(*args: Any, **kwargs: Any) -> Tensor:
        return adder(*args, **kwargs).new_empty(0)

    def receipt(total: Value, **_: Any) -> tuple[TensorType]:
        return (TensorType.contiguous([0], total.type.dtype, total.type.device),)

    kernel.__name__ = name
    return primitive(accumulates="total", result_types=receipt, work=work)(kernel)


sink = _sink(lambda total, term: total.add_(term), "sink", Work.STREAM)
_SINKS = {
    adder: _sink(adder.kernel, adder.kernel.__name__.replace("add", "sink"), adder.work)
    for adder in (add_product, add_narrow_product, add_rows)
}


class _Term(NamedTuple):
    """One term of a gradient's sum, with transposes stripped off."""

    value: Value
    is_transposed: bool
    producer: Op | None
    """The op that makes the value, if nothing else reads it."""

    @staticmethod
    def of(value: Value, is_transposed: bool, sole: Callable[[Value], Op | None]) -> _Term:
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
    uses, producers = program.use_counts(), dict[Value, Op]()

    def accumulate(builder: Builder, op: Op) -> Sequence[Value] | None:
        producers.update((value, op) for value in op.defined if uses[value] == 1)
        if not _is_sum(op):
            return None
        (total, term), (result,) = op.operands, op.defined
        if (
            total.type.packed() != result.type.packed()
            or not total.type.is_dense
            or total.type.conj
        ):
            return None
        if not (found := _Term.of(term, False, producers.get).adder(builder, total)):
            return None
        return [builder.with_strides(builder.call(found[0], total, *found[1]), result.type.strides)]

    return rewrite(program, accumulate).pruned()


def into_totals(program: Program, totals: Mapping[int, Value], earliest: int) -> Program:
    """Add the outputs that `totals` indexes into their totals, no sooner than op `earliest`.

    The result returns the other outputs, and then the sinks' receipts.
    """
    uses, position = program.use_counts(), defined_at(program.ops)
    producers = {value: op for value, op in program.producers().items() if uses[value] == 1}

    def terms(gradient: Value) -> Iterator[_Term]:
        pending = [(gradient, False)]
        while pending:
            term = _Term.of(*pending.pop(), producers.get)
            if (op := term.producer) and (_is_sum(op) or _is_widening(op)):
                pending += [(operand, term.is_transposed) for operand in op.operands]
            else:
                yield term

    def add(total: Value, term: _Term) -> Value:
        if found := term.adder(builder, total):
            return builder.call(_SINKS[found[0]], total, *found[1])
        addend = builder.call("aten.t", term.value) if term.is_transposed else term.value
        return builder.call(sink, total, addend)

    due = defaultdict(list)
    for index, total in totals.items():
        for term in terms(program.outputs[index]):
            due[max(position.get(term.value, 0), earliest)].append((total, term))
    builder, receipts = Builder(), list[Value]()
    for at, op in enumerate(program.ops):
        builder.ops.append(op)
        builder.follow(op)
        receipts += [add(*pair) for pair in due.get(at, ())]
    others = [value for index, value in enumerate(program.outputs) if index not in totals]
    return replace(program, ops=builder.ops, outputs=(*others, *receipts)).pruned()


def _is_sum(op: Op) -> bool:
    is_addition = op.operator is operator("aten.add.Tensor") and op.arg("alpha") == 1
    return is_addition and len(op.operands) == 2 and _keeps_shape(op)


def _is_widening(op: Op) -> bool:
    if op.operator is not operator("aten._to_copy") or not _keeps_shape(op):
        return False
    source, result = op.operands[0].type.dtype, op.defined[0].type.dtype
    return source.is_floating_point and source.itemsize < result.itemsize


def _keeps_shape(op: Op) -> bool:
    return len({(v.type.shape, v.type.device) for v in (*op.operands, *op.defined)}) == 1
