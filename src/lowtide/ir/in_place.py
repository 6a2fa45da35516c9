"""Turns an op into an in-place one, whose result reuses an operand's memory."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lowtide.ir.operators import RNG, Operator
from lowtide.ir.registry import operator as named
from lowtide.ir.registry import writing_variant
from lowtide.ir.ssa import Op, Value
from lowtide.ir.types import TensorType
from lowtide.target import piece_bytes

_COPIES = ("aten._to_copy", "aten.clone", "lowtide.restride")
_FILL_THEIR_OUT = ("aten.mm", "aten.addmm", "aten.bmm", "aten.cat")


def rows_per_piece(matrix: Tensor | TensorType) -> int:
    row_bytes = max(matrix.shape[-1] * matrix.dtype.itemsize, 1)
    return max(piece_bytes(matrix.device) // row_bytes, torch.get_num_threads())


def piece_workspace(op: Op) -> int:
    """The most workspace, in bytes, that `op` needs to work a few rows at a time."""
    pieces = op.operator.pieces or bool(op.operator.rowwise and overwritable_slots(op))
    if not pieces:
        return 0
    kind = op.defined[0].type
    return pieces * min(rows_per_piece(kind) * kind.shape[-1], kind.numel) * kind.dtype.itemsize


def overwritable_slots(op: Op) -> list[str]:
    """The slots whose operand the op could overwrite with its result."""
    operator = op.operator
    if operator.writes:
        unread = operator.shape_slots(op.args)
        written = operator.written_slots(op.args)
        return [slot for slot in written if type(op.args[slot]) is Value and slot not in unread]
    if not (operator.single_pass or operator.rowwise) or RNG in op.args:
        return []
    (result,) = op.defined
    if result.type.dtype.is_complex:  # These kernels round differently in place.
        return []
    alike = [
        slot for slot, arg in op.args.items() if type(arg) is Value and arg.type == result.type
    ]
    if operator.single_pass:
        return [slot for slot in alike if writing_variant(operator, slot)]
    kind = result.type
    is_large = kind.nbytes > 2 * piece_bytes(kind.device)
    along_rows = is_large and op.args["dim"] in (-1, len(kind.shape) - 1) and kind.is_contiguous
    return alike if along_rows and alike == list(operator.rowwise) else []


def overwriting(op: Op, slot: str) -> Op:
    """The variant of `op` that writes its result into the operand in `slot`."""
    if op.operator.writes:
        return op
    if op.operator.rowwise:
        return op.replace(_by_rows(op.operator, slot), op.args)
    variant = writing_variant(op.operator, slot)
    assert variant
    (written,) = variant.returned_slots
    return op.replace(variant, {**op.args, str(written): op.args[slot]})


def into_given(op: Op) -> Op | None:
    """The variant of `op` that fills its result's variable, if it does just what `op` does."""
    operator = op.operator
    if operator.name in _COPIES and op.defined[0].type.is_dense and op.operands[0].type.is_dense:
        return op.replace(named("aten.copy_"), {"self": op.defined[0], "src": op.operands[0]})
    is_safe = operator.single_pass or operator.rowwise or operator.name in _FILL_THEIR_OUT
    if not (is_safe and operator.overload) or operator.writes or RNG in op.args:
        return None
    (result,), variant = op.defined, writing_variant(operator, "out")
    is_plain = result.type.is_dense and not result.type.dtype.is_complex and not result.type.neg
    if not (variant and is_plain) or operator.shape_slots(op.args):
        return None
    return op.replace(variant, {**op.args, str(variant.returned_slots[0]): result})


@cache
def _by_rows(operator: Operator, slot: str) -> Operator:
    def kernel(*ordered: Any, **named: Any) -> Tensor:
        args: dict[str, Any] = {**dict(zip(operator.slots, ordered)), **named, "dim": 1}
        whole = args[slot]
        matrices = {name: args[name].view(-1, whole.shape[-1]) for name in operator.rowwise}
        step = rows_per_piece(whole)
        for first in range(0, len(matrices[slot]), step):
            pieces = {name: matrix[first : first + step] for name, matrix in matrices.items()}
            pieces[slot].copy_(operator.kernel(**args | pieces))
        return whole

    name = f"{operator.name}.by_rows_into_{slot}"
    return replace(operator, name=name, kernel=kernel, writes=(slot,), returned_slots=(slot,))
