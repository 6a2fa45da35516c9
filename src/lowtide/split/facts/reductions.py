"""Axes of reductions, scans, sorts and losses, which work along some axes."""

from __future__ import annotations

from lowtide.ir import Op
from lowtide.ir.facts import MEAN, NO_REDUCTION, SUM
from lowtide.split.axes import (
    Axes,
    axis_fact,
    broadcast,
    by_slot,
    dims,
    leading,
    rank,
    without,
)
from lowtide.split.facts.layout import along_one_axis

axis_fact(
    "cumsum cumprod cummax cummin logcumsumexp _softmax _safe_softmax _log_softmax glu topk sort "
    "sort.stable _softmax_backward_data"
)(along_one_axis)


def _reduced(op: Op, reduction: int | None) -> Axes:
    count = rank(op.operands[0])
    axes = dims(op, "dim", count)
    kept = without(count, axes)
    result = kept if op.args.get("keepdim") else tuple(i for i in kept if i is not None)
    return Axes([tuple(range(count)) if reduction else kept], [result] * len(op.defined), reduction)


axis_fact("sum sum.dim_IntList nansum")(lambda op: _reduced(op, SUM))
axis_fact("mean mean.dim")(lambda op: _reduced(op, MEAN))
axis_fact(
    "amax amin max.dim min.dim argmax argmin any.dim all.dim logsumexp var.correction "
    "std.correction var_mean.correction linalg_vector_norm "
    "std_mean.correction aminmax prod.dim_int median.dim nanmedian.dim norm.ScalarOpt_dim"
)(lambda op: _reduced(op, None))


@axis_fact("histc")
def _histogram(op: Op) -> Axes | None:
    """Without bounds of its own, it takes those of all the elements."""
    labels = tuple(range(rank(op.operands[0])))
    adds_up = op.arg("min") != op.arg("max") and not op.defined[0].type.is_narrow
    return Axes([labels], [(None,)], SUM) if adds_up else None


@axis_fact("kthvalue mode")
def _picked_along_the_last(op: Op) -> Axes:
    return _reduced(op.replace(op.operator, op.operator.complete(op.args)), None)


@axis_fact("renorm")
def _each_part_scaled(op: Op) -> Axes:
    count = rank(op.defined[0])
    labels = without(count, set(range(count)) - dims(op, "dim", count))
    return Axes([labels], [labels])


@axis_fact("nll_loss_forward nll_loss2d_forward")
def _picked_loss(op: Op) -> Axes | None:
    """A mean NLL loss cannot be split: its divisor, the label count, differs between pieces."""
    if op.args["reduction"] == MEAN or rank(op.operands[0]) < 2:
        return None
    target = tuple(range(rank(op.args["target"])))
    operands = [(0, None, *target[1:]), target, (None,)][: len(op.operands)]
    if op.args["reduction"] == NO_REDUCTION:
        return Axes(operands, [target, ()])
    return Axes(operands, [(), ()], SUM)


@axis_fact(
    "mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits "
    "soft_margin_loss"
)
def _elementwise_loss(op: Op) -> Axes | None:
    shape = op.operands[0].type.shape
    if op.args["target"].type.shape != shape:
        return None
    labels, reduction = tuple(range(len(shape))), op.arg("reduction")
    operands = [broadcast(value, shape, labels) for value in op.operands]
    return Axes(operands, [() if reduction else labels], reduction or None)


@axis_fact("multi_margin_loss multilabel_margin_loss_forward")
def _margin_loss(op: Op) -> Axes | None:
    if rank(scores := op.args["self"]) != 2:
        return None
    operands = by_slot(op, self=leading(scores, 1), target=leading(op.args["target"], 1))
    reduction = op.arg("reduction") or None
    if reduction and len(op.defined) > 1:  # The other result has the rows, and the loss has not.
        return None
    return Axes(operands, [leading(value, 1) for value in op.defined], reduction)
