"""From a job to code that fits the budget: differentiate, simplify, cost, plan, lower."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lowtide import _torch
from lowtide.autodiff.templates import registered_rules
from lowtide.caching import BoundedCache
from lowtide.cost import op_costs
from lowtide.cost.store import kernel_settings
from lowtide.driver import joint, plan
from lowtide.driver.budget import Budget
from lowtide.driver.scheduler import Scheduler
from lowtide.errors import BudgetError
from lowtide.ir import Program, Value, values_in
from lowtide.ir.kernels import result_device
from lowtide.lower import Code, Run, StorageGraph, generate
from lowtide.passes import strip_marks
from lowtide.planner import Graph, Schedule
from lowtide.record.replay import Replays
from lowtide.sizes import format_size

_log = logging.getLogger("lowtide")
_RECORDING_SECONDS_PER_OP = 5e-5
_OPTIONAL_SHARE = 0.8
"""What reads keep for later ones must leave room for what the recording has yet to allocate."""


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
    inner_targets: frozenset[int]


class Compiler:
    def __init__(self, budget: Budget, static: bool = False) -> None:
        self.budget = budget
        self.replays = Replays() if static else None
        self._scheduler = Scheduler()
        self._steps: BoundedCache[Compiled] = BoundedCache(16)
        self._reads: BoundedCache[tuple[Code, int]] = BoundedCache(64)
        self._shapeless: BoundedCache[bool] = BoundedCache(64)
        """The sequences of operators that were costed before, at some size."""

    def step(self, job: joint.Job, held: int, read_peak: int) -> Compiled:
        """`held` bytes are taken throughout, and value reads have needed `read_peak`."""
        key = (job.key(), held, read_peak, kernel_settings(), *registered_rules.values())
        with _torch.plain_dispatch():
            return self._steps.get(key) or self._steps.put(key, self._compile(job, held, read_peak))

    def _compile(self, job: joint.Job, held: int, read_peak: int) -> Compiled:
        program, kept, inner_targets = joint.build(job)
        storage = StorageGraph(program, _main_device(program), kept)
        graph = self._costed(storage, job.forward.state, held)
        plain = Schedule.plain(graph)
        trainable = sum(receiver.value.type.nbytes for receiver in job.receivers)
        self.budget.settle(storage.device, max(plain.peak + held, read_peak), trainable)

        limit = self.budget.bytes
        if limit is None:
            schedule = self._scheduler.lowest(graph, plain)
        else:
            schedule = self._scheduler.within(graph, limit - held, plain)
        peak = max(schedule.peak + held, read_peak)
        if limit is not None and peak > limit:
            raise _over_budget(
                limit, peak, plan.floor_report(storage, graph, schedule, held), read_peak
            )

        code = generate(storage, graph, schedule.order)
        recording = _RECORDING_SECONDS_PER_OP * (len(job.forward.ops) + 1)
        summary = plan.Plan(
            peak_bytes=peak,
            seconds=schedule.cost + recording,
            budget_bytes=limit,
            plain_peak_bytes=max(plain.peak + held, read_peak),
            plain_seconds=plain.cost + recording,
            _recomputed=plan.recomputed(storage, graph, schedule),
            _code=code,
        )
        _log.info("planned a step of %d ops: %r", len(program.ops), summary)
        return Compiled(
            code, summary, *_traffic(storage, schedule, len(job.forward.outputs)), inner_targets
        )

    def _costed(self, storage: StorageGraph, tensors: Mapping[Value, Tensor], held: int) -> Graph:
        operators = tuple([op.operator for op in storage.nodes])
        hurry = bool(self._shapeless.get(operators))
        self._shapeless.put(operators, True)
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
            storage = StorageGraph(strip_marks(program), _main_device(program))
            graph = self._costed(storage, program.state, held)
            room, schedule = self.budget.limit(storage.device) - held, Schedule.plain(graph)
            if optional and schedule.peak > _OPTIONAL_SHARE * room:
                return None
            if schedule.peak > room:
                schedule = self._scheduler.within(graph, room, schedule)
            known = self._reads.put(
                key, (generate(storage, graph, schedule.order), schedule.peak + held)
            )
        code, peak = known
        _, (outputs, _) = Run(code, [program.state[value] for value in program.inputs]).resume()
        return [tensor.detach() for tensor in outputs], peak


def _main_device(program: Program) -> torch.device:
    """The budget is for the accelerator, if the program uses one."""
    return result_device([value.type for op in program.ops for value in op.defined])


def _traffic(
    storage: StorageGraph, schedule: Schedule, outputs: int
) -> tuple[tuple[int, ...], frozenset[int], frozenset[int]]:
    ops = [storage.nodes[node] for node in schedule.order.tolist()]
    requests = [op.args["request"] if op.operator.effect else None for op in ops]
    published = requests.index(joint.PUBLISH)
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
