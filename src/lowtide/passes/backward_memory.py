"""Lossless rewrites that lower the peak memory of cross-entropy and convolution backwards."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from lowtide.ir import Builder, Op, Program, Value, operator
from lowtide.ir.facts import NO_REDUCTION
from lowtide.ir.in_place import rows_per_piece
from lowtide.ir.operators import Work
from lowtide.ir.registry import primitive
from lowtide.passes.rewrite import rewrite

aten = torch.ops.aten


@primitive(
    writes=("log_probs",),
    returned_slots=("log_probs",),
    result_types=lambda log_probs, **_: (log_probs.type,),
    work=Work.STREAM,
    pieces=2,
)
def cross_entropy_backward(
    log_probs: Tensor,
    grad: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
) -> Tensor:
    """The backwards of `nll_loss` and `log_softmax`, in place and a few rows at a time."""
    step = rows_per_piece(log_probs)
    for first in range(0, len(log_probs), step):
        rows = slice(first, first + step)
        piece, seed = log_probs[rows], grad[rows] if reduction == NO_REDUCTION else grad
        options = (weight, reduction, ignore_index, total_weight)
        picked = aten.nll_loss_backward(seed, piece, target[rows], *options)
        piece.copy_(aten._log_softmax_backward_data(picked, piece, 1, piece.dtype))
        del picked
    return log_probs


def merge_cross_entropy_backward(program: Program) -> Program:
    """Merge the loss's two backward ops, so that it can do with one logits-sized tensor."""
    readers = Counter(value for op in program.ops for value in op.operands)
    picks: dict[Value, Op] = {}

    def merge(builder: Builder, op: Op) -> Sequence[Value] | None:
        if op.operator is operator("aten.nll_loss_backward"):
            picks[op.defined[0]] = op
        if op.operator is not operator("aten._log_softmax_backward_data"):
            return None
        seed, log_probs = op.args["grad_output"], op.args["output"]
        is_matrix = len(seed.type.shape) == 2 and op.args["dim"] in (1, -1)
        if not (seed in picks and readers[seed] == 1 and is_matrix):
            return None
        if log_probs.type != op.defined[0].type:
            return None
        slots = ("grad_output", "target", "weight", "reduction", "ignore_index", "total_weight")
        return [builder.call(cross_entropy_backward, log_probs, *map(picks[seed].arg, slots))]

    return rewrite(program, merge)


def halve_convolution_backward(program: Program) -> Program:
    """Split a convolution's backward in two ops, as a matmul's already is.

    The weight gradient comes first, so the input can be freed before its gradient is allocated.
    """

    def halve(builder: Builder, op: Op) -> Sequence[Value] | None:
        if op.operator is not operator("aten.convolution_backward"):
            return None
        wants_input, wants_weight, wants_bias = op.args["output_mask"]
        if not (wants_input and wants_weight):
            return None
        weights = builder.append(op.operator, {**op.args, "output_mask": (False, True, wants_bias)})
        inputs = builder.append(op.operator, {**op.args, "output_mask": (True, False, False)})
        halves = (inputs.results[0], *weights.results[1:])
        return [new or old for old, new in zip(op.results, halves) if old]

    return rewrite(program, halve)
