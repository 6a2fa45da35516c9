"""Float32 master copies of half-precision weights, kept in the optimizer's state.

An update that is small beside its weight is lost when it is rounded to bf16. A master adds it up.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lowtide.errors import ArgumentError

KEY, DTYPE = "master_weight", torch.float32
_HALVES = (torch.bfloat16, torch.float16)


def is_due(parameter: Tensor, state: Mapping[str, Any], is_asked_for: bool) -> bool:
    """Whether `parameter` is updated through a master. State that has one works no other way."""
    return parameter.dtype in _HALVES and (is_asked_for or KEY in state)


def is_in(state: Mapping[str, Any]) -> bool:
    return KEY in state and state[KEY].dtype == DTYPE


def keep_through_loading(optimizer: Optimizer) -> None:
    """Keep `optimizer.load_state_dict` from rounding masters and their state to half precision."""
    kept: dict[Tensor, dict[str, Tensor]] = {}

    def before(optimizer: Optimizer, saved: dict[str, Any]) -> None:
        keys = (key for group in saved["param_groups"] for key in group["params"])
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        kept.clear()
        for key, parameter in zip(keys, parameters):
            state = saved["state"].get(key, {}) if parameter.dtype in _HALVES else {}
            kept[parameter] = {k: t for k, t in state.items() if getattr(t, "dtype", 0) == DTYPE}

    def after(optimizer: Optimizer) -> None:
        while kept:
            parameter, wide = kept.popitem()
            for key, tensor in wide.items():
                state = optimizer.state[parameter]
                state[key] = tensor.to(state[key].device, copy=True)

    optimizer.register_load_state_dict_pre_hook(before)
    optimizer.register_load_state_dict_post_hook(after)


def check_unrounded(states: Iterable[Any]) -> None:
    if any(
        type(state) is dict and KEY in state and state[KEY].dtype in _HALVES for state in states
    ):
        raise ArgumentError(
            "optimizer.load_state_dict has rounded the master weights and their state to half "
            "precision. Call it after train_step(..., master_weights=True), which prevents that."
        )


def widened(tensor: Tensor) -> Tensor:
    """`tensor` in a master's precision and layout. Fused updates need the layouts to agree."""
    if tensor.is_sparse:
        return tensor.to(DTYPE)
    return tensor.detach().to(DTYPE, memory_format=torch.contiguous_format).contiguous()


@contextmanager
def standing_in(
    parameter: Tensor, states: MutableMapping[Tensor, Any], is_asked_for: bool
) -> Iterator[Tensor]:
    """The tensor to update for `parameter`. A master gets its gradient and state, and is rounded
    back into it."""
    if parameter.grad is None or not is_due(parameter, states.get(parameter, {}), is_asked_for):
        yield parameter
        return
    state, weight = states[parameter], parameter.detach()
    if is_in(state):
        _follow(state[KEY], weight)
    else:
        state[KEY] = weight
        state |= {k: widened(t) for k, t in state.items() if getattr(t, "dtype", None) in _HALVES}
    state[KEY].grad = widened(parameter.grad)  # This may run out of memory, so it comes first.
    master = state.pop(KEY)
    states[master] = state
    try:
        yield master
        weight.copy_(master)
    finally:
        master.grad = None
        states[parameter] = states.pop(master) | {KEY: master}


def _follow(master: Tensor, weight: Tensor) -> None:
    """Take over the elements of `weight` that something else has written since the last update."""
    torch.where(master.to(weight.dtype) == weight, master, weight, out=master)
