"""The named pipeline schedules, such as 1F1B, and the job order of each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from lowtide.schedules import v_shape
from lowtide.schedules.jobs import BACKWARD, FORWARD, WEIGHTS, Job, Link, Load, Timetable
from lowtide.schedules.simulation import simulate

Order = Callable[[Timetable, Sequence[Load], Link], Sequence[Sequence[Job]]]
"""Takes a timetable without jobs, and returns each rank's jobs in order."""


class Recipe(NamedTuple):
    """How to build a named schedule. `chunks` is the stages per rank, or None for any number."""

    order: Order
    kinds: str = "FB"
    chunks: int | None = 1
    is_v: bool = False
    """Whether second chunks are placed in reverse rank order, so rank 0 also has the loss."""

    def placement(self, ranks: int, chunks: int) -> tuple[int, ...]:
        down = tuple(range(ranks))
        return down + down[::-1] if self.is_v else down * chunks


def timetable(name: str, ranks: int, chunks: int, loads: Sequence[Load], link: Link) -> Timetable:
    recipe = SCHEDULES[name]
    blank = Timetable(recipe.placement(ranks, chunks), len(loads), recipe.kinds, [[]] * ranks)
    return blank._replace(jobs=recipe.order(blank, loads, link))


def _in_turns(warm_up: Callable[[int, int], int]) -> Order:
    """An order of warm-up forwards, then alternating forwards and backwards.

    `warm_up` takes the number of later ranks, and of forwards before the last chunk starts.
    """

    def order(table: Timetable, loads: Sequence[Load], link: Link) -> list[list[Job]]:
        ranks, count = len(table.jobs), table.micro_batches
        # A round with fewer micro-batches than ranks would deadlock, so spread the remainder.
        rounds = max(count // ranks, 1)
        borders = [-(-count * i // rounds) for i in range(rounds + 1)]
        longest = -(-count // rounds)

        def sweep(kind: str, stages: range) -> list[Job]:
            spans = pairwise(borders)
            return [Job(kind, s, j) for span in spans for s in stages for j in range(*span)]

        jobs = []
        for rank in range(ranks):
            stages = range(rank, len(table.placement), ranks)
            forwards, backwards = sweep(FORWARD, stages), sweep(BACKWARD, stages[::-1])
            ahead = min(warm_up(ranks - 1 - rank, (len(stages) - 1) * longest), len(forwards))
            turns = [job for pair in zip(forwards[ahead:], backwards) for job in pair]
            jobs.append(forwards[:ahead] + turns + backwards[len(forwards) - ahead :])
        return jobs

    return order


_one_by_one = _in_turns(lambda later, lead: later)
_twice_ahead = _in_turns(lambda later, lead: lead + 2 * later)


def _late_weights(table: Timetable, loads: Sequence[Load], link: Link) -> list[list[Job]]:
    """1F1B, in which rank r computes the weights' gradients r micro-batches late."""
    jobs = []
    for rank, whole in enumerate(_one_by_one(table, loads, link)):
        own, late = [], [Job(WEIGHTS, rank, j) for j in reversed(range(table.micro_batches))]
        for job in whole:
            own.append(job)
            if job.kind == BACKWARD and job.micro_batch >= rank:
                own.append(late.pop())
        jobs.append(own + late[::-1])
    return jobs


def _faster_v(fixed: Callable[[Timetable], list[list[Job]]], most: Callable[[int], int]) -> Order:
    """The faster of a fixed order, which suits balanced stages, and a greedy one."""

    def order(table: Timetable, loads: Sequence[Load], link: Link) -> list[list[Job]]:
        both = (fixed(table), v_shape.greedy(table, loads, link, most(len(table.jobs))))
        return min(both, key=lambda jobs: simulate(table._replace(jobs=jobs), loads, link).seconds)

    return order


SCHEDULES = {
    "1f1b": Recipe(_one_by_one),
    "fthenb": Recipe(_in_turns(lambda later, lead: 2**62)),
    "eager1f1b": Recipe(_twice_ahead),
    "zbh1": Recipe(_late_weights, "FBW"),
    "vpp": Recipe(_twice_ahead, chunks=None),
    "zbv": Recipe(_faster_v(v_shape.even, lambda ranks: 2 * ranks), "FBW", chunks=2, is_v=True),
    "vhalf": Recipe(_faster_v(v_shape.tight, lambda ranks: ranks + 2), "FBW", chunks=2, is_v=True),
}
