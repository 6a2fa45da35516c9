"""Computes the values that a model's Python reads, within the budget."""

from __future__ import annotations

from torch import Tensor

from lowtide.backends.base import kernel_settings
from lowtide.compiler.budget import Budget, room_after_failure
from lowtide.compiler.scheduler import Scheduler, costed
from lowtide.ir import Program
from lowtide.ir.placement import main_device
from lowtide.lower import Code, Run, StorageGraph, generate
from lowtide.passes import strip_marks
from lowtide.planner import Schedule
from lowtide.support.caching import BoundedCache

_OPTIONAL_SHARE = 0.8
"""What reads keep for later ones must leave room for what the recording has yet to allocate."""


class Reader:
    def __init__(self) -> None:
        self._scheduler = Scheduler()
        self._compiled: BoundedCache[tuple[Code, int]] = BoundedCache(64)
        self._seen: BoundedCache[bool] = BoundedCache(64)

    def read(
        self, program: Program, budget: Budget, held: int, spare: int | None
    ) -> tuple[list[Tensor], int] | None:
        """The outputs of a forward-only program, and its peak; see `record.reads.Evaluator`.

        If it cannot fit, it runs at its lowest peak all the same. The step is then certain to
        fail, and must be recorded to its end to tell which budget would work.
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
        hurry = bool(self._seen.get(program.structure()))
        self._seen.put(program.structure(), True)
        storage = StorageGraph(strip_marks(program), main_device(program))
        room = budget.limit(storage.device) - held
        graph = costed(storage, program.state, room, hurry)
        plain = Schedule.plain(graph)
        if spare is not None and plain.peak + spare > _OPTIONAL_SHARE * room:
            return None
        schedule = self._scheduler.within(graph, room, plain, hurry)
        if schedule.peak > room:
            graph = costed(
                storage, program.state, max(room, room_after_failure(storage.device)), hurry
            )
            schedule = self._scheduler.within(graph, room, Schedule.plain(graph), hurry)
        return generate(storage, graph, schedule.order), schedule.peak + held
