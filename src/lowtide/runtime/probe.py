"""Learns how an optimizer behaves, by stepping a copy of it on tiny parameters."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, optim

from lowtide import _torch
from lowtide.compiler.budget import OPTIMIZER_COPIES
from lowtide.record.draws import claim, set_state, state_bytes

_OWN_PARTS = ("param_groups", "state", "step")
_PRIMES = (3, 5, 7, 11, 13)
"""The sizes of a tiny parameter. The factors of a state tensor's size then name its axes."""


def is_per_parameter(optimizer: optim.Optimizer) -> bool:
    """Whether copies of `optimizer` agree when stepping tiny parameters together and singly."""
    if type(optimizer).step.__module__.startswith("torch.optim."):
        return not isinstance(optimizer, optim.LBFGS)
    if any(isinstance(member, optim.Optimizer) for member in vars(optimizer).values()):
        return False
    try:
        with _generator_kept():
            return all(
                torch.allclose(
                    _trained(optimizer, group), _trained(optimizer, group, True), 0, 1e-7
                )
                for group in optimizer.param_groups
                if group["params"]
            )
    except Exception:  # The optimizer depends on its real parameters in some way.
        return False


def is_elementwise(optimizer: optim.Optimizer) -> bool:
    """Whether copies of `optimizer` agree when stepping tiny parameters whole and in halves."""
    try:
        with _generator_kept():
            return all(
                torch.allclose(
                    _trained(optimizer, group), _trained(optimizer, group, parts=2), 0, 1e-6
                )
                for group in optimizer.param_groups
                if group["params"]
            )
    except Exception:
        return False


class StateSizes:
    """Predicts the state that one optimizer will make for a parameter."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], list[tuple[int, int]]] = {}

    def of(
        self,
        optimizer: optim.Optimizer,
        group: dict[str, Any],
        parameter: Tensor,
        dtype: torch.dtype,
    ) -> Iterator[int]:
        """The bytes of each tensor on the parameter's device, if it is updated in `dtype`."""
        shape = parameter.shape if parameter.dim() <= len(_PRIMES) else (parameter.numel(),)
        if (key := (id(group), len(shape), dtype, parameter.device)) not in self._known:
            tiny = torch.ones(_PRIMES[: len(shape)], dtype=dtype, device=parameter.device)
            self._known[key] = _state_of(optimizer, group, torch.nn.Parameter(tiny))
        for count, nbytes in self._known[key]:
            for prime, size in zip(_PRIMES, shape):
                while count and count % prime == 0:
                    count, nbytes = count // prime, nbytes * size
            yield count * nbytes


def _state_of(
    optimizer: optim.Optimizer, group: dict[str, Any], tiny: Tensor
) -> list[tuple[int, int]]:
    """The count and size of the elements in each tensor of state. Adam's, if the trial fails."""
    tiny.grad = torch.ones_like(tiny)
    try:
        twin = _twin(optimizer, group)
        twin.param_groups[0]["params"] = [tiny]
        with _generator_kept():
            twin.step()
        made = [t for t in _torch.tree_flatten(twin.state[tiny])[0] if isinstance(t, Tensor)]
    except Exception:
        made = [tiny] * OPTIMIZER_COPIES
    return [(each.numel(), each.itemsize) for each in made if each.device == tiny.device]


@contextmanager
def _generator_kept() -> Iterator[None]:
    own_state = state_bytes(claim(torch.default_generator)[0])  # A copy may draw from it.
    try:
        yield
    finally:
        set_state(torch.default_generator, own_state)


def _twin(optimizer: optim.Optimizer, group: dict[str, Any]) -> optim.Optimizer:
    """A copy of `optimizer` with this one group, and no state."""
    twin = object.__new__(type(optimizer))
    shared = {id(p): p for each in optimizer.param_groups for p in each["params"]}
    members = {name: item for name, item in vars(optimizer).items() if name not in _OWN_PARTS}
    vars(twin).update(copy.deepcopy(members, shared))
    twin.param_groups, twin.state = [copy.deepcopy(group, shared)], defaultdict(dict)
    return twin


def _trained(
    optimizer: optim.Optimizer, group: dict[str, Any], apart: bool = False, parts: int = 1
) -> Tensor:
    ramp = torch.arange(1.0, 49.0, device=group["params"][0].device).view(3 * parts, -1, 4)
    parameters: list[Tensor] = [torch.nn.Parameter(each.sin()) for each in ramp]
    twin = _twin(optimizer, group)
    for scale in (1e3, 1.0, 1e-2):  # Clipping shows only in gradients of differing norms.
        for parameter, each in zip(parameters, ramp):
            parameter.grad = scale * each * (scale * each).cos()
        for chosen in [[parameter] for parameter in parameters] if apart else [parameters]:
            twin.param_groups[0]["params"] = chosen
            twin.step()
    return torch.cat(parameters).detach()
