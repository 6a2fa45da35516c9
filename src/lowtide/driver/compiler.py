"""From a job to code that fits the budget: split, differentiate, simplify, cost, plan, lower."""

from __future__ import annotations

import logging
import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import Tensor

from lowtide import _torch
from lowtide.autodiff.templates import registered_rules
from lowtide.caching import BoundedCache
from lowtide.collector import collection_paused
from lowtide.cost import op_costs
from lowtide.cost.store import kernel_settings
from lowtide.driver import plan
from lowtide.driver.budget import Budget
from lowtide.driver.handover import PUBLISH
from lowtide.driver.joint import Job
from lowtide.driver.scheduler import LOWEST_SLOWDOWN, Scheduler, searched_frontier
from lowtide.driver.variants import Variant, Variants, main_device
from lowtide.errors import BudgetError
from lowtide.ir import Program, Value, values_in
from lowtide.lower import Code, Run, StorageGraph, generate
from lowtide.passes import strip_marks
from lowtide.planner import Graph, Schedule
from lowtide.planner.schedule import pareto
from lowtide.record.replay import Replays
from lowtide.sizes import format_size
from lowtide.split import WHOLE, Split

_log = logging.getLogger("lowtide")
_RECORDING_SECONDS_PER_OP = 8e-5
_OPTIONAL_SHARE = 0.8
"""What reads keep for later ones must leave room for what the recording has yet to allocate."""
_MOST_GROWTH = 1.25
"""A step this much larger than the one that a split was chosen for gets a choice of its own."""
_FRONTIER_BUDGETS = 5


@dataclass(frozen=True)
class Compiled:
    """Holds no tensor and no value: inputs, outputs and receivers are known by position."""

    code: Code
    plan: plan.Plan
    deliveries: tuple[int, ...]
    """The receivers that get a gradient, in the order in which they do."""
    late_inputs: frozenset[int]
    """The inputs that are read after the forward's results are handed over."""
    late_outputs: frozenset[int]


class _Planned(NamedTuple):
    variant: Variant
    graph: Graph
    schedule: Schedule
    plain: Schedule


class _Decision(NamedTuple):
    """What was chosen for a step of one size, to be tried first at other sizes."""

    activation_bytes: int
    plain_peak: int
    split: Split
    compact: bool


class Compiler:
    def __init__(self, budget: Budget, exact: bool = False, static: bool = False) -> None:
        self.budget = budget
        self.replays = Replays() if static else None
        self._exact = exact
        self._scheduler = Scheduler()
        self._steps: BoundedCache[Compiled] = BoundedCache(16)
        self._reads: BoundedCache[tuple[Code, int]] = BoundedCache(64)
        self._decisions: BoundedCache[_Decision] = BoundedCache(64)
        self._seen_reads: BoundedCache[bool] = BoundedCache(64)

    def step(self, job: Job, held: int, read_peak: int) -> Compiled:
        """`held` bytes are taken throughout, and the recording has needed `read_peak`."""
        key = (job.key(), held, read_peak, kernel_settings(), *registered_rules.values())
        with _torch.plain_dispatch(), collection_paused():
            return self._steps.get(key) or self._steps.put(key, self._compile(job, held, read_peak))

    def frontier(self, job: Job, held: int, read_peak: int) -> list[plan.Point]:
        with _torch.plain_dispatch():
            variants = Variants(job)
            self._settle(variants, job, held, read_peak)
            splits = [WHOLE]
            if not self._exact:
                rooms = [variants.plain.peak / 2**i for i in range(1, _FRONTIER_BUDGETS)]
                splits += [*(variants.ranked(room)[0] for room in rooms), variants.lowest]
            schedules = [
                schedule
                for split in dict.fromkeys(splits)
                for variant in _forms(variants, split)
                for schedule in searched_frontier(
                    self._costed(variant.storage, job.forward.state, held)
                )
            ]
        return [
            plan.Point(max(each.peak + held, read_peak), each.cost + _recording_seconds(job))
            for each in pareto(schedules)
        ]

    def _compile(self, job: Job, held: int, read_peak: int) -> Compiled:
        variants = Variants(job)
        self._settle(variants, job, held, read_peak)
        limit, structure = self.budget.bytes, _structure(job.forward)
        room = None if limit is None else limit - held
        decision = self._decisions.get(structure)
        planned = decision and self._as_decided(variants, decision, job, held, room)
        if decision and planned:
            plain_peak = (
                decision.plain_peak * variants.activation_bytes // decision.activation_bytes
            )
        else:
            plain_peak = variants.plain.peak
            planned = self._search(variants, job, held, room)
            decision = _Decision(variants.activation_bytes, plain_peak, *planned.variant[:2])
            self._decisions.put(structure, decision)

        (split, _, built, storage), graph, schedule, plain = planned
        peak = max(schedule.peak + held, read_peak)
        if limit is not None and peak > limit:
            raise _over_budget(
                limit, peak, plan.floor_report(storage, graph, schedule, held), read_peak
            )
        code = generate(storage, graph, schedule.order)
        summary = plan.Plan(
            peak_bytes=peak,
            seconds=schedule.cost + _recording_seconds(job),
            budget_bytes=limit,
            plain_peak_bytes=max((plain.peak if split == WHOLE else plain_peak) + held, read_peak),
            recompute_seconds=schedule.cost - plain.cost,
            _details=plan.Details(
                plan.split(built.pieces),
                plan.recomputed(storage, graph, schedule),
                code,
                graph,
                schedule.peak if room is None else room,
            ),
        )
        _log.info("planned a step of %d ops: %r", len(built.program.ops), summary)
        return Compiled(code, summary, *_traffic(storage, schedule, len(job.forward.outputs)))

    def _settle(self, variants: Variants, job: Job, held: int, read_peak: int) -> None:
        if self.budget.bytes is None and not self.budget.is_lowest:
            storage = variants.get(WHOLE).storage
            plain = Schedule.plain(self._costed(storage, job.forward.state, held))
            trainable = sum(receiver.value.type.nbytes for receiver in job.receivers)
            self.budget.settle(storage.device, max(plain.peak + held, read_peak), trainable)

    def _as_decided(
        self, variants: Variants, decision: _Decision, job: Job, held: int, room: int | None
    ) -> _Planned | None:
        growth, split = variants.activation_bytes / decision.activation_bytes, decision.split
        if room is not None and decision.plain_peak * growth <= room:
            tries = [(WHOLE, False), (split, decision.compact)]
        elif growth <= _MOST_GROWTH:
            fewer = split._replace(slices=min(math.ceil(split.slices * growth), split.slices))
            tries = [(fewer, decision.compact), (split, decision.compact)]
        else:
            return None
        for form in dict.fromkeys(tries):
            planned = self._plan(variants.get(*form), job, held, room, LOWEST_SLOWDOWN, hurry=True)
            if room is None or planned.schedule.peak <= room:
                return planned
        return None

    def _search(self, variants: Variants, job: Job, held: int, room: int | None) -> _Planned:
        """The fastest plan that fits. If none does, one whose peak is a budget that works."""
        tried: dict[Split, list[_Planned]] = {}
        for split in self._splits(variants, room):
            if split in tried:
                continue
            tried[split], slowdown = [], LOWEST_SLOWDOWN / variants.slowdown(split)
            for variant in _forms(variants, split):
                tried[split].append(planned := self._plan(variant, job, held, room, slowdown))
                if room is not None and planned.plain.peak <= room:
                    break
            if fitting := [p for p in tried[split] if room is not None and p.schedule.peak <= room]:
                return min(fitting, key=lambda each: each.schedule.cost)
        always_tried = tried.get(WHOLE, []) + tried.get(
            WHOLE if self._exact else variants.lowest, []
        )
        return min(always_tried, key=lambda each: each.schedule.peak)

    def _splits(self, variants: Variants, room: int | None) -> Iterator[Split]:
        if self._exact:
            yield WHOLE
            return
        if room is not None:
            yield from variants.ranked(room)
        yield variants.lowest

    def _plan(
        self,
        variant: Variant,
        job: Job,
        held: int,
        room: int | None,
        slowdown: float,
        hurry: bool = False,
    ) -> _Planned:
        graph = self._costed(variant.storage, job.forward.state, held, hurry)
        plain = Schedule.plain(graph)
        if room is None:
            schedule = self._scheduler.lowest(graph, plain, slowdown, hurry)
        else:
            schedule = self._scheduler.within(graph, room, plain, hurry)
        return _Planned(variant, graph, schedule, plain)

    def _costed(
        self, storage: StorageGraph, tensors: Mapping[Value, Tensor], held: int, hurry: bool = False
    ) -> Graph:
        room = self.budget.limit(storage.device) - held
        resident = partial(storage.resident_operands, tensors=tensors)
        return storage.graph(op_costs(storage.nodes, storage.device, room, resident, hurry))

    def read(self, program: Program, held: int, optional: bool) -> tuple[list[Tensor], int] | None:
        """The outputs of a forward-only program, and its peak; see `record.reads.Evaluator`.

        If it cannot fit, it runs at its lowest peak all the same. The step is then certain to
        fail, and must be recorded to its end to tell which budget would work.
        """
        key = (program.key(), held, optional, self.budget.bytes, kernel_settings())
        known = self._reads.get(key)
        if known is None:
            hurry = bool(self._seen_reads.get(_structure(program)))
            self._seen_reads.put(_structure(program), True)
            storage = StorageGraph(strip_marks(program), main_device(program))
            graph = self._costed(storage, program.state, held, hurry)
            room, schedule = self.budget.limit(storage.device) - held, Schedule.plain(graph)
            if optional and schedule.peak > _OPTIONAL_SHARE * room:
                return None
            schedule = self._scheduler.within(graph, room, schedule, hurry)
            code = generate(storage, graph, schedule.order)
            known = self._reads.put(key, (code, schedule.peak + held))
        code, peak = known
        _, (outputs, _) = Run(code, [program.state[value] for value in program.inputs]).resume()
        return [tensor.detach() for tensor in outputs], peak


def _forms(variants: Variants, split: Split) -> Iterator[Variant]:
    yield (direct := variants.get(split))
    if direct.joint.can_compact:
        yield variants.get(split, compact=True)


def _structure(program: Program) -> Hashable:
    """What stays when only sizes and scalars change."""
    return tuple([op.operator for op in program.ops])


def _recording_seconds(job: Job) -> float:
    return _RECORDING_SECONDS_PER_OP * (len(job.forward.ops) + 1)


def _traffic(
    storage: StorageGraph, schedule: Schedule, outputs: int
) -> tuple[tuple[int, ...], frozenset[int], frozenset[int]]:
    ops = [storage.nodes[node] for node in schedule.order.tolist()]
    requests = [op.args["request"] if op.operator.effect else None for op in ops]
    published = requests.index(PUBLISH)
    late = {storage.roots[value] for op in ops[published + 1 :] for value in op.data_operands}
    handed = ops[published].args["operands"][:outputs]
    return (
        tuple(request[1] for request in requests if isinstance(request, tuple)),
        frozenset(i for i, value in enumerate(values_in(storage.program.inputs)) if value in late),
        frozenset(i for i, value in enumerate(handed) if storage.roots[value] in late),
    )


def _over_budget(limit: int, peak: int, floor: str, read_peak: int) -> BudgetError:
    if peak == read_peak:
        floor = "That peak comes from computing a value that the model's Python reads."
    return BudgetError(
        f"the step does not fit in {format_size(limit)}. The lowest peak found is "
        f"{format_size(peak)}, so memory={peak} works.\n{floor}",
        peak,
    )
