"""Forecasts a step with `offload=`, by the policy and the planner that a real one follows."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from lowtide.compiler.budget import Budget, Budgets
from lowtide.compiler.plan import Plan
from lowtide.compiler.spec import StepSpec
from lowtide.errors import BudgetError
from lowtide.offload import policy
from lowtide.planner.traffic import Route
from lowtide.runtime.call import Call
from lowtide.sizing.batches import recorded
from lowtide.sizing.quantized import stored_bytes
from lowtide.sizing.setup import Setup
from lowtide.sizing.subjects import Subject


class Offloaded(NamedTuple):
    """Where a forecast puts the bytes."""

    weight_bytes: int
    optimizer_bytes: int
    step_bytes: int
    plan: Plan | None
    offloaded_bytes: dict[str, int]
    """The weights, gradients and optimizer state in each kind of slower memory."""
    update_seconds: float
    """How long the update waits for those."""


def offloaded(subject: Subject, setup: Setup) -> Offloaded:
    model = subject.model
    with recorded(subject, subject.samples, setup.step(model, setup.device_bytes)) as (call, spec):
        weights = [p for p in model.parameters() if p.nbytes >= policy.LEAST_BYTES]
        claims = [_claim(setup, weight) for weight in weights]
        fixed = stored_bytes(model) - sum(claim.weight_bytes for claim in claims)
        free = setup.device_bytes - fixed
        room = policy.device_room(claims, free, policy.step_share(call.trace.outline))
        for given_room in dict.fromkeys([room, 0]):
            names = policy.assign(claims, given_room, setup.host_bytes, setup.has_disk)
            if (result := _planned(call, spec, setup, weights, names, subject)).plan:
                break
        return result


def _claim(setup: Setup, weight: torch.Tensor) -> policy.Claim:
    size = weight.nbytes + (weight.nbytes + setup.state_of(weight)) * weight.requires_grad
    return policy.Claim(weight.nbytes, weight.requires_grad, size, size)


def _planned(
    call: Call,
    spec: StepSpec,
    setup: Setup,
    weights: list[torch.nn.Parameter],
    names: list[str | None],
    subject: Subject,
) -> Offloaded:
    routes = setup.routes()
    moved = [(weight, routes[name]) for weight, name in zip(weights, names) if name]
    sizes = {
        name: sum(_claim(setup, weight).on_host for weight, route in moved if route.name == name)
        for name in routes
    }
    trained = [(weight, route) for weight, route in moved if weight.requires_grad]
    weight_bytes = stored_bytes(subject.model) - sum(weight.nbytes for weight, _ in moved)
    state = setup.state_bytes(subject.model) - sum(setup.state_of(w) for w, _ in trained)
    seconds = sum(route.seconds(_claim(setup, weight).on_host) for weight, route in trained)
    rooms = {"host": setup.host_bytes - sizes.get("host", 0), "disk": math.inf}
    spills = tuple(route._replace(room=rooms[name]) for name, route in routes.items())
    spec = replace(_with_routes(call, spec, {id(w): route for w, route in moved}), spills=spills)
    budgets = Budgets(Budget(max(setup.device_bytes - weight_bytes - state, 1)))
    try:
        plan = call.compile(spec, budgets).plan
    except BudgetError as error:
        return Offloaded(weight_bytes, state, error.minimum_bytes, None, sizes, seconds)
    return Offloaded(weight_bytes, state, plan.peak_bytes, plan, sizes, seconds)


def _with_routes(call: Call, spec: StepSpec, routes: dict[int, Route]) -> StepSpec:
    inputs = call.bindings.inputs.items()
    receivers = (
        target._replace(keeps=False, route=routes[id(tensor)]) if id(tensor) in routes else target
        for target, tensor in zip(spec.receivers, call.tensors)
    )
    remote = tuple((value, routes[id(tensor)]) for value, tensor in inputs if id(tensor) in routes)
    return replace(spec, receivers=tuple(receivers), remote=remote)
