"""Chooses how to split a step, from bytes and operation counts.

Timings play no part, so every run and every rank splits, and therefore rounds, alike.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from itertools import islice

from lowtide.autodiff.templates import registered_rules
from lowtide.compiler.build import StepBuilder, Variant
from lowtide.compiler.scheduler import LOWEST_SLOWDOWN
from lowtide.compiler.spec import Fusion, StepSpec, Strategy
from lowtide.cost.estimate import overhead
from lowtide.lower import StepGraph
from lowtide.planner import Schedule
from lowtide.planner.routing import fastest_within
from lowtide.planner.search import NO_SEARCH, frontier
from lowtide.split import WHOLE, Split
from lowtide.split.axes import declared
from lowtide.split.blockers import Blocker, find_blockers
from lowtide.split.recipe import batch_size, storage_bytes
from lowtide.support import disk
from lowtide.target import Target

_WORTH_SPLITTING = 0.03
"""More pieces must save this share of the time."""
_WORTH_LOWERING = 0.05
"""For "min", more pieces must save this share of the peak."""
_NOT_WORTH_LOWERING = 512 << 10
_SMALLEST_TILE = 4 << 10
_TILES_IN_THE_ROOM = 4
_TILES_AT_THE_PEAK = 8
_HALVINGS = 3
_OPS_PER_FORWARD_OP = 3
"""The ops of a whole step for each op of its forward."""
_MOST_SEARCHED_OPS = 30_000
"""A search ends once the splits that it tried have so many forward ops in all."""
_SHARE_THAT_BLOCKS = 1 / 8
_TRIES_A_SLICING = 2
_FRONTIER_SHARES = (1 / 2, 1 / 4, 1 / 8, 1 / 16)
_NEAR_MISS = 1.05
"""A fallback that needs more than this share of the room is not tried with other tiles."""


class Variants:
    """Builds one spec's program under each split, and ranks the splits by estimated costs."""

    def __init__(
        self, spec: StepSpec, target: Target, fusion: Fusion, most_ops: float = math.inf
    ) -> None:
        """Once the splits tried have `most_ops` forward ops in all, only `fallback` is left."""
        self.spec, self._target, self._fusion, self._ops_left = spec, target, fusion, most_ops
        self.rates = target.rates
        self._builder = StepBuilder(spec, target)
        self._tried: set[Split] = set()
        self._built: dict[Strategy, Variant] = {}
        self._estimated: dict[Split, StepGraph] = {}
        self._outlooks: dict[Split, list[Schedule]] = {}
        sizes = [storage_bytes(op) for op in self._builder.forward.ops]
        self.activation_bytes, self._largest = max(sum(sizes), 1), max(sizes, default=0)

    def get(self, split: Split, compact: bool = False) -> Variant:
        strategy = Strategy(split, compact, self._fusion)
        if strategy not in self._built:
            self._built[strategy] = self._builder.build(strategy)
        return self._built[strategy]

    def forms(self, split: Split) -> Iterator[Variant]:
        """The variant with this split, and its compact form if it has one."""
        yield (direct := self.get(split))
        if direct.can_compact:
            yield self.get(split, compact=True)

    @cached_property
    def plain(self) -> Schedule:
        """An estimate of the step with nothing split or recomputed."""
        return Schedule.plain(self.estimated(WHOLE))

    def estimated(self, split: Split) -> StepGraph:
        if split not in self._estimated:
            self._estimated[split] = self.get(split).storage.estimated(self.rates)
        return self._estimated[split]

    def outlook(self, split: Split) -> list[Schedule]:
        """A quick frontier of this split, on estimated costs."""
        if split not in self._outlooks:
            self._outlooks[split] = frontier(self.estimated(split), NO_SEARCH)
        return self._outlooks[split]

    def _cost(self, split: Split, room: float) -> float:
        best = fastest_within(self.estimated(split), self.outlook(split), room)
        return best.cost if best.peak <= room else math.inf

    def _slicings(self, factor: int) -> Iterator[int]:
        """Rising numbers of slices, as even as they can be."""
        yield 1
        batch, wanted, last = self.batch, 1, 1
        while wanted < batch:
            wanted = min(wanted * factor, batch)
            if (slices := -(-batch // -(-batch // wanted))) > last:
                yield (last := slices)

    def _likeliest(self, slicings: Iterable[int], guess: Callable[[int], float]) -> list[int]:
        """As many `slicings` as a search can afford to build: those with the lowest guesses."""
        count = max(_MOST_SEARCHED_OPS // (_TRIES_A_SLICING * self._made_ops(WHOLE) + 1), 1)
        return sorted(sorted(slicings, key=lambda slices: (guess(slices), -slices))[:count])

    def _guessed_cost(self, slices: int, room: float) -> float:
        """The cost in so many slices, from the whole step's cost with so many times the room."""
        scaled = room + (slices - 1) * self._spare(room)
        return self._cost(WHOLE, scaled) + (slices - 1) * self._cost_of_a_slice

    @cached_property
    def _cost_of_a_slice(self) -> float:
        """What each further slice costs: every op's overhead, and passes over the weights."""
        weights = sum(value.type.nbytes for value in (*self.spec.forward.inputs, *self.spec.wrt))
        return overhead(len(self.estimated(WHOLE)), 2 * weights, self.rates)

    @cached_property
    def batch(self) -> int:
        """The length of the axis along which the step can be sliced, or 1 if there is none."""
        return batch_size(self._builder.forward)

    def _tilings(
        self, slices: int, first: float, factor: int, tried: list[Split]
    ) -> Iterator[Split]:
        """The tilings that the search can still afford to build. `tried` are its splits so far."""
        for split in self._all_tilings(slices, first, factor):
            if sum(map(self._made_ops, tried)) >= _MOST_SEARCHED_OPS:
                return
            if split not in self._tried:
                if self._made_ops(WHOLE) > self._ops_left:
                    return
                self._ops_left -= self._made_ops(split)
                self._tried.add(split)
            tried.append(split)
            yield split

    def _made_ops(self, split: Split) -> int:
        """The size of the program with this split, in forward ops."""
        return len(self.get(split).storage.program.ops) // _OPS_PER_FORWARD_OP

    def _all_tilings(self, slices: int, first: float, factor: int) -> Iterator[Split]:
        """Ever smaller tiles, after the slices alone if no tensor is larger than `first`."""
        size, largest = 1 << int(math.log2(max(first, 1))), self._largest // slices
        if size >= largest and slices > 1:
            yield Split(slices)
        while size >= largest and size:
            size //= 2
        for _ in range(_HALVINGS):
            if size >= _SMALLEST_TILE:
                yield Split(slices, size)
            size //= factor

    def _spare(self, room: float) -> float:
        return room - self.spec.lasting_bytes

    def fallback(self, room: float, sliced: bool) -> Split:
        """A split in one slice, or in the most, that `ranked` tries if no other fits.

        A step that fits with it is sure to get a plan, however few splits may be tried.
        """
        slices = self.batch if sliced else 1
        tile = self._spare(room) / _TILES_IN_THE_ROOM
        tried = []
        for size in (tile / 2, tile):
            tried.append(split := next(self._all_tilings(slices, size, 2), WHOLE))
            if not room < self.least_peak(split) <= _NEAR_MISS * room:
                break
        return min(tried if sliced else [*tried, WHOLE], key=self.least_peak)

    def least_peak(self, split: Split) -> int:
        """An estimate of the smallest room that this split fits, at any cost in time."""
        return fastest_within(self.estimated(split), self.outlook(split), 0).peak

    def ranked(self, room: float) -> list[Split]:
        """The splits that seem to fit, from the fastest. `WHOLE` is among them in any case."""
        if self.plain.peak <= room:
            return [WHOLE]
        if self._ops_left < math.inf:  # What is tried here counts against later tries.
            return self._rank(room)
        rows = disk.remembered("splits", (self._identity, room), lambda: self._rank(room))
        return [Split(*row) for row in rows]

    @cached_property
    def _identity(self) -> str:
        return repr((self.spec.key, self._fusion, self._target, [*registered_rules], declared))

    def _rank(self, room: float) -> list[Split]:
        costs = {WHOLE: self._cost(WHOLE, room)}
        good_enough, best = (1 + _WORTH_SPLITTING) * self.plain.cost, WHOLE
        spare, tried = self._spare(room), list[Split]()
        if costs[WHOLE] <= good_enough or spare <= 0:
            return [WHOLE]
        for slices in self._likeliest(self._slicings(2), partial(self._guessed_cost, room=room)):
            earlier, previous = best, math.inf
            for split in self._tilings(slices, spare / _TILES_IN_THE_ROOM, 2, tried):
                costs[split] = cost = self._cost(split, room)
                if cost < (1 - _WORTH_SPLITTING) * costs[best]:
                    best = split
                # With slices, the first tiles that fit will do.
                is_final = slices > 1 or cost >= (1 - _WORTH_SPLITTING) * previous
                if cost <= good_enough or (is_final and cost < math.inf):
                    break
                if self.least_peak(split) - room > _TILES_AT_THE_PEAK * (split.tile_bytes or room):
                    break  # What is in the way is no tile.
                previous = cost
            is_stuck = slices > 2 and best == earlier and costs[best] < math.inf
            if costs[best] <= good_enough or is_stuck:
                break
        if costs[best] == math.inf:
            for sliced in (True, False):
                if self.least_peak(split := self.fallback(room, sliced)) <= room:
                    return [split, WHOLE]
        fitting = [split for split, cost in costs.items() if cost < math.inf]
        others = sorted(fitting, key=costs.__getitem__)[:2]
        return list(dict.fromkeys([best, *others, WHOLE]))

    def lowest_peak(self, split: Split) -> float:
        allowed = LOWEST_SLOWDOWN * self.plain.cost
        bearable = [each for each in self.outlook(split) if each.cost <= allowed]
        return fastest_within(self.estimated(split), bearable, 0).peak if bearable else math.inf

    @cached_property
    def lowest(self) -> Split:
        """The split with the lowest estimated peak, at a bearable cost in time."""
        peak = self.lowest_peak
        best, tried = WHOLE, list[Split]()
        least_saving = self._target.least_saving
        if peak(WHOLE) < max(_NOT_WORTH_LOWERING, least_saving):
            return WHOLE
        bearable = 1 + (LOWEST_SLOWDOWN - 1) * self.plain.cost / self._cost_of_a_slice
        for slices in self._likeliest(self._slicings(4), lambda slices: max(slices, bearable)):
            earlier, previous = best, math.inf
            for split in self._tilings(slices, self._largest, 4, tried):
                if peak(split) < (1 - _WORTH_LOWERING) * peak(best):
                    best = split
                if peak(split) >= (1 - _WORTH_LOWERING) * previous:
                    break
                previous = peak(split)
            if slices > 1 and best == earlier:
                break
        if best.slices == 1 and 2 in self._slicings(2):  # More slices may just have been too slow.
            for split in islice(self._tilings(2, best.tile_bytes or self._largest, 4, tried), 1):
                best = split if peak(split) < (1 - _WORTH_LOWERING) * peak(best) else best
        if self._ops_left < math.inf:  # `ranked` may have used up all the tries.
            best = min([best, *self._outlooks], key=peak)
        return WHOLE if peak(WHOLE) - peak(best) < least_saving else best

    def blockers(self, peak: int) -> list[Blocker]:
        """The ops in the way of splitting that matter at this peak."""
        return find_blockers(self._builder.forward, _SHARE_THAT_BLOCKS * peak, self.batch > 1)

    def spread(self) -> list[Split]:
        """Splits that between them suit all budgets."""
        ranked = [self.ranked(share * self.plain.peak)[0] for share in _FRONTIER_SHARES]
        return list(dict.fromkeys([WHOLE, *ranked, self.lowest]))

    def slowdown(self, split: Split) -> float:
        """The time of this split over the whole step's, with nothing recomputed."""
        return float(self.estimated(split).cost.sum() / self.estimated(WHOLE).cost.sum())
