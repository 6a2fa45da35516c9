"""Plans a model that has no weights, from estimated costs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from lowtide import _torch
from lowtide.collector import collection_paused
from lowtide.driver.budget import Budget
from lowtide.driver.call import Call
from lowtide.driver.compiler import Compiler
from lowtide.driver.joint import Job
from lowtide.driver.loss import checked, default_loss
from lowtide.driver.plan import Plan
from lowtide.driver.variants import Variants, most_slices
from lowtide.errors import BudgetError
from lowtide.ir.types import CPU
from lowtide.pipeline.options import Pipeline
from lowtide.pipeline.plan import PipelinePlan
from lowtide.pipeline.profile import Hardware
from lowtide.pipeline.simulated import simulate
from lowtide.pipeline.weights import Weights
from lowtide.sizing.subjects import Subject
from lowtide.split import Split

_STATE_BYTES = {
    "adamw": lambda p: 2 * p.nbytes,
    "adamw8bit": lambda p: 2 * p.numel(),
    "momentum": lambda p: p.nbytes,
    "sgd": lambda p: 0,
}
_PROBES = 3
_MOST_PROBED_OPS = 3000
_TILES_IN_THE_ROOM = 8


@dataclass
class Forecast:
    """Sizes are those on one device: in a pipeline, the fullest."""

    device_bytes: int
    weight_bytes: int
    optimizer_bytes: int
    step_bytes: int | None = None
    """If it does not fit, the least that was found. None if the weights leave it no room."""
    plan: Plan | PipelinePlan | None = None
    slowdown: float | None = None
    """Over a step that recomputes, splits and waits for nothing."""
    largest_batch: int | None = 0
    """None if more micro-batches take no more memory."""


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
    compiler = Compiler(Budget(room), estimates=True)
    with _recorded(subject, subject.samples, compiler) as (call, job):
        gradients = sum(receiver.value.type.nbytes for receiver in job.receivers)
        if gradients >= room:
            result.step_bytes = gradients
            return
        try:
            result.plan = plan = call.compile(job).plan
        except BudgetError as error:
            result.step_bytes = error.minimum_bytes
        else:
            details, result.step_bytes = plan._details, plan.peak_bytes
            result.slowdown = (
                details.schedule.cost / details.graph.cost.sum() * details.split_slowdown
            )
    largest = _largest_batch(subject, compiler, room, gradients)
    is_known = result.plan is not None
    result.largest_batch = (
        max(largest, subject.samples) if is_known else min(largest, subject.samples - 1)
    )


@contextmanager
def _recorded(subject: Subject, samples: int, compiler: Compiler) -> Iterator[tuple[Call, Job]]:
    def forward(**batch: Any) -> Any:
        return checked(default_loss(subject.model(**batch)))

    call = Call(compiler, subject.model, forward, (), subject.batch(samples))
    try:
        with _torch.plain_dispatch(), collection_paused():
            yield call, call.job([call.value_of(call.recording.result)], is_seeded=True)
    finally:
        call.recording.undo()


def _largest_batch(subject: Subject, compiler: Compiler, room: int, gradients: int) -> int:
    """The largest slice that a few probes show to fit, times the most slices of a step."""
    tile = 1 << max(int(math.log2((room - gradients) / _TILES_IN_THE_ROOM)), 12)
    fitting, slices, samples, known = 0, 1, 2, (0, 0.0)
    for _ in range(_PROBES + 1):
        with _recorded(subject, samples, compiler) as (call, job):
            variants, split = Variants(job, None), Split(1, tile)
            while variants.forward_ops(split) > _MOST_PROBED_OPS + len(job.needed.ops):
                split = Split(1, 2 * (split.tile_bytes or 0))
            peak = variants.lowest_peak(split) + call.held(job)
            if not known[0]:
                slices = most_slices(job)
        if peak <= room:
            fitting = max(fitting, samples)
        slope = (peak - (known[1] or gradients)) / (samples - known[0])
        known, aim = (samples, peak), gradients + 0.95 * (room - gradients)
        samples = max(samples + math.floor((aim - peak) / slope), 1) if slope > 0 else 2 * samples
        if samples <= 1.05 * fitting or samples == known[0] or not math.isfinite(peak):
            break
    return fitting * slices


def _on_several(subject: Subject, result: Forecast, stages: int) -> None:
    """The cuts even out the time, so some ranks have more than their share of the weights."""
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
