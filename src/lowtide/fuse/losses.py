"""Computes a cross-entropy from the logits and two numbers a row, with no log-probabilities.

Fused regions then read the logits in their own dtype, and write nothing large but the gradient.
With half-precision logits, float32 log-probabilities would triple the loss's memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import torch

from lowtide.fuse.dialect import Dialect
from lowtide.fuse.members import members_of
from lowtide.fuse.regions import worth_a_kernel
from lowtide.ir import Builder, Op, Program, Value, operator
from lowtide.ir.facts import NO_REDUCTION
from lowtide.passes.backward_memory import cross_entropy_backward
from lowtide.passes.rewrite import rewrite
from lowtide.split.axes import before_reshapes
from lowtide.target import Target

_LOG_SOFTMAX, _PICK = operator("aten._log_softmax"), operator("aten.nll_loss_forward")
_IGNORED = -1


def losses_from_logits(
    program: Program, least_gain: float, target: Target, dialect: Dialect
) -> Program:
    """Rewrite each loss whose regions are sure to be fused: unfused, its ops would be slower."""
    softmaxes = (op for op in program.ops if op.operator is _LOG_SOFTMAX)
    fusible = members_of(softmaxes, target.device, dialect)
    if not fusible or not (chosen := _worth_rewriting(program, fusible, least_gain)):
        return program
    producers, parts = program.producers(), dict[Value, tuple[Value, Value, Value]]()

    def spell_out(builder: Builder, op: Op) -> Sequence[Value] | None:
        call = builder.call
        if op.operator is _PICK and op.args["self"] in parts:
            return _picked(builder, op, *parts[op.args["self"]])
        if chosen.isdisjoint(op.defined):
            return None
        logits = op.args["self"]
        stored = call("aten.view", _before_widening(logits, producers.get), logits.type.shape)
        top = builder.cast(call("aten.amax", stored, (1,), True), logits.type.dtype)
        shifted = call("aten.sub.Tensor", logits, top)
        total = call(
            "aten.log", call("aten.sum.dim_IntList", call("aten.exp", shifted), (1,), True)
        )
        log_probs = call("aten.sub.Tensor", shifted, total)
        parts[log_probs] = (stored, top, total)
        return [log_probs]

    return rewrite(program, spell_out).pruned()


def _worth_rewriting(program: Program, softmaxes: Iterable[Op], least_gain: float) -> set[Value]:
    """The log-probabilities that only a loss reads, and whose like take over `least_gain`."""
    readers = program.readers()

    def suits(op: Op) -> bool:
        (log_probs,), kind = op.defined, op.args["self"].type
        is_plain = kind == log_probs.type and kind.is_contiguous and kind.dtype.itemsize >= 4
        is_loss = [reader.operator for reader in readers[log_probs]] == [
            _PICK,
            cross_entropy_backward,
        ]
        return is_plain and is_loss and all(map(is_unweighted, readers[log_probs]))

    def is_unweighted(op: Op) -> bool:
        return op.args["weight"] is None and op.args["target"].type.dtype == torch.int64

    return {op.defined[0] for op in worth_a_kernel(filter(suits, softmaxes), program, least_gain)}


def _before_widening(logits: Value, producer: Callable[[Value], Op | None]) -> Value:
    """What `logits` is an exact copy of in a wider dtype, or else `logits` itself."""
    value, _ = before_reshapes(logits, producer)
    op = producer(value)
    if not op or op.operator is not operator("aten._to_copy") or not value.type.is_contiguous:
        return logits
    kind = op.operands[0].type
    is_half = kind.dtype in (torch.float16, torch.bfloat16) and kind.device == value.type.device
    return op.operands[0] if is_half and kind.is_contiguous and not kind.neg else logits


def _picked(builder: Builder, op: Op, stored: Value, top: Value, total: Value) -> Sequence[Value]:
    """The results of the NLL loss `op`. ATen's kernel still checks the labels and adds the rows."""
    call, target, ignored = builder.call, op.args["target"], op.args["ignore_index"]
    negated, _ = call(_PICK, stored, target, None, NO_REDUCTION, ignored)
    picked = call("aten.neg", builder.cast(call("aten.view", negated, (-1, 1)), top.type.dtype))
    log_probs = call("aten.sub.Tensor", call("aten.sub.Tensor", picked, top), total)
    classes = call("aten.mul.Tensor", call("aten.eq.Scalar", target, ignored), _IGNORED)
    return call(_PICK, log_probs, classes, None, op.args["reduction"], _IGNORED)
