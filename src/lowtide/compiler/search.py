"""The search for the fastest splits and schedules with which some specs fit one budget.

A step on one device is one spec. A pipeline rank passes its stages, and a memory model of its own.
Splits change rounding, so estimates rank them. Measured costs choose the schedules, and tell
whether a split fits.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Generic, NamedTuple

import numpy as np

from lowtide.compiler import describe
from lowtide.compiler.budget import Budget, DoesNotFit, Limits
from lowtide.compiler.build import Variant
from lowtide.compiler.costs import CostModel, Measured, Tensors
from lowtide.compiler.memory_model import C, MemoryModel
from lowtide.compiler.outcome import Outcome
from lowtide.compiler.ranking import Ranking
from lowtide.compiler.scheduler import CHECKPOINTING_SLOWDOWN, LOWEST_SLOWDOWN, Effort, Scheduler
from lowtide.compiler.spec import Fusion, StepSpec, Strategy
from lowtide.compiler.variants import Variants
from lowtide.errors import RankError
from lowtide.ir.outline import digest
from lowtide.ir.placement import main_device
from lowtide.lower import StepGraph, StorageGraph
from lowtide.planner import Graph, Schedule
from lowtide.split import WHOLE, Split
from lowtide.support.caching import BoundedCache
from lowtide.target import LEEWAY_BYTES

MOST_GROWTH = 1.25
"""A step this much larger than the one that a split was chosen for gets a choice of its own."""
_AS_LOW = 1.25
"""For "min", a remembered order will do within so much of the peak that a search has reached.
With less room, most new lengths would be searched, mostly to save little."""

Price = Callable[[StorageGraph], StepGraph]
Attempt = tuple[Sequence[Sequence[Variant]], Effort]
"""The variants that each spec may take, and how hard to look for their schedules."""


class Depth(NamedTuple):
    """How far a search goes."""

    efforts: tuple[Effort, ...] = (Effort.SEARCHED,)
    """Tried in turn on each split, until a schedule fits."""
    most_ops: float = math.inf
    """Once the splits tried have so many forward ops in all, only a fallback is left."""


SHALLOW = Depth((Effort.SEEDED, Effort.SEARCHED), most_ops=40_000)
"""With this, a forecast for a large model takes about half a minute."""


class Decision(NamedTuple):
    """What a search chose for each spec at one size. It is tried first at other sizes."""

    strategies: list[Strategy]
    slowdowns: list[float]
    """The estimated time with the split, over that without."""
    unsplit: list[Graph]
    activation_bytes: int
    peak: int
    plain_peak: int
    """With nothing split or recomputed."""
    blockers: list[str]


class Fit(NamedTuple, Generic[C]):
    """The result of a search."""

    chosen: list[C]
    decision: Decision
    plain_peak: int
    """The decision's, scaled to this size."""


@dataclass(frozen=True)
class Context:
    """What all searches of one compiler share: its settings, and what earlier ones found."""

    costs: CostModel
    exact: bool
    depth: Depth
    scheduler: Scheduler = field(default_factory=Scheduler)
    decisions: BoundedCache[Decision] = field(default_factory=lambda: BoundedCache(64))


class Search(Generic[C]):
    """Chooses a candidate for each spec. `tensors` are the specs' inputs, to measure kernels on."""

    def __init__(
        self,
        specs: Sequence[StepSpec],
        memory_model: MemoryModel[C],
        fusion: Fusion,
        tensors: Tensors,
        context: Context,
    ) -> None:
        self._memory_model, self._tensors, self._context = memory_model, tensors, context
        self.device = main_device(specs[0].forward)
        target = context.costs.target(self.device)
        self.variants = [Variants(spec, target, fusion) for spec in specs]
        self.rankings = [Ranking(variants, context.depth.most_ops) for variants in self.variants]
        self._activation_bytes = sum(variants.activation_bytes for variants in self.variants)
        kinds = (
            (spec.forward.structure(), bool(spec.receivers), bool(spec.banks)) for spec in specs
        )
        self._key = (memory_model.key, fusion, *kinds)
        self._efforts = context.depth.efforts
        if specs[0].remote and specs[0].spills:  # Spills do better than local search.
            self._efforts = tuple(dict.fromkeys([Effort.SEEDED, *self._efforts]))
        self._is_shared = len(specs) > 1 or memory_model.concurrency > 1
        """Whether several runs hold memory at once. On the last rank of 1F1B they do not."""

    def fit(self, limits: Limits) -> Fit[C]:
        """The fastest candidates found within the limits. Raises `DoesNotFit`."""
        if decision := self._context.decisions.get(self._key):
            chosen = self._as_decided(decision, limits)
            if chosen and limits.allow(self._memory_model.peak(chosen)):
                return Fit(chosen, decision, self._likely_plain_peak(decision))
        return self.fit_afresh(limits)

    def fit_afresh(self, limits: Limits) -> Fit[C]:
        """`fit`, without regard to what was chosen for other sizes."""
        price = self.price(limits)
        if limits.room is None:
            chosen = self._lowest(price)
            if not limits.allow(self._memory_model.peak(chosen)):  # A slower step may be lower.
                return self.fit_afresh(limits._replace(budget=Budget(int(limits.budget.cap))))
        else:
            chosen = self._first_that_fits(self._attempts(limits.room), price, limits.room)
        if not limits.allow(self._memory_model.peak(chosen)):
            chosen = self._last_resort(chosen, limits)
        self._context.decisions.put(self._key, (fit := self._with_its_decision(chosen)).decision)
        return fit

    def follow(self, outcomes: Sequence[Outcome], limits: Limits) -> Fit[C]:
        """What another rank's search has found for the same specs. Raises `DoesNotFit`."""
        offers, price = [], self.price(limits)
        for variants, outcome in zip(self.variants, outcomes, strict=True):
            variant, order = variants.get(*outcome.strategy[:2]), outcome.order
            if digest(variant.storage.nodes) != outcome.program:
                raise RankError(
                    "the ranks do not agree: they have built different programs for one step. Give "
                    "all the same budgets, the same offload= and the same gradients to add to."
                )
            graph = price(variant.storage)
            ways = self._candidates(variant, graph, [Schedule.of(graph, order)], False)
            offers.append([way for way in ways if np.array_equal(way.schedule.order, order)])
        chosen = self._memory_model.choose(offers, limits.room or 0)
        if not limits.allow(self._memory_model.peak(chosen)):
            raise self._failure(chosen, limits)
        return self._with_its_decision(chosen)

    def _with_its_decision(self, chosen: list[C]) -> Fit[C]:
        strategies = [candidate.variant.strategy for candidate in chosen]
        decision = Decision(
            strategies,
            [
                variants.slowdown(strategy.split)
                for variants, strategy in zip(self.variants, strategies)
            ],
            [variants.estimated(WHOLE) for variants in self.variants],
            self._activation_bytes,
            peak := self._memory_model.peak(chosen),
            plain_peak := self.plain_peak(self._context.costs.known),
            self._blockers(chosen) if peak < plain_peak else [],
        )
        return Fit(chosen, decision, decision.plain_peak)

    def price(self, limits: Limits, quick: bool = False) -> Price:
        """Costs that are measured within the limits, once for each program."""
        room, graph = limits.measuring_room(self.device), self._context.costs.graph
        return cache(partial(graph, tensors=self._tensors, room=room, quick=quick))

    def plain_peak(self, price: Price) -> int:
        """The peak with nothing split or recomputed."""
        offers = self._offers(
            [[variants.get(WHOLE)] for variants in self.variants], Effort.PLAIN, price
        )
        return self._memory_model.peak(self._memory_model.choose(offers, math.inf))

    def _likely_plain_peak(self, decision: Decision) -> int:
        """An estimate of `plain_peak` that builds no program."""
        growing = decision.plain_peak - (base := self._memory_model.base_bytes)
        return base + growing * self._activation_bytes // decision.activation_bytes

    def _as_decided(self, decision: Decision, limits: Limits) -> list[C] | None:
        """Repeats a decision at a new size, with scaled costs and remembered orders if they do."""
        room, growth = limits.room, self._activation_bytes / decision.activation_bytes
        decided = [(strategy.split, strategy.compact) for strategy in decision.strategies]
        if room is not None and self._likely_plain_peak(decision) <= room:
            first = [(WHOLE, False)] * len(decided)
        elif growth <= MOST_GROWTH:
            first = [
                (split._replace(slices=math.ceil(split.slices * min(growth, 1))), compact)
                for split, compact in decided
            ]
        else:
            return None
        attempts = (
            ([[variants.get(*choice)] for variants, choice in zip(self.variants, choices)], effort)
            for choices in dict.fromkeys([tuple(first), tuple(decided)])
            for effort in Effort
        )
        price = self.price(limits, quick=True)
        if room is not None:
            return self._first_that_fits(attempts, price, room)
        forms, _ = next(attempts)
        # A program that adds into gradients, say, may have no remembered order that suits it.
        for effort in (Effort.REMEMBERED, self._context.depth.efforts[0]):
            offers = self._offers(forms, effort, price)
            chosen = self._not_too_slow(offers, lambda spec, split: decision.slowdowns[spec])
            if self._memory_model.peak(chosen) <= _AS_LOW * max(growth, 1) * decision.peak:
                break
        return chosen

    def _attempts(self, room: int) -> Iterator[Attempt]:
        """The likeliest splits first. The last attempt is the same at every budget, so the peak
        that an error names is one that works."""
        for splits in self._splits(room):
            pairs = list(zip(self.variants, splits))
            yield [[variants.get(split) for split in own] for variants, own in pairs], Effort.PLAIN
            yield from ((self._forms(splits), effort) for effort in self._efforts)

    def _splits(self, room: int) -> Iterator[Sequence[Sequence[Split]]]:
        if self._context.exact:
            yield [[WHOLE]] * len(self.variants)
            return
        if self._is_shared:
            yield [[split] for split in self._shared_splits(room)]
        else:
            ranked = self.rankings[0].ranked(room - self._memory_model.base_bytes)
            yield from ([[split]] for split in ranked)
        yield [list(dict.fromkeys([WHOLE, ranking.lowest])) for ranking in self.rankings]

    def _shared_splits(self, room: int) -> list[Split]:
        """The best choice among each spec's splits for all the room, and for a share of it."""
        if self.plain_peak(lambda storage: storage.estimated(self.variants[0].rates)) <= room:
            return [WHOLE] * len(self.variants)
        offers: list[list[C]] = []
        free = room - self._memory_model.base_bytes
        for variants, ranking in zip(self.variants, self.rankings):
            best = [
                ranking.ranked(share)[0] for share in (free, free / self._memory_model.concurrency)
            ]
            offers.append([])
            for split in dict.fromkeys([WHOLE, *best]):
                variant, graph = variants.get(split), variants.estimated(split)
                offers[-1] += self._candidates(
                    variant, graph, variants.quick_frontier(split), recomputes=True
                )
        return [
            candidate.variant.strategy.split
            for candidate in self._memory_model.choose(offers, room)
        ]

    def _lowest_variants(self) -> list[list[Variant]]:
        """The variants with the lowest peaks. Where runs overlap, the whole one may be lower."""
        splits = [[WHOLE if self._context.exact else ranking.lowest] for ranking in self.rankings]
        if self._is_shared:
            splits = [list(dict.fromkeys([WHOLE, *own])) for own in splits]
        return self._forms(splits)

    def _lowest(self, price: Price) -> list[C]:
        """The choice for "min"."""
        offers = self._offers(self._lowest_variants(), self._context.depth.efforts[0], price)
        return self._not_too_slow(offers, lambda spec, split: self.variants[spec].slowdown(split))

    def _not_too_slow(
        self, offers: Sequence[Sequence[C]], slowdown: Callable[[int, Split], float]
    ) -> list[C]:
        """The lowest peak at which splitting and recomputing stay within `LOWEST_SLOWDOWN`, or
        at which slices without tiles recompute no more than checkpointing would."""

        def is_allowed(spec: int, offer: C) -> bool:
            split = offer.variant.strategy.split
            least = 1 + 1e-9 if split.tile_bytes else CHECKPOINTING_SLOWDOWN
            most = max(LOWEST_SLOWDOWN / slowdown(spec, split), least)
            return bool(offer.schedule.cost <= most * offer.graph.cost.sum())

        allowed = [[c for c in own if is_allowed(spec, c)] for spec, own in enumerate(offers)]
        for spec, own in enumerate(offers):
            if not allowed[spec]:  # Its transfers alone take that long.
                most = LOWEST_SLOWDOWN * min(offer.schedule.cost for offer in own)
                allowed[spec] = [offer for offer in own if offer.schedule.cost <= most]
        return self._memory_model.choose(allowed, room=0)  # Nothing fits, so it takes the lowest.

    def _first_that_fits(self, attempts: Iterable[Attempt], price: Price, room: int) -> list[C]:
        """If no attempt fits, the last one's lowest peak."""
        for forms, effort in attempts:
            chosen = self._memory_model.choose(self._offers(forms, effort, price), room)
            # Spills may fit the plain order where recomputing, which comes next, is faster.
            is_rash = effort is Effort.PLAIN and any(
                candidate.schedule.transfers for candidate in chosen
            )
            if self._memory_model.peak(chosen) <= room and not is_rash:
                break
        return chosen

    def _last_resort(self, lowest: list[C], limits: Limits) -> list[C]:
        """The choice that an error at a lower budget has named, or else that error.

        Kernels that were too large to measure have estimates that are far too high, so the error
        extrapolates. Times steer the search for schedules, so both go by estimated times.
        """
        assert limits.room is not None
        if not isinstance(costs := self._context.costs, Measured):
            raise self._failure(lowest, limits)
        attempt = (self._lowest_variants(), self._context.depth.efforts[-1])
        room, peak = limits.measuring_room(self.device), self._memory_model.peak
        price = partial(costs.extrapolated, tensors=self._tensors, room=max(room, LEEWAY_BYTES))
        again = self._first_that_fits([attempt], cache(price), limits.room)
        if limits.allow(peak(again)):
            price = partial(costs.untimed, tensors=self._tensors, room=room)
            again = self._first_that_fits([attempt], cache(price), limits.room)
        if not limits.allow(peak(again)):
            raise self._failure(min(lowest, again, key=peak), limits)
        return again

    def _failure(self, lowest: list[C], limits: Limits) -> DoesNotFit:
        assert limits.budget.bytes is not None
        peak = max(limits.peak(self._memory_model.peak(lowest)), limits.budget.bytes + 1)
        running, alive = self._memory_model.at_the_peak(lowest, limits.held)
        cause = f"At that peak, {running} with:\n{describe.as_lines(alive)}"
        if peak == limits.recording_peak:
            cause = "That peak comes from computing a value that the model's Python reads."
        if self._context.exact:
            cause += "\nexact=True rules out splitting, which reaches lower peaks."
        if blockers := self._blockers(lowest):
            cause += "\nIn the way of splitting:\n" + "\n".join(f"  {row}" for row in blockers)
        trace = self.variants[0].spec.trace
        lost = describe.lost_savings(trace.outline.models, lowest[0].variant)
        if lost := [*trace.lost_savings, *lost]:
            cause += "\nSavings that are off:\n" + "\n".join(f"  {row}" for row in lost)
        return DoesNotFit(limits.budget.bytes, peak, cause, lowest, lowest[0].allocations())

    def _blockers(self, chosen: Sequence[C]) -> list[str]:
        if self._context.exact:
            return []
        found = [
            blocker
            for own in self.variants
            for blocker in own.blockers(self._memory_model.peak(chosen))
        ]
        return describe.blocking(sorted(found, key=lambda blocker: -blocker.nbytes))

    def _forms(self, splits: Sequence[Sequence[Split]]) -> list[list[Variant]]:
        """For each spec, the variants with its splits, compact ones included."""
        pairs = zip(self.variants, splits)
        return [
            [form for split in own for form in variants.forms(split)] for variants, own in pairs
        ]

    def _offers(
        self, forms: Sequence[Sequence[Variant]], effort: Effort, price: Price
    ) -> list[list[C]]:
        def candidates(variant: Variant) -> list[C]:
            graph = price(variant.storage)
            schedules = self._context.scheduler.frontier(graph, effort)
            return self._candidates(variant, graph, schedules, effort is not Effort.PLAIN)

        return [
            [candidate for variant in own for candidate in candidates(variant)] for own in forms
        ]

    def _candidates(
        self, variant: Variant, graph: StepGraph, schedules: list[Schedule], recomputes: bool
    ) -> list[C]:
        seeds = self._memory_model.seeds(graph, variant) if recomputes else ()
        distinct = {schedule.order.tobytes(): schedule for schedule in (*schedules, *seeds)}
        ways = partial(self._memory_model.candidates, variant, graph)
        return [candidate for schedule in distinct.values() for candidate in ways(schedule)]
