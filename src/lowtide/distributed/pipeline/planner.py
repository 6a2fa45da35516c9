"""From a batch to every rank's plan. The first rank proposes layouts, and each tries its share."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

from lowtide import _torch
from lowtide.autodiff.templates import registered_rules
from lowtide.backends.base import kernel_settings
from lowtide.compiler.budget import Budget, room_after_failure
from lowtide.compiler.compiler import Compiler
from lowtide.compiler.spec import UNFUSED, Fusion
from lowtide.distributed.pipeline.batch import Batch, Model
from lowtide.distributed.pipeline.bodies import Body
from lowtide.distributed.pipeline.cuts import CutSearch
from lowtide.distributed.pipeline.fitting import Fitting, Price
from lowtide.distributed.pipeline.layout import Layout
from lowtide.distributed.pipeline.plan import PipelinePlan, RankPlan
from lowtide.distributed.pipeline.program import PipelineProgram
from lowtide.distributed.pipeline.share import Share
from lowtide.distributed.pipeline.stages import Backbone
from lowtide.errors import BudgetError
from lowtide.ir import Program
from lowtide.ir.placement import main_device
from lowtide.lower import Code
from lowtide.lower.codegen import NAN_CHECK_BYTES
from lowtide.record.seen import HASHED_BYTES
from lowtide.runtime.optimizer import InStepOptimizer
from lowtide.schedules.simulation import simulate
from lowtide.split import Split
from lowtide.support.caching import BoundedCache
from lowtide.support.collector import collection_paused
from lowtide.support.progress import progress
from lowtide.support.sizes import format_size
from lowtide.target import Target

_log = logging.getLogger("lowtide")
_LEANER = {"fthenb": "1f1b", "eager1f1b": "1f1b", "zbh1": "1f1b", "zbv": "vhalf"}
"""With the same stages on the same ranks."""


class Team(Protocol):
    """The ranks: real ones, of which this process is one, or simulated ones."""

    grid: list[list[int]]
    replica: int

    def each(self, doing: str, work: Callable[[int], Any]) -> list[Any]:
        """For all ranks, replica by replica, what `work` gives for their positions."""


class Machine(Protocol):
    def target(self, device: torch.device) -> Target: ...

    def memory(self, device: torch.device) -> list[tuple[int, int]]:
        """For each position: the free bytes, and those with the model's counted as free."""

    def price(self, batch: Batch, room: float, hurry: bool) -> Price: ...

    def library_bytes(self, compiler: Compiler, program: Program) -> int:
        """What libraries allocate, and keep, for running `program`."""


@dataclass
class Trial:
    """One layout on one kind of batch. It holds no tensor of a step."""

    pipeline: PipelineProgram
    reports: dict[int, dict[str, Any]] = field(default_factory=dict)
    codes: dict[tuple[Body, int], Code] = field(default_factory=dict)
    plan: PipelinePlan | None = None


class Planned(NamedTuple):
    pipeline: PipelineProgram
    codes: dict[tuple[Body, int], Code]
    plan: PipelinePlan
    reached: set[int]
    """The weights that get a gradient on any rank."""


class _Unfit(BudgetError):
    def __init__(self, report: dict[str, Any]) -> None:
        super().__init__(report["floor"], report["summary"].peak_bytes)
        self.report = report


class Planner:
    def __init__(
        self, model: Model, optimizer: InStepOptimizer | None, team: Team, machine: Machine
    ) -> None:
        self._options, self._weights = model.options, model.weights
        self._compiler, self._exact = model.compiler, model.compiler.exact
        self._optimizer, self._team, self._machine = optimizer, team, machine
        self._fusing, self._find_nan = model.compiler.fusing, model.compiler.find_nan
        self._ranks = len(team.grid[0])
        self.layout: Layout | None = None
        self._budgets: dict[int, int | None] = {}
        self._splits: dict[tuple[int, bool], list[Split]] = {}
        self._trials: BoundedCache[Trial] = BoundedCache(16)

    def plan(self, batch: Batch, position: int | None) -> Planned:
        """`position` is this process's, if it is to run the plan."""
        with _torch.plain_dispatch(), collection_paused():
            bodies = tuple(each.body for each in batch.micro_batches)
            gains = self._fusing.choices(bodies, [body.program for body in bodies])
            device = main_device(batch.micro_batches[0].body.program)
            memory = [] if self._budgets else self._machine.memory(device)
            for layout in self._layouts(batch, device, memory):
                trial, reports = self._try(layout, batch, device, memory, position, gains)
                if not any(report["floor"] for report in reports):
                    break
            else:
                raise self._over_budget(reports)
        own = reports[self._team.replica * self._ranks :][: self._ranks]
        if not self.layout:
            self.layout, self._weights.is_final = layout, True
        if not self._budgets and batch.micro_batches[0].body.trained:
            self._budgets = {i: RankPlan(*r["summary"]).budget_bytes for i, r in enumerate(own)}
            self._compiler.budget = Budget(self._budgets[position or 0])
        if not trial.plan:
            trial.plan = _summarise(
                layout, trial.pipeline, own, self._machine.target(device), position
            )
            _log.info("planned a pipelined step: %r", trial.plan)
        reached = {number for report in reports for number in report["reached"]}
        return Planned(trial.pipeline, trial.codes, trial.plan, reached)

    def _layouts(
        self, batch: Batch, device: torch.device, memory: Sequence[tuple[int, int]]
    ) -> list[Layout]:
        if self.layout:
            leaner = self._options.schedule == "auto" and _LEANER.get(self.layout.schedule)
            return [self.layout, *([self.layout._replace(schedule=leaner)] if leaner else [])]

        def propose(position: int) -> list[Layout]:
            if position or self._team.replica:
                return []
            return CutSearch(
                Backbone(batch.micro_batches[0].body),
                self._options,
                len(batch.micro_batches),
                self._machine.target(device),
                [self._compiler.budget.bytes or math.inf] * self._ranks,
                [capacity for _, capacity in memory],
            ).layouts(self._compiler.budget.is_lowest)

        with progress("choosing the cuts"):
            return [Layout(*each) for each in self._team.each("choosing the cuts", propose)[0]]

    def _try(
        self,
        layout: Layout,
        batch: Batch,
        device: torch.device,
        memory: Sequence[tuple[int, int]],
        own_position: int | None,
        gains: list[Fusion],
    ) -> tuple[Trial, list[Any]]:
        bodies = [each.body for each in batch.micro_batches]
        born = sum(part.trace.born_bytes for part in batch.parts)
        read_peak = born + max(part.peak_bytes - part.trace.born_bytes for part in batch.parts)
        read_peak += HASHED_BYTES
        library = self._machine.library_bytes(self._compiler, bodies[0].program)
        born, read_peak = born + library + NAN_CHECK_BYTES * self._find_nan, read_peak + library
        key: Hashable = (
            repr(layout),
            gains[0],
            *bodies,
            born,
            read_peak,
            kernel_settings(),
            *registered_rules.values(),
        )

        def trial() -> Trial:
            if known := self._trials.get(key):
                return known
            target = self._machine.target(device)
            return self._trials.put(
                key, Trial(PipelineProgram(bodies, layout, self._weights.names, target))
            )

        def share(position: int, gain: Fusion, least_room: float = 0) -> Share:
            held = {n: self._weights.tensors[n] for n in self.held(layout, position)}
            room, pipeline = self._compiler.budget.limit(device) - born, trial().pipeline
            price = self._machine.price(batch, max(room, least_room), bool(self.layout))
            fitting = Fitting(
                pipeline, position, price, self._exact, gain, self._machine.target(device)
            )
            return Share(pipeline, fitting, held, self._optimizer, born, read_peak)

        plain_peak = 0
        if self._compiler.budget.share and not self._budgets:
            plain_peak = max(
                self._team.each("planning", lambda at: share(at, UNFUSED).plain_peak())
            )

        def budget(position: int, own: Share) -> int | None:
            if self._budgets:
                return self._budgets[position]
            if self._compiler.budget.share and not bodies[0].trained:
                return plain_peak  # The share is of a training step's peak.
            free, capacity = memory[position]
            free = min(free, capacity - own.weight_bytes)
            return self._compiler.budget.resolved(
                free, plain_peak, own.trainable_bytes, library
            ).bytes

        def attempt(position: int, gain: Fusion) -> dict[str, Any]:
            own, mode = share(position, gain), (position, bool(bodies[0].trained))
            report = own.fit(budget(position, own), self._splits.get(mode) if self.layout else None)
            if report["floor"]:  # Kernels that were too large to measure make that peak too high.
                again = share(position, gain, room_after_failure(device))
                lower = again.fit(budget(position, again), None)
                raise _Unfit(lower if lower["floor"] else report)
            self._splits[mode] = own.splits
            trial().codes = own.codes(self._find_nan) if position == own_position else {}
            return report

        def fit(position: int) -> dict[str, Any]:
            if position not in (known := trial().reports):
                try:
                    with progress("planning a step"):
                        known[position] = self._fusing.first_that_fits(
                            gains, partial(attempt, position)
                        )
                except _Unfit as unfit:
                    known[position] = unfit.report
            return known[position]

        reports = self._team.each("planning", fit)
        return trial(), reports

    def held(self, layout: Layout, position: int) -> list[int]:
        holders, placement = layout.holders(len(self._weights.names)), layout.placement
        return [n for n, stages in enumerate(holders) if position in (placement[s] for s in stages)]

    def _over_budget(self, reports: Sequence[Any]) -> BudgetError:
        ranks = [rank for pipeline in self._team.grid for rank in pipeline]
        plans = [RankPlan(*report["summary"]) for report in reports]
        over = [i for i, report in enumerate(reports) if report["floor"]]
        worst = max(over, key=lambda i: plans[i].peak_bytes)
        peak = max(plan.peak_bytes for plan in plans)
        return BudgetError(
            f"the step does not fit in {format_size(plans[worst].budget_bytes or 0)} on rank "
            f"{ranks[worst]}. The lowest peak found is {format_size(peak)}, so memory={peak} "
            f"works.\n{reports[worst]['floor']}",
            peak,
        )


def _summarise(
    layout: Layout,
    pipeline: PipelineProgram,
    reports: Sequence[Any],
    target: Target,
    position: int | None,
) -> PipelinePlan:
    """With the times of the ways that the ranks chose."""
    seconds: dict[Body, dict[tuple[str, int], float]] = {body: {} for body in pipeline.stages}
    for body, stage, times in (row for report in reports for row in report["seconds"]):
        list(seconds.values())[body].update(((kind, stage), t) for kind, t in zip("FBW", times))
    pairs = zip(pipeline.bodies, pipeline.loads)
    loads = [load._replace(seconds=seconds[body]) for body, load in pairs]
    ranks = [RankPlan(*report["summary"]) for report in reports]
    peak = max(each.peak_bytes for each in (ranks if position is None else [ranks[position]]))
    job_times = simulate(pipeline.table, loads, target.link)
    return PipelinePlan(peak, layout.schedule, len(loads), ranks, job_times)
