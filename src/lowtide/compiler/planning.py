"""Finds the split and the schedule with which one spec fits."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from lowtide.backends import backend_for
from lowtide.compiler.budget import OPTIMIZER_COPIES, Budget, room_after_failure
from lowtide.compiler.build import Variant
from lowtide.compiler.scheduler import LOWEST_SLOWDOWN, Scheduler, costed, searched_frontier
from lowtide.compiler.variants import Variants
from lowtide.cost import known_costs
from lowtide.lower import StepGraph
from lowtide.planner import Graph, Schedule
from lowtide.planner.schedule import allocation_trace, pareto
from lowtide.split import WHOLE, Split

_MOST_GROWTH = 1.25
"""A step this much larger than the one that a split was chosen for gets a choice of its own."""
_TIGHTENING = 0.85
_FRONTIER_SHARES = (1 / 2, 1 / 4, 1 / 8, 1 / 16)


class Planned(NamedTuple):
    variant: Variant
    graph: StepGraph
    schedule: Schedule
    plain: Schedule


class Decision(NamedTuple):
    """What was chosen for a step of one size, to be tried first at other sizes."""

    activation_bytes: int
    plain_peak: int
    split: Split
    compact: bool
    unsplit: Graph
    slowdown: float
    """Of the split, by estimates."""


class Planning:
    """Of the budget, `held` bytes are taken throughout."""

    def __init__(
        self,
        variants: Variants,
        held: int,
        budget: Budget,
        scheduler: Scheduler,
        exact: bool,
        estimates: bool,
    ) -> None:
        self._spec, self._held, self.budget = variants.spec, held, budget
        self._scheduler, self._exact = scheduler, exact
        self._variants, self._estimates = variants, estimates
        self._has_failed = False
        self.tensors: dict = {}
        self._reservable = 0
        """What the device has for the step's tensors and the gaps between them."""

    @property
    def room(self) -> int | None:
        """None for the lowest peak."""
        return None if self.budget.bytes is None else self.budget.bytes - self._held

    def resolve_budget(self, least: int, library_bytes: int) -> None:
        """Turn a share, or "auto", into bytes. The peak with no saving is at least `least`.

        Both that and the held bytes include `library_bytes`, of which no share can be saved.
        """
        if self.budget.bytes is None and not self.budget.is_lowest:
            whole = self._variants.get(WHOLE)
            peak = max(Schedule.plain(self._costed(whole)).peak + self._held, least)
            trainable = sum(receiver.value.type.nbytes for receiver in self._spec.receivers)
            free = backend_for(whole.storage.device).free_bytes()
            self.budget = self.budget.resolved(free, peak, trainable, library_bytes)
            self._reservable = free - OPTIMIZER_COPIES * trainable - self._held + library_bytes

    def leave_room_for_gaps(self, planned: Planned) -> bool:
        """Lower the budget if the plan fits it, but would not fit the device as reserved bytes."""
        peak, device = planned.schedule.peak, planned.variant.storage.device
        if self.room is None or not self._reservable / 4 < peak <= self.room:
            return False
        trace = partial(allocation_trace, planned.graph, planned.schedule.order)
        if backend_for(device).can_serve(trace, self._reservable):
            return False
        self.budget = Budget(self._held + int(_TIGHTENING * peak))
        return True

    def plain_peak(self, decision: Decision) -> int:
        """An estimate, for this spec's size."""
        return decision.plain_peak * self._variants.activation_bytes // decision.activation_bytes

    def as_decided(self, decision: Decision) -> Planned | None:
        growth, split = self._variants.activation_bytes / decision.activation_bytes, decision.split
        if self.room is not None and self.plain_peak(decision) <= self.room:
            first = (WHOLE, False)
        elif growth <= _MOST_GROWTH:
            slices = min(math.ceil(split.slices * growth), split.slices)
            first = (split._replace(slices=slices), decision.compact)
        else:
            return None
        for form in dict.fromkeys([first, (split, decision.compact)]):
            planned = self._plan(self._variants.get(*form), LOWEST_SLOWDOWN, hurry=True)
            if self.room is None or planned.schedule.peak <= self.room:
                return planned
        return None

    def search(self) -> tuple[Planned, Decision]:
        """The fastest plan that fits. If none does, one whose peak is a budget that works."""
        variants, planned = self._variants, self._search()
        split, compact = planned.variant.strategy[:2]
        sizes = variants.activation_bytes, self._unsplit_peak()
        unsplit = variants.estimated(WHOLE), variants.slowdown(split)
        return planned, Decision(*sizes, split, compact, *unsplit)

    def _unsplit_peak(self) -> int:
        """With the workspaces that have been measured so far, and guesses for the others."""
        if self._estimates:
            return self._variants.plain.peak
        storage = self._variants.get(WHOLE).storage
        return Schedule.plain(
            storage.graph(known_costs(storage.nodes, backend_for(storage.device).target()))
        ).peak

    def remeasured(self, lowest: Planned) -> Planned:
        """The lowest plan of a step that does not fit, with more room to measure its kernels in.

        The workspace of a kernel that is too large to measure is estimated far from above.
        """
        self._has_failed = True
        if self._estimates:
            return lowest
        split = WHOLE if self._exact else self._variants.lowest
        again = [self._plan(form, LOWEST_SLOWDOWN) for form in self._variants.forms(split)]
        return min([lowest, *again], key=lambda each: each.schedule.peak)

    def _search(self) -> Planned:
        tried: dict[Split, list[Planned]] = {}
        room = -1 if self.room is None else self.room
        for split in self._splits():
            if split in tried:
                continue
            tried[split], slowdown = [], LOWEST_SLOWDOWN / self._variants.slowdown(split)
            for variant in self._variants.forms(split):
                tried[split].append(planned := self._plan(variant, slowdown))
                if planned.plain.peak <= room:
                    break
            if fitting := [each for each in tried[split] if each.schedule.peak <= room]:
                return min(fitting, key=lambda each: each.schedule.cost)
        # These two are tried at every budget, and so will be at the one that the error names.
        return min(tried.get(WHOLE, []) + tried[split], key=lambda each: each.schedule.peak)

    def frontier(self) -> list[Schedule]:
        splits, variants = [WHOLE], self._variants
        if not self._exact:
            splits += [
                variants.ranked(share * variants.plain.peak)[0] for share in _FRONTIER_SHARES
            ]
            splits.append(variants.lowest)
        forms = [
            variant for split in dict.fromkeys(splits) for variant in self._variants.forms(split)
        ]
        return pareto(each for form in forms for each in searched_frontier(self._costed(form)))

    def _splits(self) -> Iterator[Split]:
        if self._exact:
            yield WHOLE
            return
        if self.room is not None:
            yield from self._variants.ranked(self.room)
        yield self._variants.lowest

    def _plan(self, variant: Variant, slowdown: float, hurry: bool = False) -> Planned:
        graph = self._costed(variant, hurry)
        hurry = hurry or self._estimates
        plain = Schedule.plain(graph)
        if self.room is None:
            schedule = self._scheduler.lowest(graph, plain, slowdown, hurry)
        else:
            schedule = self._scheduler.within(graph, self.room, plain, hurry)
        return Planned(variant, graph, schedule, plain)

    def _costed(self, variant: Variant, hurry: bool = False) -> StepGraph:
        if self._estimates:
            return variant.storage.estimated(backend_for(variant.storage.device).target().rates)
        device = variant.storage.device
        room = self.budget.limit(device) - self._held
        room = max(room, room_after_failure(device)) if self._has_failed else room
        return costed(variant.storage, self.tensors, room, hurry)
