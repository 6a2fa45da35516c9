"""Decides whether a step is fused, from bytes and counts and never from timings."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from lowtide.compiler.budget import DoesNotFit
from lowtide.compiler.spec import UNFUSED, Fusion
from lowtide.cost.estimate import likely
from lowtide.fuse import CompilerFailure
from lowtide.ir import Op
from lowtide.ir.outline import Outline
from lowtide.split.recipe import storage_bytes
from lowtide.support.caching import BoundedCache

T = TypeVar("T")

_log = logging.getLogger("lowtide")
_LEAST_ACTIVATION_BYTES = 128 << 20
_WHERE_IT_PAYS = Fusion(True, least_gain=0.002)
_SECONDS_THAT_PAY = 40.0
"""Once the forwards of one shape have taken this long, fusion would have paid for compiling."""


class Fusing:
    """The policy behind `fuse=`. "auto" fuses the first large step, and later ones in time."""

    _has_failed = False

    def __init__(self, mode: bool | str) -> None:
        self.mode, self.is_on = mode, bool(mode)
        self._shapes: BoundedCache[tuple[float, float]] = BoundedCache(4096)
        """For each shape: the estimated time of a forward, and the time left to run unfused."""
        self._is_first = True
        self._unfused_seconds = 0.0
        """The time of unfused forwards, of any shape, since one was last fused."""

    def choices(self, shape: Hashable, forwards: Iterable[Outline]) -> list[Fusion]:
        """What to try, in order, until a plan fits. Each call counts as one step."""
        if self.mode is True:
            return [Fusion(True)]
        if not self.is_on:
            return [UNFUSED]
        key = hash(shape)
        seconds, left = self._shapes.get(key) or self._new_shape([*forwards])
        if left > 0 and self._unfused_seconds > _SECONDS_THAT_PAY:
            left, self._unfused_seconds = 0, 0.0  # Two such shapes may make a family for all.
        self._shapes.put(key, (seconds, left - seconds))
        self._unfused_seconds += seconds * (left > 0)
        if not seconds:
            return [UNFUSED]
        return [_WHERE_IT_PAYS, UNFUSED] if left <= 0 else [UNFUSED, _WHERE_IT_PAYS]

    @staticmethod
    def at_hand(fusions: list[Fusion]) -> list[Fusion]:
        """Of the `choices`, those to take from a family if there is one, the best first."""
        return fusions[:1] if fusions[0].is_on else fusions[::-1]

    def _new_shape(self, forwards: Sequence[Outline]) -> tuple[float, float]:
        if sum(forward.total(storage_bytes) for forward in forwards) < _LEAST_ACTIVATION_BYTES:
            return 0.0, 0.0
        wait, self._is_first = 0.0 if self._is_first else _SECONDS_THAT_PAY, False
        return sum(forward.total(_seconds) for forward in forwards), wait

    def first_that_fits(self, fusions: list[Fusion], plan: Callable[[Fusion], T]) -> T:
        """The first plan that fits. If none does, raises the failure with the lowest peak."""
        # Only copies are kept. A raised error in this frame would be a reference cycle through its
        # traceback, and keep a read's tensors alive, outside the budget, until the next collection.
        errors = []
        fusions = [UNFUSED] if Fusing._has_failed and self.mode is not True else fusions
        for fusion in fusions:
            try:
                return plan(fusion)
            except DoesNotFit as error:
                errors.append(replace(error))
            except CompilerFailure as failure:
                if self.mode is True:
                    raise
                Fusing._has_failed = True
                _log.warning("lowtide %s. Steps run unfused, which is slower.", failure)
        raise replace(min(errors, key=lambda error: error.peak_bytes))


def _seconds(op: Op) -> float:
    return likely(op).seconds if storage_bytes(op) else 0.0
