"""Checks indices apart from their ops: those that do not run, and those that would run too late.

Eager fails on a token beyond the vocabulary even if its embedding is never used, and that failure
is how people find bad data.
"""

from __future__ import annotations

import torch
from torch import Tensor

from lowtide import _torch
from lowtide.ir import Builder, Op, Program, TensorType, Value
from lowtide.ir.provenance import product
from lowtide.ir.registry import primitive


def _token(indices: Value, **_: object) -> tuple[TensorType]:
    return (TensorType.contiguous([0], indices.type.dtype, indices.type.device),)


@primitive(result_types=_token)
def check_indices(indices: Tensor, low: int, high: int, ignored: int | None) -> Tensor:
    """Fails if an index is out of range. The empty result is a handle to keep the op alive."""
    wide = (
        indices.long() if ignored is None else indices.long().masked_fill(indices == ignored, low)
    )
    least, most = torch.aminmax(wide)
    _torch.check_index((least >= low) & (most < high), f"an index is not in range({low}, {high})")
    return indices.new_empty(0)


def check_unread_indices(program: Program) -> tuple[Program, list[Value]]:
    """Add an index check after each dead op that has one. Returns the checks' results too.

    A check runs only if the caller keeps its result.
    """
    return _with_checks(program, set(program.pruned().ops))


def index_checks(program: Program) -> Program:
    """A program that only checks the indices of this one's ops."""
    checked, tokens = _with_checks(program, set())
    return checked.cone(tokens)


def _with_checks(program: Program, exempt: set[Op]) -> tuple[Program, list[Value]]:
    """Indices that other ops than the `exempt` compute from floats, as `argmax` does, or get from
    a collective, are not checked: computing them costs too much."""
    builder, costly, tokens = Builder(), set[Value](), []
    for op in program.ops:
        builder.ops.append(op)
        if op in exempt:
            continue
        if op.operator.effect or any(v.type.is_inexact or v in costly for v in op.data_operands):
            costly.update(op.defined)
        builder.follow(op)
        for checked in op.operator.index_range(op.args) if op.operator.index_range else ():
            if checked.indices.type.numel and checked.indices not in costly:
                indices, low, high, ignored = checked
                bounds = product(low), product(high)  # Each is zero or a size, perhaps negated.
                tokens.append(builder.call(check_indices, indices, *bounds, ignored))
    return program.with_ops(builder.ops), tokens
