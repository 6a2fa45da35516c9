"""Weights the losses of separately recorded parts of a batch, to give the whole batch's loss.

The loss is traced back to its terms, the ops that reduce over samples. A mean is weighted by its
divisor, and a sum is added up.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lowtide.errors import CaptureError
from lowtide.ir import Builder, Op, Program, Value, operator
from lowtide.ir.facts import MEAN, SUM
from lowtide.passes.rewrite import keeping_stop, rewrite
from lowtide.split.axes import axes_of
from lowtide.split.prepare import is_mean_of_picked_losses, label_count

ADDED, FIXED, UNKNOWN = "added", "fixed", "unknown"
"""Kinds of term: a sum over the samples, one that no sample changes, and anything else."""

Term = float | str
"""The divisor of a mean, or one of the kinds above."""

_DIVISION = operator("aten.div.Tensor")


class Terms(NamedTuple):
    """A loss's terms: those `known` statically, and a program on its inputs for the `divisors`."""

    known: list[Term]
    divisors: Program
    divisions: set[Op]


def terms_of(program: Program, batched: Iterable[Value], weights: Iterable[Value]) -> Terms:
    """Find the terms of the loss. `batched` are the arguments that differ from part to part."""
    sampled = _following(program, batched)
    unknowable = _following(program, [*weights, program.inputs[-1]])
    producers, builder = program.producers(), Builder(program.ops)
    known: list[Term] = []
    divisors, divisions = [], set()
    pending, seen = [(program.outputs[0], False)], set()
    while pending:
        value, is_scaled = entry = pending.pop()
        if entry in seen:
            continue
        seen.add(entry)
        if value not in sampled or not (op := producers.get(value)):
            known.append(FIXED)
            continue
        inner = [operand for operand in op.operands if operand in sampled]
        divisor = op.args["other"] if op.operator is _DIVISION else None
        if is_mean_of_picked_losses(op):
            divisors.append(label_count(builder, op))
        elif divisor in sampled and divisor.type.numel == 1:
            divisors.append(divisor)
            divisions.add(op)
        elif (
            all(value.type.numel == 1 for value in inner)
            and not _reduction(op)
            and _passes(op, inner)
        ):
            # A constant factor may be this part's batch size. A tensor argument is taken not to be.
            is_scaled |= op.operator.affine in ("in each", "in the first") and len(op.operands) == 1
            passed = op.operands if op.operator.affine == "in all" else inner
            pending += [(operand, is_scaled) for operand in passed]
        elif _reduction(op) == MEAN:
            known.append(op.operands[0].type.numel)
        else:
            known.append(ADDED if _reduction(op) == SUM and not is_scaled else UNKNOWN)
    cone = program.with_ops(builder.ops).cone(divisors)
    if not unknowable.isdisjoint(cone.inputs):
        known, cone = [UNKNOWN], program.cone([])
    return Terms(known, Program(program.inputs[:-1], cone.ops, cone.outputs), divisions)


def _following(program: Program, sources: Iterable[Value]) -> set[Value]:
    found = set(sources)
    for op in program.ops:
        if not found.isdisjoint(op.operands):
            found.update(op.defined)
    return found


def _reduction(op: Op) -> int | None:
    axes = axes_of(op)
    return axes.reduction if axes and not axes.adds_to_first else None


def _passes(op: Op, inner: Sequence[Value]) -> bool:
    if op.operator.affine == "in the first":
        return inner == [op.args["self"]]
    is_linear = op.operator.affine == "in each" and len(inner) == 1
    return is_linear or op.operator.affine == "in all" or bool(op.operator.view_of)


def without_zero_divisors(program: Program, divisions: set[Op]) -> Program:
    """Divide by 1 in place of 0: a part with no labels has weight 0, which cannot cancel a NaN."""
    results = {op.defined[0] for op in divisions}

    def guard(builder: Builder, op: Op) -> Sequence[Value] | None:
        if op.operator is not _DIVISION or op.defined[0] not in results:
            return None
        divisor, (old,) = op.args["other"], op.defined
        safe = builder.call(
            "aten.masked_fill.Scalar", divisor, builder.call("aten.eq.Scalar", divisor, 0), 1
        )
        (new,) = builder.append(_DIVISION, {**op.args, "other": safe}).defined
        return [keeping_stop(builder, old, new)]

    return rewrite(program, guard)


def merged(parts: Sequence[Sequence[Term]]) -> list[Term]:
    """The terms of all these parts together."""
    if len({tuple(t if isinstance(t, str) else "" for t in part) for part in parts}) > 1:
        return [UNKNOWN]
    return [column[0] if isinstance(column[0], str) else sum(column) for column in zip(*parts)]


def shares(
    parts: Sequence[Sequence[Term]], samples: Sequence[int], may_differ: bool
) -> list[float]:
    """The weight of each part's loss. With `may_differ`, they need not give the whole batch's."""
    totals = merged(parts)
    if len(parts) == 1 or set(totals) == {ADDED}:
        return [1.0] * len(parts)
    by_samples = [count / sum(samples) for count in samples]
    means = [
        [float(part[i]) / total for part in parts]
        for i, total in enumerate(totals)
        if not isinstance(total, str) and total
    ] or [by_samples]
    agree = all(all(map(math.isclose, mean, means[0])) for mean in means)
    if agree and ADDED not in totals and UNKNOWN not in totals:
        return means[0]
    if not may_differ:
        raise CaptureError(
            "the replicas' losses cannot be weighted to give the whole batch's: the loss is "
            "neither a sum nor made of means over the same elements. Take all its means over the "
            "same tokens, or pass Pipeline(per_micro_batch=True) to average by sample count."
        )
    warnings.warn(
        "the loss is neither a sum nor made of means over the same elements. The losses of "
        "replicas or separately run micro-batches are averaged by sample count, which may not "
        "give the whole batch's loss. Use a sum or a single mean.",
        stacklevel=1,
    )
    return by_samples
