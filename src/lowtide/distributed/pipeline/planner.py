"""From a batch to every rank's plan. The first rank proposes layouts, and each tries its share."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

from lowtide import _torch
from lowtide.compiler.budget import OPTIMIZER_COPIES, Budget, DoesNotFit, Limits
from lowtide.compiler.compiler import compilation_settings
from lowtide.compiler.search import Search
from lowtide.compiler.spec import UNFUSED, Fusion
from lowtide.distributed.pipeline.batch import Batch, Model
from lowtide.distributed.pipeline.bodies import Body
from lowtide.distributed.pipeline.cuts import CutSearch
from lowtide.distributed.pipeline.layout import StageLayout
from lowtide.distributed.pipeline.memory import RankMemory
from lowtide.distributed.pipeline.memory_model import StageCandidate
from lowtide.distributed.pipeline.plan import PipelinePlan, RankPlan
from lowtide.distributed.pipeline.program import PipelineProgram
from lowtide.distributed.pipeline.share import Share
from lowtide.distributed.pipeline.stages import Backbone
from lowtide.errors import BudgetError
from lowtide.ir.outline import Outline
from lowtide.ir.placement import main_device
from lowtide.lower import Code
from lowtide.lower.codegen import NAN_CHECK_BYTES
from lowtide.parameters.optimizer.in_step import InStepOptimizer
from lowtide.record.reading.seen import HASHED_BYTES
from lowtide.schedules.simulation import simulate
from lowtide.support.caching import BoundedCache
from lowtide.support.collector import collection_paused
from lowtide.support.progress import progress
from lowtide.target import Target

_log = logging.getLogger("lowtide")
_LEANER = {"fthenb": "1f1b", "eager1f1b": "1f1b", "zbh1": "1f1b", "zbv": "vhalf"}
"""For a schedule, one that needs less memory with the same stages on the same ranks."""


class Team(Protocol):
    """The ranks: real ones, of which this process is one, or simulated ones."""

    grid: list[list[int]]
    replica: int

    def each(self, doing: str, work: Callable[[int], Any]) -> list[Any]:
        """Each rank's result of `work` for its position in the pipeline, replica by replica."""


@dataclass
class Trial:
    """The ranks' attempts at one layout for one kind of batch. It is cached, so holds no tensor."""

    pipeline: PipelineProgram
    reports: dict[int, dict[str, Any]] = field(default_factory=dict)
    codes: dict[tuple[Body, int], Code] = field(default_factory=dict)
    plan: PipelinePlan | None = None


class RankExecutable(NamedTuple):
    """A compiled pipelined step, with the code of this rank's stages."""

    pipeline: PipelineProgram
    codes: dict[tuple[Body, int], Code]
    plan: PipelinePlan
    reached: set[int]
    """The weights that get a gradient on any rank."""


class Planner:
    """Chooses the layout once, and has each rank search for its own stages' plan."""

    def __init__(
        self,
        model: Model,
        optimizer: InStepOptimizer | None,
        team: Team,
        memory: Callable[[torch.device], RankMemory],
    ) -> None:
        self._options, self._weights, self._compiler = model.options, model.weights, model.compiler
        self._optimizer, self._team, self._memory = optimizer, team, memory
        self._costs, self._ranks = model.compiler.context.costs, len(team.grid[0])
        self.layout: StageLayout | None = None
        self._budgets: dict[int, Budget] = {}
        self._trials: BoundedCache[Trial] = BoundedCache(16)

    def plan(self, batch: Batch, position: int | None) -> RankExecutable:
        """Plan on all ranks together. `position` is this process's, if it is to run the plan."""
        with _torch.plain_dispatch(), collection_paused():
            bodies = tuple(each.body for each in batch.micro_batches)
            fusions = self._compiler.fusing.choices(
                bodies, (Outline.of(b.program.ops) for b in bodies)
            )
            target = self._costs.target(main_device(bodies[0].program))
            memory = [] if self._budgets else self._memory(target.device)
            for layout in self._layouts(batch, target, memory):
                trial, reports = self._try(layout, batch, target, memory, position, fusions)
                if not any("failure" in report for report in reports):
                    break
            else:
                raise self._over_budget(reports)
        own = reports[self._team.replica * self._ranks :][: self._ranks]
        if not self.layout:
            self.layout, self._weights.is_final = layout, True
        if not self._budgets and bodies[0].trained:
            plans = [RankPlan(*report["summary"]) for report in own]
            self._budgets = {i: Budget(plan.budget_bytes) for i, plan in enumerate(plans)}
            self._compiler.budget = self._budgets[position or 0]
        if not trial.plan:
            trial.plan = _summarise(layout, trial.pipeline, own, target, position)
            _log.info("planned a pipelined step: %r", trial.plan)
        reached = {number for report in reports for number in report["reached"]}
        return RankExecutable(trial.pipeline, trial.codes, trial.plan, reached)

    def _layouts(self, batch: Batch, target: Target, memory: RankMemory) -> list[StageLayout]:
        """The layouts to try. Once weights are placed, only the schedule can change."""
        if self.layout:
            leaner = self._options.schedule == "auto" and _LEANER.get(self.layout.schedule)
            return [self.layout, *([self.layout._replace(schedule=leaner)] if leaner else [])]

        def propose(position: int) -> list[StageLayout]:
            if position or self._team.replica:
                return []
            return CutSearch(
                Backbone(batch.micro_batches[0].body),
                self._options,
                len(batch.micro_batches),
                target,
                [self._compiler.budget.bytes or math.inf] * self._ranks,
                [capacity for _, capacity in memory],
            ).layouts(self._compiler.budget.is_lowest)

        with progress("choosing the cuts"):
            return [StageLayout(*each) for each in self._team.each("choosing the cuts", propose)[0]]

    def _try(
        self,
        layout: StageLayout,
        batch: Batch,
        target: Target,
        memory: RankMemory,
        own_position: int | None,
        fusions: list[Fusion],
    ) -> tuple[Trial, list[Any]]:
        """Each rank's report on its share of `layout`: its plan, or its failure."""
        compiler, bodies = self._compiler, [each.body for each in batch.micro_batches]
        library = self._costs.library_bytes(bodies[0].program.ops)
        born = library + sum(part.trace.constant_bytes for part in batch.parts)
        reading = max(part.peak_bytes - part.trace.constant_bytes for part in batch.parts)
        held = born + NAN_CHECK_BYTES * compiler.find_nan
        given = Limits(compiler.budget, held, born + reading + HASHED_BYTES)
        settings = (fusions[0], *compilation_settings())
        key = (repr(layout), *bodies, held, given.recording_peak, *settings)

        def trial() -> Trial:  # Made inside `each`, so that an error reaches every rank.
            return self._trials.get(key) or self._trials.put(
                key, Trial(PipelineProgram(bodies, layout, self._weights.names, target))
            )

        def prepare(position: int, fusion: Fusion) -> tuple[Share, Search[StageCandidate]]:
            weights = {n: self._weights.tensors[n] for n in self.held(layout, position)}
            share = Share(trial().pipeline, position, weights, self._optimizer)
            return share, Search(
                share.specs, share.memory_model, fusion, batch.inputs(), compiler.context
            )

        def own_plain_peak(position: int) -> int:
            search = prepare(position, UNFUSED)[1]
            return given.peak(search.plain_peak(search.price(given)))

        is_share = compiler.budget.share and not self._budgets
        plain_peak = max(self._team.each("planning", own_plain_peak)) if is_share else 0

        def budget(position: int, share: Share) -> Budget:
            if self._budgets:
                return self._budgets[position]
            if is_share and not bodies[0].trained:
                return Budget(plain_peak)  # The share is of a training step's peak.
            free, capacity = memory[position]
            free = min(free, capacity - share.weight_bytes)
            state = OPTIMIZER_COPIES * share.trainable_bytes
            return compiler.budget.resolved(free, plain_peak, state, library)

        def attempt(position: int, fusion: Fusion) -> dict[str, Any]:
            share, search = prepare(position, fusion)
            limits = given._replace(budget=budget(position, share))
            # Until a layout is final, earlier decisions may be those of one that was rejected.
            chosen = (search.fit(limits) if self.layout else search.fit_afresh(limits)).chosen
            if position == own_position:
                trial().codes = share.codes(chosen, compiler.find_nan)
            return share.report(chosen, limits)

        def fit(position: int) -> dict[str, Any]:
            if position not in (known := trial().reports):
                try:
                    with progress("planning a step"):
                        plan = partial(attempt, position)
                        known[position] = compiler.fusing.first_that_fits(fusions, plan)
                except DoesNotFit as failure:
                    known[position] = {"failure": astuple(failure)}
            return known[position]

        reports = self._team.each("planning", fit)
        return trial(), reports

    def held(self, layout: StageLayout, position: int) -> list[int]:
        """The numbers of the weights that a rank holds."""
        holders, placement = layout.holders(len(self._weights.names)), layout.placement
        return [n for n, stages in enumerate(holders) if position in (placement[s] for s in stages)]

    def _over_budget(self, reports: Sequence[Any]) -> BudgetError:
        """Names the worst rank, and a budget that works on all."""
        pairs = zip((rank for pipeline in self._team.grid for rank in pipeline), reports)
        failures = {rank: DoesNotFit(*r["failure"]) for rank, r in pairs if "failure" in r}
        rank, worst = max(failures.items(), key=lambda pair: pair[1].peak_bytes)
        others = [RankPlan(*r["summary"]).peak_bytes for r in reports if "summary" in r]
        return replace(worst, peak_bytes=max([worst.peak_bytes, *others])).error(f" on rank {rank}")


def _summarise(
    layout: StageLayout,
    pipeline: PipelineProgram,
    reports: Sequence[Any],
    target: Target,
    position: int | None,
) -> PipelinePlan:
    """The plan of the whole pipeline, simulated with the job times that the ranks report."""
    seconds: dict[Body, dict[tuple[str, int], float]] = {body: {} for body in pipeline.stages}
    for body, stage, times in (row for report in reports for row in report["seconds"]):
        list(seconds.values())[body].update(((kind, stage), t) for kind, t in zip("FBW", times))
    pairs = zip(pipeline.bodies, pipeline.loads)
    loads = [load._replace(seconds=seconds[body]) for body, load in pairs]
    ranks = [RankPlan(*report["summary"]) for report in reports]
    peak = max(each.peak_bytes for each in (ranks if position is None else [ranks[position]]))
    job_times = simulate(pipeline.table, loads, target.link)
    return PipelinePlan(peak, layout.schedule, len(loads), ranks, job_times)
