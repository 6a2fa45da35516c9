"""From a spec to code that fits the budget, and the caches that make that rare."""

from __future__ import annotations

import logging
import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from lowtide import _torch
from lowtide.autodiff.templates import registered_rules
from lowtide.backends import backend_for
from lowtide.backends.base import kernel_settings
from lowtide.compiler import describe, plan
from lowtide.compiler.budget import Budget
from lowtide.compiler.changes import PlanInputs
from lowtide.compiler.fusing import Fusing
from lowtide.compiler.planning import Decision, Planned, Planning
from lowtide.compiler.reader import Reader
from lowtide.compiler.scheduler import Scheduler
from lowtide.compiler.spec import Fusion, StepSpec
from lowtide.compiler.variants import Variants
from lowtide.errors import BudgetError
from lowtide.ir import Program, values_in
from lowtide.ir.placement import main_device
from lowtide.ir.requests import Deliver, Publish
from lowtide.lower import Code, StorageGraph, generate
from lowtide.planner import Schedule
from lowtide.record.failures import own_faults_named
from lowtide.record.replay import Replays
from lowtide.split import WHOLE
from lowtide.support.caching import BoundedCache
from lowtide.support.collector import collection_paused
from lowtide.support.progress import progress
from lowtide.support.sizes import format_size

_log = logging.getLogger("lowtide")
_RECORDING_SECONDS_PER_OP = 8e-5
_MOST_TIGHTENINGS = 4
_FORECAST_OPS = 40_000
"""With these, a forecast for a large model takes under a minute."""


@dataclass(frozen=True)
class Executable:
    """Holds no tensor and no value: inputs, outputs and receivers are known by position."""

    code: Code
    plan: plan.Plan
    deliveries: tuple[int, ...]
    """The receivers that get a gradient, in the order in which they do."""
    late_inputs: frozenset[int]
    """The inputs that are read after the forward's results are handed over."""
    late_outputs: frozenset[int]


class Compiler:
    """Of the budget, `held` bytes are taken throughout, and the recording needed `read_peak`."""

    def __init__(
        self,
        budget: Budget,
        exact: bool = False,
        static: bool = False,
        fuse: bool | str = False,
        find_nan: bool = False,
        estimates: bool = False,
    ) -> None:
        """With `estimates`, no kernel is measured, and a plan is not fit to run."""
        self.find_nan, self._estimates = find_nan, estimates
        self._last: PlanInputs | None = None
        self._reader = Reader()
        self.library_bytes, self._libraries_done = 0, set[Hashable]()
        self.replays = Replays() if static else None
        self.exact = exact
        self.budget = budget
        """The first step that is planned turns a share, or "auto", into bytes."""
        self.fusing = Fusing(fuse)
        self._scheduler = Scheduler()
        self._steps: BoundedCache[Executable] = BoundedCache(16)
        self._decisions: BoundedCache[Decision] = BoundedCache(64)

    def read(
        self, program: Program, held: int, spare: int | None
    ) -> tuple[list[Tensor], int] | None:
        """The outputs of a forward-only program, and its peak without cuBLAS's workspaces."""
        self._allocate_blas(program, False)
        answer = self._reader.read(program, self.budget, held + self.library_bytes, spare)
        return answer and (answer[0], answer[1] - self.library_bytes)

    def _allocate_blas(self, program: Program, on_autograd_s_thread: bool) -> None:
        if not self._estimates:
            self.library_bytes += backend_for(main_device(program)).allocate_workspaces(
                program.ops, on_autograd_s_thread, self._libraries_done
            )

    def step(self, spec: StepSpec, tensors: Any, held: int, read_peak: int) -> Executable:
        shape, *flags = spec.key
        with _torch.plain_dispatch(), collection_paused(), own_faults_named():
            gains = self.fusing.choices(shape, [spec.forward])
            settings = (gains[0], kernel_settings(), *registered_rules.values())
            key = (shape, *flags, held, read_peak, *settings)
            if known := self._steps.get(key):
                return known
            now = PlanInputs.of(spec, gains[0].is_on, settings[1:])
            if self._last:
                _log.info("planning the step again, as %s", now.since(self._last))
            self._last = now
            self._allocate_blas(spec.forward, not spec.is_seeded)
            held, read_peak = held + self.library_bytes, read_peak + self.library_bytes
            with progress("planning a step"):
                executable = self.fusing.first_that_fits(
                    gains, partial(self._compile, spec, tensors, held, read_peak)
                )
            return self._steps.put(key, executable)

    def frontier(self, spec: StepSpec, tensors: Any, held: int, read_peak: int) -> list[plan.Point]:
        self._allocate_blas(spec.forward, False)
        held, read_peak = held + self.library_bytes, read_peak + self.library_bytes

        def search(gain: Fusion) -> list[Schedule]:
            return self._planning(spec, tensors, held, read_peak, gain).frontier()

        with _torch.plain_dispatch(), progress("planning for all budgets"):
            fusing = Fusing(self.fusing.mode)  # This is no step, and must not count as one.
            schedules = fusing.first_that_fits(fusing.choices(spec.key[0], [spec.forward]), search)
        # Of those that the recording's peak hides, the last is the fastest.
        times = {max(each.peak + held, read_peak): each.cost for each in schedules}
        return [plan.Point(peak, cost + _recording_seconds(spec)) for peak, cost in times.items()]

    def _planning(
        self, spec: StepSpec, tensors: Any, held: int, read_peak: int, gain: Fusion
    ) -> Planning:
        variants = Variants(
            spec,
            backend_for(main_device(spec.forward)).target(),
            gain,
            _FORECAST_OPS if self._estimates else math.inf,
        )
        planning = Planning(
            variants, held, self.budget, self._scheduler, self.exact, self._estimates
        )
        planning.tensors = tensors
        planning.resolve_budget(read_peak, self.library_bytes)
        return planning

    def _compile(
        self, spec: StepSpec, tensors: Any, held: int, read_peak: int, gain: Fusion
    ) -> Executable:
        planning = self._planning(spec, tensors, held, read_peak, gain)
        structure = (spec.forward.structure(), gain)
        decision = self._decisions.get(structure)
        planned = planning.as_decided(decision) if decision else None
        if not (decision and planned):
            planned, decision = planning.search()
        for _ in range(_MOST_TIGHTENINGS if self.budget.is_auto else 0):
            if not planning.leave_room_for_gaps(planned):
                break
            planned, decision = planning.search()
        limit = planning.budget.bytes
        if limit is not None and max(planned.schedule.peak + held, read_peak) > limit:
            raise _over_budget(limit, planning.remeasured(planned), held, read_peak)
        built, graph, schedule, plain = planned
        split, storage = built.strategy.split, built.storage
        peak = max(schedule.peak + held, read_peak)
        alive = describe.at_the_peak(storage, graph, schedule, held)[1]
        self.budget = planning.budget
        self._decisions.put(structure, decision)
        # Fresh pages take time, which a fused step is not asked to spend.
        resident = (
            (limit or peak)
            if not gain.is_on and backend_for(storage.device).keeps_freed_pages
            else None
        )
        code = generate(storage, graph, schedule.order, self.find_nan, resident)
        plain_peak = plain.peak if split == WHOLE else planning.plain_peak(decision)
        rows = describe.split(built.pieces), describe.recomputed(storage, graph, schedule), alive
        unsplit = (None, 1.0) if split == WHOLE else (decision.unsplit, decision.slowdown)
        summary = plan.Plan(
            peak_bytes=peak,
            seconds=schedule.cost + _recording_seconds(spec),
            budget_bytes=limit,
            plain_peak_bytes=max(plain_peak + held, peak),
            recompute_seconds=schedule.cost - plain.cost,
            _details=plan.Details(*rows, code, graph, schedule, held, *unsplit),
        )
        _log.info("planned a step of %d ops: %r", len(storage.program.ops), summary)
        return Executable(code, summary, *_traffic(storage, schedule, len(spec.forward.outputs)))


def _recording_seconds(spec: StepSpec) -> float:
    return _RECORDING_SECONDS_PER_OP * (len(spec.forward.ops) + 1)


def _traffic(
    storage: StorageGraph, schedule: Schedule, outputs: int
) -> tuple[tuple[int, ...], frozenset[int], frozenset[int]]:
    ops = [storage.nodes[node] for node in schedule.order.tolist()]
    requests = [op.request for op in ops]
    published = requests.index(Publish())
    late = {storage.roots[value] for op in ops[published + 1 :] for value in op.data_operands}
    handed = ops[published].args["operands"][:outputs]
    return (
        tuple(request.receiver for request in requests if isinstance(request, Deliver)),
        frozenset(i for i, value in enumerate(values_in(storage.program.inputs)) if value in late),
        frozenset(i for i, value in enumerate(handed) if storage.roots[value] in late),
    )


def _over_budget(limit: int, lowest: Planned, held: int, read_peak: int) -> BudgetError:
    peak = max(lowest.schedule.peak + held, read_peak, limit + 1)
    running, alive = describe.at_the_peak(lowest.variant.storage, *lowest[1:3], held)
    floor = f"At that peak, {running} with:\n{describe.as_lines(alive)}"
    if peak == read_peak:
        floor = "That peak comes from computing a value that the model's Python reads."
    return BudgetError(
        f"the step does not fit in {format_size(limit)}. The lowest peak found is "
        f"{format_size(peak)}, so memory={peak} works.\n{floor}",
        peak,
    )
