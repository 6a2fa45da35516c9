"""Plans a model that has no weights, from estimated costs."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import nn

from lowtide.api.simulation import simulate
from lowtide.compiler.budget import Budget
from lowtide.compiler.compiler import Compiler
from lowtide.compiler.costs import Estimated
from lowtide.compiler.plan import Plan
from lowtide.compiler.search import SHALLOW
from lowtide.distributed.pipeline.options import Pipeline
from lowtide.distributed.pipeline.plan import PipelinePlan
from lowtide.errors import ArgumentError, BudgetError
from lowtide.ir.types import CPU
from lowtide.parameters.table import Weights
from lowtide.planner.transfers import Route
from lowtide.sizing.batches import BatchSearch, recorded
from lowtide.sizing.gpus import Gpu
from lowtide.sizing.offloading import offloaded
from lowtide.sizing.quantized import stored_bytes
from lowtide.sizing.subjects import Subject
from lowtide.target import Hardware, usual_routes

_STATE_BYTES = {
    "adamw": lambda width: 2 * width,
    "adamw8bit": lambda width: 2,
    "momentum": lambda width: width,
    "sgd": lambda width: 0,
}
"""For each element, given the bytes of the weight that the optimizer updates."""
_LONGEST_TRIED = 1 << 20
_PROBES = 3


class Setup(NamedTuple):
    """How and where a model is to be trained."""

    optimizer: str
    has_master_weights: bool
    device_bytes: int
    stages: int
    gpu: Gpu | None
    host_bytes: int = 0
    has_disk: bool = False

    def state_of(self, weight: torch.Tensor) -> int:
        """The optimizer's state, and its float32 copy of a half-precision weight."""
        has_copy = self.has_master_weights and weight.itemsize < 4
        each = _STATE_BYTES[self.optimizer](4 if has_copy else weight.itemsize) + 4 * has_copy
        return weight.numel() * each

    def state_bytes(self, model: nn.Module) -> int:
        return sum(self.state_of(p) for p in model.parameters() if p.requires_grad)

    def routes(self) -> dict[str, Route]:
        """The ways to where offloading may put things. Only a GPU has a host beside it."""
        device = torch.device("cuda") if self.gpu or self.host_bytes else CPU
        is_given = {"host": self.host_bytes, "disk": self.has_disk}
        return {name: route for name, route in usual_routes(device).items() if is_given[name]}

    def hardware(self, model: nn.Module) -> Hardware | None:
        """The GPU's speeds in practice, which are about half of its data sheet's."""
        if not self.gpu:
            return None
        weights = (p for p in model.parameters() if p.is_floating_point())
        is_half = max(weights, key=torch.numel).itemsize < 4
        teraflops = self.gpu.half_teraflops if is_half else self.gpu.single_teraflops
        link = Hardware.usual(torch.device("cuda")).link_bandwidth
        return Hardware(teraflops * 1e12 / 2, self.gpu.gigabytes_a_second * 1e9 / 2, link)

    def compiler(self, model: nn.Module, room: int) -> Compiler:
        return Compiler(Budget(room), costs=Estimated(self.hardware(model)), depth=SHALLOW)

    def kernels(self) -> AbstractContextManager[object]:
        """A GPU's attention keeps no scores even with dropout. The CPU's does so only without."""
        attention: Any = F.scaled_dot_product_attention

        def without_dropout(*args: Any, dropout_p: float = 0.0, **kwargs: Any) -> Any:
            return (
                attention(*args[:4], 0.0, *args[5:], **kwargs)
                if args[4:]
                else attention(*args, **kwargs)
            )

        return patch.object(F, attention.__name__, without_dropout) if self.gpu else nullcontext()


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
    step_seconds: float | None = None
    """Known only for a GPU by name."""
    offloaded_bytes: dict[str, int] | None = None
    """The weights, gradients and optimizer state on the "host" and on the "disk"."""


def forecast(subject: Subject, setup: Setup) -> Forecast:
    model, stages = subject.model, setup.stages
    weights, state = stored_bytes(model), setup.state_bytes(model)
    result = Forecast(setup.device_bytes, -(-weights // stages), -(-state // stages))
    room = setup.device_bytes - result.weight_bytes - result.optimizer_bytes
    if setup.routes():
        _with_offload(subject, setup, result)
    elif room > 0 and stages > 1:
        _on_several(subject, setup, result)
    elif room > 0:
        Weights(model).leave_meta(CPU)
        _on_one(subject, setup, result, room)
    return result


def _search(subject: Subject, setup: Setup) -> BatchSearch | None:
    """A search on one device, unless weights, state and gradients leave no room."""
    model = subject.model
    room = setup.device_bytes - stored_bytes(model) - setup.state_bytes(model)
    gradients = sum(p.nbytes for p in model.parameters() if p.requires_grad)
    if gradients >= room:
        return None
    Weights(model).leave_meta(CPU)
    return BatchSearch(subject, setup.compiler(model, room), room, gradients)


def fits(subject: Subject, setup: Setup) -> bool:
    """A quick answer for one device. If it is yes, `forecast` agrees."""
    search = _search(subject, setup)
    return search is not None and search.fits(subject.samples)


def longest_length(subject: Subject, setup: Setup) -> int:
    """The longest sequence found to fit at the subject's batch, or 0."""
    if not (subject.tokens and subject.length and setup.stages == 1):
        raise ArgumentError("--longest is for a Hugging Face language model on one device")
    search = _search(subject._replace(batch=partial(subject.tokens, subject.samples)), setup)
    most = subject.positions or _LONGEST_TRIED
    return search.longest(min(subject.length, most), most, subject.samples > 1) if search else 0


def _on_one(subject: Subject, setup: Setup, result: Forecast, room: int) -> None:
    compiler, is_split = setup.compiler(subject.model, room), False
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
            is_split, result.step_seconds = bool(details.split), setup.gpu and details.schedule.cost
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


def _with_offload(subject: Subject, setup: Setup, result: Forecast) -> None:
    Weights(subject.model).leave_meta(CPU)
    found = offloaded(subject, setup)
    result.weight_bytes, result.optimizer_bytes, result.step_bytes = found[:3]
    result.plan, result.offloaded_bytes = found.plan, found.away_bytes
    if found.plan:
        details = found.plan._details
        seconds = details.schedule.cost + found.update_seconds
        result.slowdown = seconds / details.graph.cost.sum() * details.split_slowdown
        result.step_seconds = setup.gpu and seconds
        result.largest_batch, result.larger_batches_untried = subject.samples, True


def _on_several(subject: Subject, setup: Setup, result: Forecast) -> None:
    """Forecast a pipeline. Cuts balance time, so some ranks get more than their share of bytes."""
    model, stages = subject.model, setup.stages
    hardware = setup.hardware(model) or Hardware.usual(torch.device("cuda"))
    planned = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    stored, pipeline = stored_bytes(model) / planned, Pipeline("1f1b", per_micro_batch=True)
    growth = stored + setup.state_bytes(model) / planned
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
        result.weight_bytes = math.ceil(stored * fullest.weight_bytes)
        result.step_bytes = fullest.peak_bytes
        result.optimizer_bytes = math.ceil((growth - stored) * fullest.weight_bytes)
        if growth * fullest.weight_bytes + fullest.peak_bytes <= result.device_bytes:
            redone = sum(rank.recompute_share for rank in plan.ranks) / stages
            result.plan, result.slowdown = plan, 1 / (1 - plan.idle_share) / (1 - redone)
            result.largest_batch = None
            return
