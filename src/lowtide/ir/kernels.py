"""Applies one operator to tensors. Inference, measuring and generated code share this."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowtide.ir.operators import RNG, Arguments, Operator
from lowtide.ir.placement import default_generator
from lowtide.ir.types import CPU, TensorType

generator_lock = threading.RLock()
"""Held while a shared generator's state is temporarily swapped for another."""


def draw(
    operator: Operator, device: torch.device, state: Tensor, /, *args: Any, **kwargs: Any
) -> tuple[Any, Tensor]:
    """Run a random kernel from the generator state `state`. Returns its result and next state."""
    if operator.seeded_kernel:
        generator = torch.Generator(device)
        generator.set_state(state)
        return operator.seeded_kernel(*args, **kwargs, generator=generator), generator.get_state()
    with generator_lock:
        generator = default_generator(device)
        own = generator.clone_state()
        generator.set_state(state)
        try:
            return operator.kernel(*args, **kwargs), generator.get_state()
        finally:
            generator.set_state(own.get_state())


def stand_in(type: TensorType) -> Tensor:
    """A dummy for a shape-only slot: one expanded zero, or full size to show unusual strides."""
    if not type.is_contiguous:
        return type.empty()
    return torch.zeros((), dtype=type.dtype, device=type.device).expand(type.shape)


def copy_as(tensor: Tensor, type: TensorType) -> Tensor:
    copy = type.empty()
    if type.overlaps:  # Broadcast axes hold one element each.
        size = [1 if step == 0 else n for n, step in zip(type.shape, type.strides)]
        copy.as_strided(size, type.strides).copy_(tensor.as_strided(size, tensor.stride()))
        return copy
    return copy.copy_(tensor)


def laid_out(tensor: Tensor, type: TensorType) -> Tensor:
    """Check `tensor` against `type` and give it those strides, which meta kernels can get wrong."""
    if type.is_sparse:
        return tensor
    if tensor.shape != type.shape or tensor.dtype is not type.dtype or tensor.device != type.device:
        raise RuntimeError(f"it returned {TensorType.of(tensor)}, but its meta kernel gave {type}")
    if tensor.stride() == type.strides and tensor.is_conj() is type.conj:
        return tensor
    if TensorType.of(tensor).same_layout(type):
        return tensor.as_strided(type.shape, type.strides)
    return copy_as(tensor, type)


def refuse_nan(tensor: Tensor) -> None:
    """Raise if `tensor` has a NaN. `amax` propagates NaNs, so no mask has to be allocated."""
    numbers = tensor.coalesce().values() if tensor.is_sparse else tensor.detach()
    numbers = torch.view_as_real(numbers.resolve_conj()) if numbers.is_complex() else numbers
    if numbers.numel() and numbers.amax().isnan():
        raise FloatingPointError("its result has the first NaN of the step")


def arrange(operator: Operator, args: Arguments, returned: Any) -> list[Any]:
    """An op's results, given what its kernel returned: new tensors first, then written slots."""
    slots = operator.returned_slots
    parts = [returned] if len(slots) == 1 else returned or []
    results = [part for part, slot in zip(parts, slots) if slot is None]
    results += [args[slot] for slot in operator.written_slots(args)]
    return [tuple(part) if isinstance(part, list) else part for part in results]


def apply(operator: Operator, args: Arguments, device: torch.device = CPU) -> list[Any]:
    """Run a kernel on `args`, whose written slots it changes, and give the op's results."""
    ordered, named = operator.split(args)
    if RNG not in named:
        return arrange(operator, args, operator.kernel(*ordered, **named))
    returned, state = draw(operator, device, named.pop(RNG), *ordered, **named)
    return [*arrange(operator, args, returned), state]


def map_tensors(function: Callable[[Tensor], Any], item: Any) -> Any:
    if isinstance(item, Tensor):
        return function(item)
    if isinstance(item, tuple | list):
        return tuple([map_tensors(function, member) for member in item])
    return item
