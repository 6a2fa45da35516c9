"""Plans a model that has no weights, from estimated costs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from lowtide.api.simulation import simulate
from lowtide.compiler.budget import Budget
from lowtide.compiler.compiler import Compiler
from lowtide.compiler.costs import Estimated
from lowtide.compiler.plan import Plan
from lowtide.compiler.scheduler import Effort
from lowtide.compiler.search import Depth
from lowtide.distributed.pipeline.options import Pipeline
from lowtide.distributed.pipeline.plan import PipelinePlan
from lowtide.distributed.state.weights import Weights
from lowtide.errors import BudgetError
from lowtide.ir.types import CPU
from lowtide.sizing.batches import BatchSearch, recorded
from lowtide.sizing.subjects import Subject
from lowtide.target import Hardware

_STATE_BYTES = {
    "adamw": lambda p: 2 * p.nbytes,
    "adamw8bit": lambda p: 2 * p.numel(),
    "momentum": lambda p: p.nbytes,
    "sgd": lambda p: 0,
}
_PROBES = 3
DEPTH = Depth((Effort.SEEDED, Effort.SEARCHED), most_ops=40_000)
"""A shallow search, with which a forecast for a large model takes about half a minute."""


@dataclass
class Forecast:
    """The answer to "will it fit?". Sizes are for one device: in a pipeline, the fullest."""

    device_bytes: int
    weight_bytes: int
    optimizer_bytes: int
    step_bytes: int | None = None
    """The step's peak, or the lowest found if it does not fit. None if weights leave no room."""
    plan: Plan | PipelinePlan | None = None
    slowdown: float | None = None
    """The time, over that of a step that recomputes, splits and waits for nothing."""
    largest_batch: int | None = 0
    """None if more micro-batches take no more memory."""
    larger_batches_untried: bool = False
    """Whether the search for the largest batch ended at its own limit, and not the budget."""


def forecast(subject: Subject, optimizer: str, device_bytes: int, stages: int) -> Forecast:
    model = subject.model
    weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    state = sum(_STATE_BYTES[optimizer](p) for p in model.parameters() if p.requires_grad)
    result = Forecast(device_bytes, -(-weights // stages), -(-state // stages))
    room = device_bytes - result.weight_bytes - result.optimizer_bytes
    if room > 0 and stages > 1:
        _on_several(subject, result, stages)
    elif room > 0:
        Weights(model).leave_meta(CPU)
        _on_one(subject, result, room)
    return result


def _on_one(subject: Subject, result: Forecast, room: int) -> None:
    compiler, is_split = Compiler(Budget(room), costs=Estimated(), depth=DEPTH), False
    with recorded(subject, subject.samples, compiler) as (call, spec):
        gradients = sum(receiver.value.type.nbytes for receiver in spec.receivers)
        if gradients >= room:
            result.step_bytes = gradients
            return
        try:
            result.plan = plan = call.compile(spec).plan
        except BudgetError as error:
            result.step_bytes = error.minimum_bytes
        else:
            details, result.step_bytes = plan._details, plan.peak_bytes
            is_split = bool(details.split)
            result.slowdown = (
                details.schedule.cost / details.graph.cost.sum() * details.split_slowdown
            )
    search = BatchSearch(subject, compiler, room, gradients)
    largest = search.largest(needs_split=is_split)
    if result.plan:
        largest = max(largest, subject.samples)
    elif largest >= subject.samples:  # Peaks do not rise quite evenly with the batch.
        largest = search.largest(subject.samples - 1)
    result.largest_batch = largest
    result.larger_batches_untried = bool(result.plan) and search.stops_at(largest)


def _on_several(subject: Subject, result: Forecast, stages: int) -> None:
    """Forecast a pipeline. Cuts balance time, so some ranks get more than their share of bytes."""
    hardware, lasting = (
        Hardware.usual(torch.device("cuda")),
        result.weight_bytes + result.optimizer_bytes,
    )
    growth, pipeline = lasting / result.weight_bytes, Pipeline("1f1b", per_micro_batch=True)
    for _ in range(_PROBES):
        options: Any = {"ranks": stages, "hardware": hardware, "pipeline": pipeline}
        room = result.device_bytes - result.weight_bytes - result.optimizer_bytes
        try:
            plan = simulate(
                subject.model, subject.batch(subject.samples), memory=max(room, 1), **options
            )
        except BudgetError as error:
            result.step_bytes = error.minimum_bytes
            return
        fullest = max(plan.ranks, key=lambda rank: growth * rank.weight_bytes + rank.peak_bytes)
        result.weight_bytes, result.step_bytes = fullest.weight_bytes, fullest.peak_bytes
        result.optimizer_bytes = math.ceil((growth - 1) * fullest.weight_bytes)
        if growth * fullest.weight_bytes + fullest.peak_bytes <= result.device_bytes:
            redone = sum(rank.recompute_share for rank in plan.ranks) / stages
            result.plan, result.slowdown = plan, 1 / (1 - plan.idle_share) / (1 - redone)
            result.largest_batch = None
            return
