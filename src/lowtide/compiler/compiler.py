"""The compiler's entry: from a spec to an executable, through the caches."""

import logging
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any

from lowtide import _torch
from lowtide._torch.allocator import snapshot_s_settings
from lowtide.autodiff.templates import registered_rules
from lowtide.backends import backend_for
from lowtide.backends.base import kernel_settings
from lowtide.compiler.budget import (
    OPTIMIZER_COPIES,
    Budget,
    DeviceBudget,
    DoesNotFit,
    Limits,
)
from lowtide.compiler.changes import PlanInputs
from lowtide.compiler.costs import CostModel, Measured, Tensors
from lowtide.compiler.executable import Executable, lower, recording_seconds
from lowtide.compiler.families import Families
from lowtide.compiler.fusing import Fusing
from lowtide.compiler.memory_model import Candidate, SingleRun
from lowtide.compiler.plan import Point
from lowtide.compiler.scheduler import searched_frontier
from lowtide.compiler.search import Context, Depth, Search
from lowtide.compiler.spec import UNFUSED, Fusion, StepSpec
from lowtide.compiler.variants import Variants
from lowtide.cost import foreign
from lowtide.ir.placement import main_device
from lowtide.parameters.run import Peers
from lowtide.planner import Schedule
from lowtide.planner.routing import fastest_within
from lowtide.planner.schedule import allocation_trace, pareto
from lowtide.record import record
from lowtide.record.failures import own_faults_named
from lowtide.record.replay import Replays
from lowtide.record.tape import Tapes
from lowtide.runtime.reading import Reader
from lowtide.split import WHOLE
from lowtide.split.axes import declared
from lowtide.support.caching import BoundedCache
from lowtide.support.collector import collection_paused
from lowtide.support.progress import progress

_log = logging.getLogger("lowtide")
_TIGHTENING, _MOST_TIGHTENINGS = 0.85, 4


class Compiler:
    """Compiles a recorded step into code that fits the budget, and caches it.

    In its methods, `held` and `recording_peak` are those of `Limits`, without libraries' bytes.
    """

    def __init__(
        self,
        budget: Budget,
        exact: bool = False,
        static: bool = False,
        fuse: bool | str = False,
        find_nan: bool = False,
        costs: CostModel | None = None,
        depth: Depth | None = None,
        is_for_reads: bool = False,
    ) -> None:
        self.budget = budget
        """The first step that is planned turns a share, or "auto", into bytes."""
        self.is_share = budget.share is not None
        self.device = DeviceBudget()
        self.residents: Any = None
        """Under `device_memory=`, the `Residents` that keep `device` current."""
        self.peers = Peers()
        """Those of the call in hand."""
        self.context = Context(costs or Measured(), exact, depth or Depth())
        self.fusing, self.find_nan = Fusing(fuse), find_nan
        self.record = Replays().recording if static else partial(record, tapes=Tapes())
        """Records a call of the model, with what help there is from earlier calls."""
        self._log = partial(_log.log, logging.DEBUG if is_for_reads else logging.INFO)
        self._subject = "value read" if is_for_reads else "step"
        self.steps: BoundedCache[Executable] = BoundedCache(256 if is_for_reads else 16)
        self._last: PlanInputs | None = None
        measured, families = self.context.costs, 32 if is_for_reads else 8
        self.measures = isinstance(measured, Measured)
        """False for a forecast, which runs no kernel."""
        if not isinstance(measured, Measured):
            measured, families = Measured(), 0
        self._families = Families(measured, find_nan, families) if families else None
        self.reader = Reader(partial(Compiler, exact=exact, costs=measured, is_for_reads=True))

    def step(self, spec: StepSpec, tensors: Tensors, held: int, recording_peak: int) -> Executable:
        """The executable for `spec`. Raises `BudgetError`."""
        shape, *flags = spec.key
        with _torch.plain_dispatch(), collection_paused(), own_faults_named():
            fusions = self.fusing.choices(shape, [spec.trace.outline])
            settings = compilation_settings()
            resident = self.device.resident and self.device.resident.total
            key = (shape, *flags, held, recording_peak, resident, fusions[0], settings)
            if known := self.steps.get(key):
                return known
            snapshot_s_settings.cache_clear()
            library = self.context.costs.library_bytes(
                spec.trace.outline.models, not spec.is_seeded
            )
            limits = self._limits(held + library, recording_peak + library)
            family, inputs = (spec.family_key, settings), [*tensors.values()]
            for fusion in self.fusing.at_hand(fusions):
                if self._families and (
                    served := self._families.serve((family, fusion), spec, inputs, limits)
                ):
                    return self._keep(key, served)
            now = PlanInputs.of(spec, fusions[0].is_on, settings)
            if self._last:
                self._log("planning the %s again, as %s", self._subject, now.since(self._last))
            self._last = now
            attempt = partial(self._compile, spec, tensors, limits, library, family)
            try:
                with progress(f"planning a {self._subject}"):
                    return self._keep(key, self.fusing.first_that_fits(fusions, attempt))
            except DoesNotFit as failure:
                raise failure.error() from None

    def frontier(
        self, spec: StepSpec, tensors: Tensors, held: int, recording_peak: int
    ) -> list[Point]:
        """Peak against time over all budgets. It resolves no budget and caches no step."""
        library = self.context.costs.library_bytes(spec.forward.ops)
        limits = self._limits(held + library, recording_peak + library)

        def schedules(fusion: Fusion) -> list[Schedule]:
            search = Search([spec], SingleRun(), fusion, tensors, self.context)
            budget, device, _ = self._resolved(search, limits, library)
            price = search.price(limits._replace(budget=budget.within(device.cap)))
            (variants,) = search.variants
            splits = [WHOLE] if self.context.exact else variants.spread()
            graphs = (price(form.storage) for split in splits for form in variants.forms(split))
            return pareto(
                fastest_within(graph, [each], each.peak)
                for graph in graphs
                for each in searched_frontier(graph)
            )

        with _torch.plain_dispatch(), progress("planning for all budgets"):
            fusing = Fusing(self.fusing.mode)  # This is no step, and must not count as one.
            front = fusing.first_that_fits(
                fusing.choices(spec.key[0], [spec.trace.outline]), schedules
            )
        # Of the schedules that the recording's peak hides, the last is the fastest.
        times = {limits.peak(each.peak): each.cost for each in front}
        return [Point(peak, cost + recording_seconds(spec)) for peak, cost in times.items()]

    def plain_peak(self, spec: StepSpec) -> int:
        """An estimate of the programs' peak with nothing split or recomputed."""
        target = self.context.costs.target(main_device(spec.forward))
        with _torch.plain_dispatch(), collection_paused(), own_faults_named():
            whole = Variants(spec, target, UNFUSED).get(WHOLE)
            return Schedule.plain(self.context.costs.known(whole.storage)).peak

    def _limits(self, held: int, recording_peak: int) -> Limits:
        return Limits(self.budget.within(self.device.cap), held, recording_peak)

    def _keep(self, key: Hashable, executable: Executable) -> Executable:
        if self.device.resident:
            executable = replace(executable, plan=replace(executable.plan, _device=self.device))
        return self.steps.put(key, executable)

    def _resolved(
        self, search: Search[Candidate], limits: Limits, library: int
    ) -> tuple[Budget, DeviceBudget, int]:
        """Both budgets with a share or "auto" in bytes, and what the allocator can reserve."""
        if not (self.budget.is_relative or self.device.budget.is_relative):
            return self.budget, self.device, 0
        plain_peak = limits.peak(search.plain_peak(search.price(limits)))
        trainable = sum(value.type.nbytes for value in search.variants[0].spec.wrt)
        resident = self.device.resident
        free = int(min(backend_for(search.device).free_bytes(), self.peers.least_free))
        state = resident.future_state if resident else OPTIMIZER_COPIES * trainable
        return (
            self.budget.resolved(free, plain_peak, state, library),
            self.device.resolved(free, plain_peak, library),
            free - state - limits.held + library,
        )

    def _compile(
        self,
        spec: StepSpec,
        tensors: Tensors,
        limits: Limits,
        library: int,
        family: Hashable,
        fusion: Fusion,
    ) -> Executable:
        search = Search([spec], SingleRun(), fusion, tensors, self.context)
        budget, device, reservable = self._resolved(search, limits, library)
        limits = limits._replace(budget=budget.within(device.cap))
        try:
            fit = search.fit(limits)
        except DoesNotFit as failure:
            failure.device = device if device.cap < budget.most else None
            raise
        for _ in range(_MOST_TIGHTENINGS if self.budget.is_auto else 0):
            if _leaves_room_for_gaps(fit.chosen[0], reservable):
                break
            room = int(_TIGHTENING * fit.chosen[0].schedule.peak)
            limits = limits._replace(budget=(budget := Budget(limits.held + room)))
            fit = search.fit_afresh(limits)
        self.budget, self.device = budget, device
        if self._families:
            orders = self.context.scheduler.remembered(fit.chosen[0].graph)
            executable = self._families.lower((family, fusion), spec, fit, orders, limits)
            _ = executable.code.function  # Compiled now, so that `prepare` pays for it.
        else:
            executable = lower(spec, fit, limits, self.find_nan)
        ops = len(fit.chosen[0].variant.storage.program.ops)
        self._log("planned a %s of %d ops: %r", self._subject, ops, executable.plan)
        return executable


def compilation_settings() -> tuple[object, ...]:
    """All that is process-wide and that a compiled step depends on."""
    rules = (*registered_rules.values(), *map(id, declared.values()))
    return kernel_settings(), foreign.surprises, *rules


def _leaves_room_for_gaps(chosen: Candidate, reservable: int) -> bool:
    """Whether the plan fits the device in reserved bytes too, which include fragmentation."""
    if chosen.schedule.transfers:  # These fill any room, so that a lower budget would not help.
        return True
    trace = partial(allocation_trace, chosen.graph, chosen.schedule.order)
    backend = backend_for(chosen.variant.storage.device)
    return chosen.schedule.peak <= reservable / 4 or backend.can_serve(trace, reservable)
