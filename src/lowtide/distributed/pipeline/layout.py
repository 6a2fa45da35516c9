"""Assigns parameters to stages, and finds the matching cuts in any recorded forward."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from lowtide.distributed.pipeline.stages import Backbone
from lowtide.errors import ArgumentError
from lowtide.schedules.orders import SCHEDULES


class StageLayout(NamedTuple):
    """A schedule and each stage's parameters. It is chosen once, for steps of every shape."""

    schedule: str
    ranks: int
    reads: list[list[list[int]]]
    """For each stage, the numbers of the parameters that each of its ops reads, in order."""

    @staticmethod
    def at(schedule: str, ranks: int, backbone: Backbone, firsts: Sequence[int]) -> StageLayout:
        """`firsts` are the parameter reads with which the second and later stages begin."""
        spans = pairwise([0, *firsts, len(backbone.reads)])
        return StageLayout(schedule, ranks, [backbone.reads[start:end] for start, end in spans])

    @property
    def chunks(self) -> int:
        return len(self.reads) // self.ranks

    @property
    def placement(self) -> tuple[int, ...]:
        return SCHEDULES[self.schedule].placement(self.ranks, self.chunks)

    def holders(self, count: int) -> list[list[int]]:
        """The stages holding each of `count` parameters. An unread one goes with the one before."""
        stages: list[set[int]] = [set() for _ in range(count)]
        for stage, reads in enumerate(self.reads):
            for number in (number for read in reads for number in read):
                stages[number].add(stage)
        return list(accumulate(map(sorted, stages), lambda a, b: b or a[:1], initial=[0]))[1:]

    def borders(self, backbone: Backbone, names: Sequence[str]) -> list[int]:
        """Where to cut a forward, which need not be the one that this layout was chosen for."""
        if backbone.reads == [read for reads in self.reads for read in reads]:
            firsts = list(accumulate(map(len, self.reads[:-1])))
        else:
            firsts = self._firsts(backbone, names)
        borders = [backbone.border(first) for first in firsts]
        if np.isinf(backbone.widths[borders]).any():
            raise _changed("updates a buffer that two stages read")
        return borders

    def _firsts(self, backbone: Backbone, names: Sequence[str]) -> list[int]:
        holders, firsts = self.holders(len(names)), list[int]()
        for at, read in enumerate(backbone.reads):
            stage = len(firsts)
            able = [
                s for s in holders[read[0]] if s >= stage and all(s in holders[n] for n in read)
            ]
            if not able:
                raise _changed(f"reads {names[read[0]]} outside the stages that hold it")
            # Layers that share their parameters could all stay on the first stage.
            is_full = at - (firsts[-1] if firsts else 0) >= len(self.reads[stage])
            following = stage + 1 if is_full and able[:2] == [stage, stage + 1] else able[0]
            firsts += [at] * (following - stage)
        return firsts + [len(backbone.reads)] * (len(self.reads) - 1 - len(firsts))


def _changed(how: str) -> ArgumentError:
    return ArgumentError(
        f"this call {how}, unlike the one for which the pipeline was cut. Prepare a new step with "
        "a batch that takes every path of the model."
    )


def named_firsts(backbone: Backbone, cuts: Sequence[str]) -> list[int]:
    """For each module in `cuts`, the index of the first parameter read in or after it."""
    firsts: list[int] = []
    for name in cuts:
        inside = (f"{op.origin.module}.".startswith(f"{name}.") for op in backbone.ops)
        start = next((at for at, is_inside in enumerate(inside) if is_inside), None)
        if start is None:
            raise ArgumentError(f"cuts= names {name!r}, but the step calls no module of that name")
        first = int(np.searchsorted(backbone.readers, start))
        if not (firsts[-1] if firsts else 0) < first < len(backbone.readers):
            raise ArgumentError(
                f"the cut at {name!r} leaves a stage without parameters. Give the cuts in the "
                "order in which the modules run."
            )
        if np.isinf(backbone.widths[backbone.border(first)]):
            raise ArgumentError(
                f"cannot cut at {name!r}: the model updates a buffer that both sides use. Cut "
                "before its first use or after its last."
            )
        firsts.append(first)
    return firsts
