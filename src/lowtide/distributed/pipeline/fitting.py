"""Splits and recomputation for the stages of one rank, so that together they fit its budget."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from lowtide.compiler.build import Variant
from lowtide.compiler.scheduler import LOWEST_SLOWDOWN, searched_frontier
from lowtide.compiler.spec import Fusion
from lowtide.compiler.variants import Variants
from lowtide.distributed.pipeline.bodies import Body
from lowtide.distributed.pipeline.ledger import PAUSED, Way, requests, ways
from lowtide.distributed.pipeline.program import PipelineProgram
from lowtide.distributed.pipeline.stage_spec import StageSpec
from lowtide.lower import StepGraph
from lowtide.planner.seeds import seeds
from lowtide.schedules import WEIGHTS
from lowtide.split import WHOLE, Split
from lowtide.target import Target

Price = Callable[[Body, Variant], StepGraph]
"""The graph of a stage, with the costs that a plan may rest on."""
Orders = Callable[[Variant, StepGraph], list[np.ndarray]]


def _plain(variant: Variant, graph: StepGraph) -> list[np.ndarray]:
    return [np.arange(len(graph), dtype=np.int32)]


def _seeded(variant: Variant, graph: StepGraph) -> list[np.ndarray]:
    """What waits at the first pause counts once for each micro-batch under way."""
    found = [*seeds(graph, requests(variant)[2]), *(seeds(graph) if variant.pieces else ())]
    return _plain(variant, graph) + [schedule.order for schedule in found]


def _searched(variant: Variant, graph: StepGraph) -> list[np.ndarray]:
    return _seeded(variant, graph) + [schedule.order for schedule in searched_frontier(graph)]


class Fitting:
    def __init__(
        self,
        pipeline: PipelineProgram,
        rank: int,
        price: Price,
        exact: bool,
        fusion: Fusion,
        target: Target,
    ) -> None:
        self.programs = list(pipeline.programs(rank))
        self.ledger = pipeline.ledger(rank)
        self.jobs = [StageSpec.of(body, pipeline.stages[body][s]) for body, s in self.programs]
        self.variants = [Variants(job, target, fusion) for job in self.jobs]
        self._defers, self._price, self._exact = WEIGHTS in pipeline.table.kinds, price, exact

    def plain(self) -> list[Way]:
        """With nothing split or recomputed."""
        return self.ledger.choose(self._offers([[WHOLE]] * len(self.jobs), _plain), math.inf)

    def within(self, room: int, known: Sequence[Split] | None) -> list[Way]:
        """If nothing fits, the ways with the lowest peak. `known` splits suited another size."""
        for splits, orders in self._attempts(room, known):
            chosen = self.ledger.choose(self._offers([[each] for each in splits], orders), room)
            if self.ledger.peak(chosen) <= room:
                return chosen
        return self.ledger.choose(self._leanest(), room)

    def lowest(self) -> list[Way]:
        plain = [min(way.cost for way in own) for own in self._leanest(_plain)]
        pairs = zip(self._leanest(), plain)
        offers = [[way for way in own if way.cost <= LOWEST_SLOWDOWN * cost] for own, cost in pairs]
        return self.ledger.choose(offers, 0)

    def _attempts(
        self, room: int, known: Sequence[Split] | None
    ) -> Iterator[tuple[Sequence[Split], Orders]]:
        whole = [WHOLE] * len(self.jobs)
        is_roomy = (
            self.ledger.peak(self._estimate([[WHOLE]] * len(whole), _plain, math.inf)) <= room
        )
        if is_roomy:
            yield whole, _plain
        if known:
            yield known, _seeded
        yield (whole if is_roomy or self._exact else self._splits(room)), _searched

    def _splits(self, room: int) -> list[Split]:
        """These change rounding, so they follow from estimates and never from timings."""
        under_way = 1 + int(self.ledger.counts[:, :, PAUSED:].sum((1, 2)).max())
        candidates = [
            list(dict.fromkeys([WHOLE, each.ranked(room)[0], each.ranked(room / under_way)[0]]))
            for each in self.variants
        ]
        return [way.variant.strategy.split for way in self._estimate(candidates, _seeded, room)]

    def _estimate(
        self, splits: Sequence[Sequence[Split]], orders: Orders, room: float
    ) -> list[Way]:
        offers = [
            [w for s in own for w in self._ways(each.get(s), each.estimated(s), orders)]
            for each, own in zip(self.variants, splits)
        ]
        return self.ledger.choose(offers, room)

    def _leanest(self, orders: Orders = _searched) -> list[list[Way]]:
        """The same at every budget, so that the peak that an error names is one that works."""
        splits = [{WHOLE: 0, WHOLE if self._exact else each.lowest: 0} for each in self.variants]
        return self._offers([list(own) for own in splits], orders)

    def _offers(self, splits: Sequence[Sequence[Split]], orders: Orders) -> list[list[Way]]:
        offers = []
        for (body, _), each, own in zip(self.programs, self.variants, splits):
            forms = [v for s in own for v in ([each.get(s)] if orders is _plain else each.forms(s))]
            offers.append([w for v in forms for w in self._ways(v, self._price(body, v), orders)])
        return offers

    def _ways(self, variant: Variant, graph: StepGraph, orders: Orders) -> Iterator[Way]:
        return ways(variant, graph, orders(variant, graph), self._defers)
