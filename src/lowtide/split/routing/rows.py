"""Ops that treat rows apart, and so give the same rows in any order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from lowtide.autodiff.templates import registered_rules
from lowtide.ir import Builder, Op, TensorType, Value, operator, primitives
from lowtide.ir.operators import Work
from lowtide.ir.registry import primitive
from lowtide.ir.ssa import map_values
from lowtide.split.analysis import Cut, OpCuts, assume_cuts, op_cuts
from lowtide.split.axes import Axes, axis_fact

GROUPED = operator("aten._grouped_mm")


def _product_type(self: Any, mat2: Any, **_: Any) -> tuple[TensorType]:
    shape = self.type.shape[0], mat2.type.shape[2]
    return (TensorType.contiguous(shape, self.type.dtype, self.type.device),)


@primitive(result_types=_product_type, work=Work.GROUPED_MATMUL)
def routed_product(self: Tensor, mat2: Tensor, keys: Tensor) -> Tensor:
    """Each row times the matrix that its key picks. `resort` replaces it."""
    primitives.has_no_kernel()


@axis_fact("", routed_product)
def _by_rows(op: Op) -> Axes:
    return Axes([("row", None), (None, None, None), ("row",)], [("row", None)])


def is_by_rows_of_a_bank(op: Op) -> bool:
    """Whether it is a plain grouped product of consecutive rows with one matrix for each group."""
    if op.operator is not GROUPED or op.operator in registered_rules:
        return False
    ranks = [len(value.type.shape) for value in op.operands]
    return ranks == [2, 3, 1] and op.arg("out_dtype") is None


def transposes_matrices(op: Op) -> bool:
    """Whether it swaps the last two axes."""
    if op.operator.name != "aten.transpose.int":
        return op.operator.name == "aten.t"
    rank = len(op.defined[0].type.shape)
    return rank > 1 and {op.args["dim0"] % rank, op.args["dim1"] % rank} == {rank - 2, rank - 1}


def row_cuts(op: Op, position: int) -> OpCuts | None:
    """The op's cuts, if each row of its results follows from that row of the operand."""
    shape = op.operands[position].type.shape
    if not shape or op.operator in registered_rules or op.operator.effect or not op.defined:
        return None
    cuts = op_cuts(op, position, rows := Cut(0, 1, shape[0]))
    if not cuts or not all(cuts.results):
        return None
    pairs = zip((*op.operands, *op.defined), (*cuts.operands, *cuts.results))
    is_by_rows = all(cut == rows and v.type.shape[0] == rows.units for v, cut in pairs if cut)
    return cuts if is_by_rows else None


def reordered(
    builder: Builder, op: Op, cuts: OpCuts, other_order: Callable[[Value], Value]
) -> Sequence[Value]:
    """Append `op` on its rows in another order, which keeps their types."""
    assume_cuts(op, cuts)
    operands = iter([other_order(v) if cut else v for v, cut in zip(op.operands, cuts.operands)])
    builder.follow(op)
    args = {slot: map_values(lambda _: next(operands), arg) for slot, arg in op.args.items()}
    results = map_values(lambda v: Value(v.type, stop_gradient=v.stop_gradient), op.results)
    return builder.define(op.operator, args, results).defined
