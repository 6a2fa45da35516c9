"""Finds how a custom `autograd.Function` can be split, from the backward that was recorded.

Its forward's ops are split like any others. Its backward is one program, which must treat the
pieces apart too: then each piece gets a copy of that program at its own size.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from lowtide.ir import Op, Program, Value, primitives
from lowtide.ir.facts import SUM
from lowtide.ir.outline import GIVEN
from lowtide.split.analysis import Cut, OpCuts, by_cuts, cut_rule
from lowtide.split.regions import find_region


class BackwardCuts(NamedTuple):
    """The ops of a backward that work in pieces, and the cuts of its inputs and results."""

    members: dict[Op, OpCuts]
    cuts: dict[Value, Cut | None]


def backward_cuts(body: Program, cut: Cut) -> BackwardCuts | None:
    """How `body` works in pieces if the gradient of the first result is so cut, or None."""
    tangents, saved = body.inputs
    body, source = body.pruned(), Op(GIVEN, {}, (tangents[0],))
    ops, uses = [source, *body.ops], body.use_counts()
    rule = cut_rule(uses, lambda op, cuts: cuts.reduction in (None, SUM))

    def rule_with_source(op: Op, position: int, cut: Cut) -> OpCuts | None:
        return OpCuts((), (cut,), None) if op is source else rule(op, position, cut)

    region = find_region(ops, {*tangents[1:], *saved}, uses, 0, cut, rule_with_source)
    assert region
    cuts = dict(region.cuts)
    sums = {value for value, cut in cuts.items() if not cut}
    """The values of which each piece has a term."""
    for op in body.ops:
        own = region.members.get(op)
        for at, value in enumerate(op.operands):
            wanted = own.operands[at] if own else None
            is_input = value in tangents or value in saved
            if (cuts.setdefault(value, wanted) if is_input else cuts.get(value)) != wanted:
                return None
        if op.operator.effect or op.operator.is_random(op.args):
            return None
        if not sums.isdisjoint(op.operands):
            if own or not _is_linear(op, sums):
                return None
            sums.update(op.defined)
    # A gradient that is whole, and no sum over the pieces, would count once for each of them.
    is_apart = all(cuts.get(value) or value in sums for value in body.outputs if value)
    return BackwardCuts(region.members, cuts) if is_apart else None


def _is_linear(op: Op, sums: set[Value]) -> bool:
    """Whether the op on a sum is the sum of the op on each term."""
    name, terms = op.operator.name, [value in sums for value in op.operands]
    if op.operator.view_of or name in (
        "aten.clone",
        "aten.neg",
        "aten.sum",
        "aten.sum.dim_IntList",
    ):
        return True
    if name == "aten._to_copy":
        return op.defined[0].type.is_inexact and _keeps_the_range(op)
    if name in ("aten.add.Tensor", "aten.sub.Tensor"):
        return terms == [True, True]
    is_divided = name == "aten.div.Tensor" and op.args["self"] in sums
    return (name == "aten.mul.Tensor" or is_divided) and sum(terms) == 1


def _keeps_the_range(cast: Op) -> bool:
    """In float16 or float8, a term could overflow or vanish where the sum does not."""
    source, result = cast.operands[0].type.dtype, cast.defined[0].type.dtype
    return result in (source, torch.bfloat16) or result.itemsize >= 4


@by_cuts(primitives.custom)
def _custom(op: Op, position: int, cut: Cut) -> OpCuts | None:
    body, inputs = op.args["backward"], op.args["inputs"]
    if any(op.args["hooks"]):
        return None
    shape = op.defined[0].type.shape
    for dim, outer in ((dim, outer) for dim in range(len(shape)) for outer in {cut.outer, 1}):
        seed = Cut(dim, outer, cut.units)
        if not (seed.fits(shape) and (found := backward_cuts(body, seed))):
            continue
        gradients = [gradient for value, gradient in zip(inputs, body.outputs) if value]
        operands = tuple(map(found.cuts.get, [*gradients, *body.inputs[1]]))
        results = tuple(map(found.cuts.get, body.inputs[0]))
        is_read = body.use_counts()
        is_whole = (is_read[value] and not cut for value, cut in zip(body.inputs[0], results))
        if (*operands, *results)[position] == cut and not any(is_whole):
            return OpCuts(operands, results, None)
    return None
