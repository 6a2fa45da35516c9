"""Axes of products, and of linear algebra on batches of matrices."""

from __future__ import annotations

from lowtide.ir import Op, Value
from lowtide.ir.facts import SUM
from lowtide.split.axes import (
    Axes,
    Labels,
    axis_fact,
    broadcast,
    dims,
    leading,
    rank,
    without,
)


@axis_fact("mm bmm addmm baddbmm")
def _product(op: Op) -> Axes:
    *addend, left, _ = op.operands
    batch = ("batch",) * (rank(left) - 2)
    result, inner = (*batch, "row", "column"), None if addend else "inner"
    added = [broadcast(value, op.defined[0].type.shape, result) for value in addend]
    return Axes([*added, (*batch, "row", inner), (*batch, inner, "column")], [result], SUM)


@axis_fact("mv addmv dot vdot")
def _vector_product(op: Op) -> Axes:
    *addend, left, _ = op.operands
    result, inner = ("row",) * (rank(left) - 1), None if addend else "inner"
    added = [broadcast(value, op.defined[0].type.shape, result) for value in addend]
    return Axes([*added, (*result, inner), (inner,)], [result], SUM)


@axis_fact("addr addbmm")
def _added_to_a_matrix(op: Op) -> Axes:
    labels = ("row", "column")
    is_outer = rank(op.operands[1]) == 1
    factors = [("row",), ("column",)] if is_outer else [(None, "row", None), (None, None, "column")]
    return Axes([broadcast(op.operands[0], op.defined[0].type.shape, labels), *factors], [labels])


@axis_fact("linalg_cross")
def _cross(op: Op) -> Axes:
    shape = op.defined[0].type.shape
    labels = without(len(shape), dims(op, "dim", len(shape)))
    return Axes([broadcast(value, shape, labels) for value in op.operands], [labels])


@axis_fact("_cdist_forward")
def _distances(op: Op) -> Axes:
    batch = op.defined[0].type.shape[:-2]
    first, second = (_in_batch(value, 2, batch)[:-2] for value in op.operands)
    result = (*range(len(batch)), "row", "column")
    return Axes([(*first, "row", None), (*second, "column", None)], [result])


def _in_batch(value: Value, own: int, batch: tuple[int, ...]) -> Labels:
    """The labels of an operand whose axes before its last `own` are broadcast to `batch`."""
    outer = Value(value.type._replace(shape=value.type.shape[: rank(value) - own]))
    return (*broadcast(outer, batch, tuple(range(len(batch)))), *[None] * own)


def _results(op: Op, batch: tuple[int, ...]) -> list[Labels]:
    """A result that was not asked for is an empty vector."""
    return [leading(v, len(batch) * (v.type.shape[: len(batch)] == batch)) for v in op.defined]


@axis_fact(
    "_linalg_det _linalg_slogdet _linalg_eigh linalg_eig _linalg_svd linalg_qr linalg_inv_ex "
    "linalg_cholesky_ex cholesky_inverse linalg_lu linalg_lu_factor_ex linalg_matrix_exp"
)
def _matrix_by_matrix(op: Op) -> Axes:
    batch = op.operands[0].type.shape[:-2]
    return Axes([_in_batch(op.operands[0], 2, batch)], _results(op, batch))


_OWN_AXES = {"tau": 1, "pivots": 1, "LU_pivots": 1, "atol": 0, "rtol": 0}


@axis_fact(
    "_linalg_solve_ex linalg_solve_triangular linalg_lu_solve cholesky_solve triangular_solve "
    "lu_unpack linalg_householder_product ormqr linalg_pinv.atol_rtol_tensor"
)
def _matrices_with_others(op: Op) -> Axes | None:
    """The operands must have one batch: a kernel may take a broadcast matrix for some vectors."""
    own = _OWN_AXES | {"input2": 1 if op.operator.name == "aten.ormqr" else 2}
    batch = op.operands[0].type.shape[:-2]
    slots = [slot for slot, arg in op.args.items() if type(arg) is Value]
    labels = [_in_batch(op.args[slot], own.get(slot, 2), batch) for slot in slots]
    for slot in slots:
        shape = op.args[slot].type.shape
        if shape and (len(shape) - own.get(slot, 2), shape[: len(batch)]) != (len(batch), batch):
            return None
    return Axes(labels, _results(op, batch))
