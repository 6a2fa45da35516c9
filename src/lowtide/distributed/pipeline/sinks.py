"""Adds each term of a weight's gradient into a total that all micro-batches share.

These kernels write to an input. That is safe because nothing reads a total before the step ends,
and because their empty results are kept, so that each runs exactly once.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from lowtide.ir import Builder, Op, Program, TensorType, Value, defined_at, operator
from lowtide.ir.operators import Work
from lowtide.ir.registry import primitive
from lowtide.split import sums


def _receipt(total: Value, **_: Any) -> tuple[TensorType]:
    return (TensorType.contiguous([0], total.type.dtype, total.type.device),)


@primitive(accumulates="total", result_types=_receipt, work=Work.STREAM)
def sink(total: Tensor, term: Tensor) -> Tensor:
    return total.add_(term).new_empty(0)


@primitive(accumulates="total", result_types=_receipt, work=Work.MATMUL)
def sink_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return total.addmm_(left, right).new_empty(0)


@primitive(accumulates="total", result_types=_receipt, work=Work.MATMUL)
def sink_narrow_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return sums.add_narrow_product.kernel(total, left, right).new_empty(0)


@primitive(accumulates="total", result_types=_receipt)
def sink_rows(total: Tensor, grad: Tensor, indices: Tensor, padding: int) -> Tensor:
    return sums.add_rows.kernel(total, grad, indices, padding).new_empty(0)


def into_totals(program: Program, totals: Mapping[int, Value], earliest: int) -> Program:
    """Add the outputs at these positions into these inputs, by ops after the `earliest`.

    The other outputs stay, and the receipts follow them.
    """
    readers = Counter([*program.outputs, *(value for op in program.ops for value in op.operands)])
    position = defined_at(program.ops)

    def sole_producer(value: Value) -> Op | None:
        return program.ops[position[value]] if value in position and readers[value] == 1 else None

    def terms(gradient: Value) -> Iterator[tuple[Value, bool]]:
        """Each with whether it is transposed."""
        pending = [(gradient, False)]
        while pending:
            value, is_transposed = pending.pop()
            op = sole_producer(value)
            if op and op.operator is operator("aten.t"):
                pending.append((op.operands[0], not is_transposed))
            elif op and _is_sum_or_widening(op):
                pending += [(operand, is_transposed) for operand in op.operands]
            else:
                yield value, is_transposed

    due = defaultdict(list)
    for index, total in totals.items():
        for term, is_transposed in terms(program.outputs[index]):
            due[max(position.get(term, 0), earliest)].append((total, term, is_transposed))
    builder, receipts = Builder(), []
    for at, op in enumerate(program.ops):
        builder.ops.append(op)
        builder.follow(op)
        for total, term, is_transposed in due.get(at, ()):
            receipts.append(_add(builder, total, term, is_transposed, sole_producer(term)))
    others = [value for index, value in enumerate(program.outputs) if index not in totals]
    return replace(program, ops=builder.ops, outputs=(*others, *receipts)).pruned()


def _is_sum_or_widening(op: Op) -> bool:
    result = op.defined[0].type
    is_alike = all(
        (v.type.shape, v.type.device) == (result.shape, result.device) for v in op.operands
    )
    if op.operator is operator("aten._to_copy"):
        source = op.operands[0].type.dtype
        return is_alike and source.is_floating_point and source.itemsize < result.dtype.itemsize
    is_sum = op.operator is operator("aten.add.Tensor") and op.arg("alpha") == 1
    return is_sum and is_alike and len(op.operands) == 2


def _add(builder: Builder, total: Value, term: Value, is_transposed: bool, op: Op | None) -> Value:
    if op and op.operator is operator("aten.mm"):
        factors = [builder.call("aten.t", value) for value in op.operands[::-1] if is_transposed]
        kernel = sink_product if total.type.dtype == term.type.dtype else sink_narrow_product
        return builder.call(kernel, total, *(factors or op.operands))
    if is_transposed:
        return builder.call(sink, total, builder.call("aten.t", term))
    is_lookup = op and op.operator is operator("aten.embedding_dense_backward")
    if op and is_lookup and not op.args["scale_grad_by_freq"]:
        return builder.call(sink_rows, total, *op.operands, op.args["padding_idx"])
    return builder.call(sink, total, term)
