"""Rewrites of a forward program after which more of it is separable."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from lowtide.ir import Builder, Op, Program, Value, operator
from lowtide.passes.rewrite import keeping_stop, rewrite
from lowtide.split.axes import MEAN, SUM

_PICKED_LOSSES = {operator(f"aten.{name}_forward") for name in ("nll_loss", "nll_loss2d")}


def prepare(forward: Program) -> Program:
    return rewrite(rewrite(forward, _sum_then_divide), _forget_shape_operands).pruned()


def _sum_then_divide(builder: Builder, op: Op) -> Sequence[Value] | None:
    """The divisor comes from the labels alone, so a piece's backward need not wait for the rest."""
    if op.operator not in _PICKED_LOSSES or op.args["reduction"] != MEAN:
        return None
    call, target, weight = builder.call, op.args["target"], op.args["weight"]
    loss, total = op.defined
    if loss.type.dtype.itemsize < 4:  # The sum could overflow, and a count is not exact.
        return None
    target = call("aten._to_copy", target, dtype=torch.int64)  # As a byte, -100 would be 156.
    counted = call("aten.ne.Scalar", target, op.args["ignore_index"])
    if weight is not None:
        classes = call("aten.mul.Tensor", target, counted)
        counted = call("aten.mul.Tensor", call("aten.take", weight, classes), counted)
    divisor = call("aten.sum", counted, dtype=loss.type.dtype)
    divisor.stop_gradient = True
    summed = builder.append(op.operator, {**op.args, "reduction": SUM}).defined[0]
    mean = call("aten.div.Tensor", summed, divisor)
    summed.differentiable = mean.differentiable = loss.differentiable
    return [keeping_stop(builder, loss, mean), keeping_stop(builder, total, divisor)]


def _forget_shape_operands(builder: Builder, op: Op) -> Sequence[Value] | None:
    """Or a dropout mask would seem to need the whole of the tensor that it is shaped like."""
    slots = op.operator.shape_slots(op.args)
    if not slots or op.operator.mark:
        return None
    is_closed = all(value.stop_gradient or not value.type.is_inexact for value in op.defined)
    blanks = {
        slot: builder.blank(arg.type)
        for slot, arg in op.args.items()
        if slot in slots
        and (is_closed or not arg.differentiable)
        and not (arg.type.conj or arg.type.neg)
    }
    builder.ops.append(Op(op.operator, {**op.args, **blanks}, op.results, op.origin))
    return op.defined
