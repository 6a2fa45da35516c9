"""Chooses a pipeline's cuts and schedule from bytes and operation counts, never from timings."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lowtide.compiler.budget import OPTIMIZER_COPIES
from lowtide.distributed.pipeline.layout import StageLayout, named_firsts
from lowtide.distributed.pipeline.options import Pipeline
from lowtide.distributed.pipeline.profile import Profile
from lowtide.distributed.pipeline.stages import Backbone
from lowtide.errors import ArgumentError
from lowtide.parameters.gradients import total_bytes
from lowtide.schedules import BACKWARD, FORWARD, Load, Timetable
from lowtide.schedules.orders import SCHEDULES, timetable
from lowtide.schedules.simulation import simulate
from lowtide.support.sizes import format_size
from lowtide.target import Target

_SIMULATED_JOBS = 40_000
"""How many jobs the search may simulate for each schedule."""
_BALANCING_TRIES = 4_000
_WORTH_PREFERRING = 0.01
"""A schedule that is later in the list must save this share of the time."""
_MOST_TRIED = 3
_NEIGHBOURS = 4
_LEAST_SHARE = 0.4
"""The least share of a stage's activations that its backward is assumed to need at once."""
_LEANEST = ("1f1b", "vhalf", "vpp")

Cuts = tuple[int, ...]
"""Indices into the places where a stage may begin."""


class Estimate(NamedTuple):
    """The estimated time of some cuts, and the bytes by which they miss two memory limits."""

    overflow: float
    """Weights, gradients and optimizer state beyond a device's memory."""
    excess: float
    """The step's peak beyond a rank's budget, however much it recomputes."""
    seconds: float


class CutSearch:
    """A local search for cuts. `rooms` are the ranks' budgets, `capacities` their device memory."""

    def __init__(
        self,
        backbone: Backbone,
        options: Pipeline,
        micro_batches: int,
        target: Target,
        rooms: Sequence[float],
        capacities: Sequence[float],
    ) -> None:
        self._backbone, self._options, self._micro_batches = backbone, options, micro_batches
        self._profile, self._link = Profile(backbone, target), target.link
        self._ranks, self._rooms, self._capacities = len(rooms), rooms, capacities
        body = backbone.body
        self._sizes = {number: value.type.nbytes for value, number in body.weights.items()}
        self._gradients = {body.weights[value]: total_bytes(value.type) for value in body.trained}
        self._firsts = self._places()
        self._borders = [backbone.border(first) for first in self._firsts]

    def _places(self) -> list[int]:
        """The parameter reads that may begin a stage, preferring cuts that few bytes cross."""
        backbone = self._backbone
        if self._options.cuts is not None:
            return named_firsts(backbone, self._options.cuts)
        most = self._ranks * max(chunks for _, chunks in self._options.candidates(self._ranks))
        # A last stage of a tied head alone could leave all weights on one rank.
        *earlier, last = backbone.reads or [[]]
        is_tied = len(earlier) >= most and {n for read in earlier for n in read}.issuperset(last)
        firsts = np.arange(1, len(backbone.readers) - is_tied)
        widths = backbone.widths[[backbone.border(first) for first in firsts.tolist()]]
        near = [widths[max(i - _NEIGHBOURS, 0) : i + _NEIGHBOURS].min() for i in range(len(widths))]
        narrow = firsts[np.isfinite(widths) & (widths <= 2 * np.array(near))]
        return (narrow if len(narrow) >= 2 * most else firsts[np.isfinite(widths)]).tolist()

    def layouts(self, wants_lowest: bool, must_fit: bool) -> list[StageLayout]:
        """Layouts to try, fastest first. The last needs the least memory, whatever the budget."""
        candidates = self._options.candidates(self._ranks)
        possible = [(n, c) for n, c in candidates if c * self._ranks <= len(self._firsts) + 1]
        if not possible:
            stages = self._ranks * min(chunks for _, chunks in candidates)
            raise ArgumentError(
                f"the pipeline has {stages} stages on {self._ranks} ranks, but the model can fill "
                f"only {len(self._firsts) + 1}: each needs a layer with weights. Use fewer stages."
            )
        leanest = next(
            (pair for name in _LEANEST for pair in possible if pair[0] == name), possible[0]
        )
        found = [] if wants_lowest else [self._best(*pair, self._rooms) for pair in possible]
        order = sorted(
            range(len(found)),
            key=lambda i: (*found[i][0][:2], found[i][0].seconds * (1 + _WORTH_PREFERRING) ** i),
        )
        chosen = [*(found[i] for i in order[:_MOST_TRIED]), self._best(*leanest, [0] * self._ranks)]
        if fitting := [layout for estimate, layout in chosen if not estimate.overflow]:
            return fitting
        if not must_fit:
            return [min(chosen, key=lambda pair: pair[0].overflow)[1]]
        raise ArgumentError(
            "weights, gradients and optimizer state do not fit devices of "
            f"{format_size(int(min(self._capacities)))}: with the best cuts, a rank is over by "
            f"{format_size(int(min(estimate.overflow for estimate, _ in chosen)))}. Use more ranks."
        )

    def _best(self, name: str, chunks: int, rooms: Sequence[float]) -> tuple[Estimate, StageLayout]:
        placement = SCHEDULES[name].placement(self._ranks, chunks)
        cuts = self._descend(
            self._even(len(placement)), self._imbalance(placement), _BALANCING_TRIES
        )
        tries = _SIMULATED_JOBS // (3 * len(placement) * self._micro_batches)
        cuts = self._descend(cuts, lambda trial: self._estimate(name, trial, rooms), tries)
        layout = StageLayout.at(name, self._ranks, self._backbone, [self._firsts[i] for i in cuts])
        return self._estimate(name, cuts, rooms), layout

    def _even(self, stages: int) -> Cuts:
        """Cuts of equal work, placed from the end since a head can exceed a stage's share."""
        *elapsed, left = self._profile.elapsed([*self._borders, len(self._backbone.ops)])
        cuts, above = [], len(elapsed)
        for count in range(stages, 1, -1):
            target = left * (count - 1) / count
            above = min(range(count - 2, above), key=lambda i: abs(elapsed[i] - target))
            cuts.append(above)
            left = elapsed[above]
        return tuple(cuts[::-1])

    def _imbalance(self, placement: Sequence[int]) -> Callable[[Cuts], tuple[float, ...]]:
        elapsed = self._profile.elapsed([0, *self._borders, len(self._backbone.ops)])

        def imbalance(cuts: Cuts) -> tuple[float, ...]:
            stages = np.diff(elapsed[[0, *(cut + 1 for cut in cuts), -1]])
            ranks = np.bincount(placement, stages)
            return (float(ranks @ ranks + 0.1 * stages @ stages),)

        return imbalance

    def _descend(self, cuts: Cuts, rate: Callable[[Cuts], tuple[float, ...]], tries: int) -> Cuts:
        seen, best = {cuts}, rate(cuts) if tries > 1 else ()
        while len(seen) < tries:
            for moved in self._moves(cuts):
                if moved not in seen and len(seen) < tries:
                    seen.add(moved)
                    if (rating := rate(moved)) < best:
                        cuts, best = moved, rating
                        break
            else:
                break
        return cuts

    def _moves(self, cuts: Cuts) -> Iterator[Cuts]:
        """Shift a run of cuts, or move two mirrored ones towards or away from each other."""
        count = len(cuts)
        runs = [(i, i + 1) for i in range(count)] + [(i, i + 2) for i in range(count - 1)]
        runs += [span for i in range(count) for span in ((0, i + 1), (i, count))]
        shifts = [[int(start <= i < end) for i in range(count)] for start, end in runs]
        shifts += [
            [(j == i) - (j == count - 1 - i) for j in range(count)] for i in range(count // 2)
        ]
        for step in (1, -1, 2, -2, 3, -3, 6, -6):
            for shift in shifts:
                moved = tuple(cut + step * offset for cut, offset in zip(cuts, shift))
                if all(a < b for a, b in pairwise([-1, *moved, len(self._firsts)])):
                    yield moved

    def _estimate(self, name: str, cuts: Cuts, rooms: Sequence[float]) -> Estimate:
        borders = [self._borders[cut] for cut in cuts]
        widths = [0, *map(int, self._backbone.widths[borders])]
        inbox = {(FORWARD, s): [(s - 1, widths[s])] for s in range(1, len(widths))}
        inbox |= {(BACKWARD, s - 1): [(s, widths[s])] for s in range(1, len(widths))}
        seconds, saved = self._profile.seconds(borders), self._profile.saved(borders)
        loads = [Load(seconds, inbox)] * self._micro_batches
        table = timetable(name, self._ranks, len(widths) // self._ranks, loads, self._link)
        layout = StageLayout.at(name, self._ranks, self._backbone, [self._firsts[i] for i in cuts])
        overflow = excess = 0.0
        for rank, (room, capacity) in enumerate(zip(rooms, self._capacities)):
            stages = [stage for stage, holder in enumerate(table.placement) if holder == rank]
            held = {number for stage in stages for read in layout.reads[stage] for number in read}
            trained = held & self._gradients.keys()
            gradients = sum(self._gradients[number] for number in trained)
            lasting = sum(self._sizes[n] * (1 + OPTIMIZER_COPIES * (n in trained)) for n in held)
            overflow = max(overflow, lasting + gradients - capacity)
            spare = min(room, capacity - lasting) - gradients
            least = _most_held(table, rank, widths) + _LEAST_SHARE * max(saved[s] for s in stages)
            excess = max(excess, least - spare)
            redone = min(max(1 - spare / max(_most_held(table, rank, saved), 1), 0), 1)
            for stage in stages if math.isfinite(spare) else ():
                seconds[BACKWARD, stage] += redone * seconds[FORWARD, stage]
        return Estimate(overflow, excess, simulate(table, loads, self._link).seconds)


def _most_held(table: Timetable, rank: int, sizes: Sequence[float]) -> float:
    held = most = 0.0
    for kind, stage, _ in table.jobs[rank]:
        held += sizes[stage] * ((kind == FORWARD) - (kind == table.kinds[-1]))
        most = max(most, held)
    return most
