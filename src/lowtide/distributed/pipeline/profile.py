"""Estimates the time and activation memory of any span of a forward, without compiling it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from lowtide.cost.estimate import likely, multiplications
from lowtide.distributed.pipeline.stages import Backbone
from lowtide.ir import Value
from lowtide.schedules import BACKWARD, FORWARD, WEIGHTS
from lowtide.target import Target

_KINDS = (FORWARD, BACKWARD, WEIGHTS)


class Profile:
    """Running sums of ops' time and saved bytes. An operand's gradient costs as much as its op."""

    def __init__(self, backbone: Backbone, target: Target) -> None:
        roots, rates = backbone.body.program.storage_roots(), target.rates
        seconds = np.zeros((len(backbone.ops) + 1, len(_KINDS)))
        saved, counted = np.zeros(len(seconds)), set[Value]()
        for at, op in enumerate(backbone.ops, 1):
            if op.operator.mark:
                continue
            forward = likely(op, rates).seconds
            wanted = [value for value in op.operands if value in backbone.active]
            if backbone.active.isdisjoint(op.defined):
                wanted = []
            inner = [value for value in wanted if roots.get(value) in backbone.position]
            is_heavy = multiplications(op) > 0
            weights = len(wanted) > len(inner) and is_heavy
            inputs = min(len(inner), 2.5) if is_heavy else min(len(wanted), 1.5)
            seconds[at] = forward * np.array([1, inputs, weights])
            if wanted and op.operator.affine != "in all" and not op.operator.view_of:
                is_product = is_heavy or op.operator.affine
                kept = {roots[v] for v in op.operands if wanted != [v] or not is_product} - counted
                saved[at] = sum(value.type.nbytes for value in kept if value in backbone.position)
                counted |= kept
        self._seconds, self._saved = seconds.cumsum(0), saved.cumsum()
        self._widths, self._rates = backbone.widths, rates

    def elapsed(self, positions: Sequence[int]) -> np.ndarray:
        """The time of all work for the ops before each position."""
        return self._seconds[positions].sum(1)

    def seconds(self, borders: Sequence[int]) -> dict[tuple[str, int], float]:
        edges = [0, *borders, len(self._saved) - 1]
        # A value is copied to be sent, and the transport copies it on both sides.
        handling = 4 * self._rates.per_byte * self._widths[edges]
        spans = np.diff(self._seconds[edges], axis=0)
        spans[:, :2] += (handling[:-1] + handling[1:])[:, None]
        return {(k, s): t for s, row in enumerate(spans.tolist()) for k, t in zip(_KINDS, row)}

    def saved(self, borders: Sequence[int]) -> list[float]:
        """Each stage's activation bytes for one micro-batch, if it recomputes nothing."""
        edges = [0, *borders, len(self._saved) - 1]
        return [self._saved[end] - self._saved[start] for start, end in pairwise(edges)]
