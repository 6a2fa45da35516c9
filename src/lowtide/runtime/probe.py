"""Tests whether an optimizer updates each parameter independently of the others."""

from __future__ import annotations

import copy
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, optim

from lowtide.record.draws import claim, set_state, state_bytes

_OWN_PARTS = ("param_groups", "state", "step")


def is_per_parameter(optimizer: optim.Optimizer) -> bool:
    """Whether copies of `optimizer` agree when stepping tiny parameters together and singly."""
    if type(optimizer).step.__module__.startswith("torch.optim."):
        return not isinstance(optimizer, optim.LBFGS)
    if any(isinstance(member, optim.Optimizer) for member in vars(optimizer).values()):
        return False
    own_state = state_bytes(claim(torch.default_generator)[0])  # The copies may draw from it.
    try:
        return all(
            torch.allclose(
                _trained(optimizer, group, False), _trained(optimizer, group, True), 0, 1e-7
            )
            for group in optimizer.param_groups
            if group["params"]
        )
    except Exception:  # The optimizer depends on its real parameters in some way.
        return False
    finally:
        set_state(torch.default_generator, own_state)


def _trained(optimizer: optim.Optimizer, group: dict[str, Any], apart: bool) -> Tensor:
    ramp = torch.arange(1.0, 49.0, device=group["params"][0].device).view(3, 4, 4)
    parameters: list[Tensor] = [torch.nn.Parameter(each.sin()) for each in ramp]
    twin = object.__new__(type(optimizer))
    shared = {id(p): p for each in optimizer.param_groups for p in each["params"]}
    members = {name: item for name, item in vars(optimizer).items() if name not in _OWN_PARTS}
    vars(twin).update(copy.deepcopy(members, shared))
    twin.param_groups, twin.state = [copy.deepcopy(group, shared)], defaultdict(dict)
    for scale in (1e3, 1.0, 1e-2):  # Clipping shows only in gradients of differing norms.
        for parameter, each in zip(parameters, ramp):
            parameter.grad = scale * each * (scale * each).cos()
        for chosen in [[parameter] for parameter in parameters] if apart else [parameters]:
            twin.param_groups[0]["params"] = chosen
            twin.step()
    return torch.stack(parameters).detach()
