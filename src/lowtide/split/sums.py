"""Adds each piece's share of a weight's gradient straight into the total."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lowtide.ir import Builder, Op, Program, Value, operator, values_in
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
    """No kernel adds a product into a wider dtype, so this goes a few rows at a time."""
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


def accumulate_in_place(program: Program) -> Program:
    readers = Counter(values_in(program.outputs))
    readers.update(value for op in program.ops for value in op.operands)
    producers: dict[Value, Op] = {}

    def fused(builder: Builder, total: Value, term: Value) -> Value | None:
        is_transposed = False
        while term in producers and readers[term] == 1:
            op = producers[term]
            if op.operator is operator("aten.t"):
                term, is_transposed = op.operands[0], not is_transposed
            elif op.operator is operator("aten.mm"):
                factors = [builder.call("aten.t", v) for v in op.operands[::-1] if is_transposed]
                is_wider = total.type.dtype != term.type.dtype
                kernel = add_narrow_product if is_wider else add_product
                return builder.call(kernel, total, *(factors or op.operands))
            elif op.operator is operator("aten.embedding_dense_backward") and not is_transposed:
                if op.args["scale_grad_by_freq"]:
                    return None
                return builder.call(add_rows, total, *op.operands, op.args["padding_idx"])
            else:
                break
        return None

    def accumulate(builder: Builder, op: Op) -> Sequence[Value] | None:
        producers.update(dict.fromkeys(op.defined, op))
        if op.operator is not operator("aten.add.Tensor") or len(op.operands) != 2:
            return None
        (total, term), (result,) = op.operands, op.defined
        is_alike = (
            total.type.packed() == result.type.packed() and term.type.shape == total.type.shape
        )
        if op.arg("alpha") != 1 or not (is_alike and total.type.is_dense) or total.type.conj:
            return None
        new = fused(builder, total, term)
        return [builder.with_strides(new, result.type.strides)] if new else None

    return rewrite(program, accumulate).pruned()
