"""Follows one axis through one op."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from lowtide.ir import Op
from lowtide.ir.operators import RNG
from lowtide.split.axes import Labels, axes_of, is_reshape
from lowtide.support.caching import BoundedCache


class Cut(NamedTuple):
    """Axis `dim`, seen as [outer, units, rest], is cut between its units.

    A reshape may merge the axis that is followed with others, on either side.
    """

    dim: int
    outer: int
    units: int

    def fits(self, shape: Sequence[int]) -> bool:
        return shape[self.dim] > 0 and shape[self.dim] % (self.outer * self.units) == 0

    def piece(self, shape: Sequence[int], units: int) -> tuple[int, ...]:
        """The shape of a piece of so many units."""
        return tuple(n // self.units * units if i == self.dim else n for i, n in enumerate(shape))


class OpCuts(NamedTuple):
    """How an op works in pieces. It reads an operand without a cut whole."""

    operands: tuple[Cut | None, ...]
    results: tuple[Cut | None, ...]
    reduction: int | None
    """How results without a cut are put together. If None, they cannot be."""


_known: BoundedCache[tuple[OpCuts | None]] = BoundedCache(8192)


def op_cuts(op: Op, position: int, cut: Cut, draws: bool = False) -> OpCuts | None:
    """The passage that has this cut at this position among the operands and then the results.

    Pieces do not draw what the whole does, so a random op has one only if other `draws` will do.
    """
    if RNG in op.args and not draws:
        return None
    key = (op.signature, position, cut)
    return (_known.get(key) or _known.put(key, (_find(op, position, cut),)))[0]


def _find(op: Op, position: int, cut: Cut) -> OpCuts | None:
    shapes = [value.type.shape for value in (*op.operands, *op.defined)]
    if is_reshape(op):
        both = [_reshaped(cut, shapes[position], shape) for shape in shapes]
        return OpCuts((both[0],), (both[1],), None) if all(both) else None
    axes = axes_of(op)
    if axes is None:
        return None
    labelled = [*axes.operands, *axes.results]
    label = labelled[position][cut.dim]

    def place(labels: Labels) -> Cut | None:
        return cut._replace(dim=labels.index(label)) if label in labels else None

    cuts = [place(labels) for labels in labelled]
    if label is None or not all(each.fits(shape) for each, shape in zip(cuts, shapes) if each):
        return None
    operands, results = tuple(cuts[: len(op.operands)]), tuple(cuts[len(op.operands) :])
    return OpCuts(operands, results, None if any(results) else axes.reduction)


def _reshaped(cut: Cut, old: Sequence[int], new: Sequence[int]) -> Cut | None:
    repeats, leading = math.prod(old[: cut.dim]) * cut.outer, 1
    for dim, size in enumerate(new):
        if 0 in old or repeats % leading:
            return None
        if size % (repeats // leading * cut.units) == 0:
            return Cut(dim, repeats // leading, cut.units)
        leading *= size
    return None
