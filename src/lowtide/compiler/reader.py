"""Computes the values that a model's Python reads, within the budget."""

from __future__ import annotations

from torch import Tensor

from lowtide.backends.base import kernel_settings
from lowtide.compiler.budget import Budget
from lowtide.compiler.costs import Measured
from lowtide.compiler.scheduler import Effort, Scheduler
from lowtide.ir import Program
from lowtide.ir.placement import main_device
from lowtide.lower import Code, Run, StorageGraph, generate
from lowtide.passes import strip_marks
from lowtide.planner import Graph, Schedule
from lowtide.support.caching import BoundedCache

_OPTIONAL_SHARE = 0.8
"""What reads keep for later ones must leave room for what the recording has yet to allocate."""


class Reader:
    """Compiles and runs the part of a forward that a value read, such as `.item()`, needs."""

    def __init__(self) -> None:
        self._scheduler, self._costs = Scheduler(), Measured()
        self._compiled: BoundedCache[tuple[Code, int]] = BoundedCache(64)
        self._seen: BoundedCache[bool] = BoundedCache(64)

    def read(
        self, program: Program, budget: Budget, held: int, spare: int | None
    ) -> tuple[list[Tensor], int] | None:
        """The outputs of a forward-only program, and its peak; see `record.reads.Evaluator`.

        A program that cannot fit still runs, at its lowest peak. The step will then fail, but
        it must be recorded to its end to tell which budget would work.
        """
        key = (program.key(), held, spare, budget, kernel_settings())
        known = self._compiled.get(key) or self._compile(program, budget, held, spare)
        if known is None:
            return None
        code, peak = self._compiled.put(key, known)
        _, (outputs, _) = Run(code, [program.state[value] for value in program.inputs]).resume()
        return [tensor.detach() for tensor in outputs], peak

    def _compile(
        self, program: Program, budget: Budget, held: int, spare: int | None
    ) -> tuple[Code, int] | None:
        quick = bool(self._seen.get(program.structure()))
        self._seen.put(program.structure(), True)
        storage = StorageGraph(strip_marks(program), main_device(program))
        room = budget.limit(storage.device) - held
        graph = self._costs.graph(storage, program.state, room, quick)
        if spare is not None and Schedule.plain(graph).peak + spare > _OPTIONAL_SHARE * room:
            return None
        if (schedule := self._within(graph, room, quick)).peak > room:
            more_room = max(room, self._costs.room_after_failure(storage.device))
            graph = self._costs.graph(storage, program.state, more_room, quick)
            schedule = self._within(graph, room, quick)
        return generate(storage, graph, schedule.order), schedule.peak + held

    def _within(self, graph: Graph, room: float, quick: bool) -> Schedule:
        """The fastest schedule that fits `room`; if none does, the one with the lowest peak."""
        for effort in list(Effort) if quick else [Effort.PLAIN, Effort.SEARCHED]:
            front = self._scheduler.frontier(graph, effort)
            if fitting := [schedule for schedule in front if schedule.peak <= room]:
                return fitting[-1]
        return front[0]
