"""Learns what foreign ops cost from their runs on real data.

Someone else's kernel may calibrate itself on what it is given, so it never gets dummy operands.
The first run at each larger size is measured, and stands for the smaller sizes too.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowtide import _torch
from lowtide.cost.estimate import CALL_SECONDS, Cost, estimate
from lowtide.cost.measure import Meter, storage_bytes
from lowtide.errors import CaptureError
from lowtide.ir import Op, Operator, Value
from lowtide.ir.metering import can_meter, metered, unprofiled
from lowtide.ir.operators import RNG, Arguments
from lowtide.ir.placement import default_generator
from lowtide.ir.registry import seen_to_draw
from lowtide.record.state.shared_generators import (
    SharedGenerator,
    draws_followed,
    shared_generators,
)

_COMPARED_ELEMENTS = 1024
_ROUNDINGS = 64
"""Kernels that sum in any order differ by up to so many roundings from run to run."""


class _Size(NamedTuple):
    """An op's arguments: all that a kernel branches on, and the numbers that its work grows by."""

    kind: Hashable
    numbers: tuple[int, ...]
    nbytes: int

    @staticmethod
    def of(target: Operator, args: Arguments) -> _Size:
        kind: list[object] = [target]
        numbers, nbytes = list[int](), 0
        for arg in _torch.tree_leaves([args.get(slot) for slot in target.slots]):
            if isinstance(arg, Value | Tensor):
                tensor = arg.type if isinstance(arg, Value) else arg
                kind.append((tensor.dtype, tensor.device, len(tensor.shape)))
                numbers += tensor.shape
                nbytes += torch.Size(tensor.shape).numel() * tensor.dtype.itemsize
            elif type(arg) is int:
                kind.append(int)
                numbers.append(arg)
            elif not isinstance(arg, torch.Generator | None):
                kind.append(bool(arg) if type(arg) is float else arg)
        return _Size(tuple(kind), tuple(numbers), nbytes)


class _Run(NamedTuple):
    """A measured run. It has a time if the kernel ran twice, and gave the same results."""

    size: _Size
    workspace: int
    seconds: float | None


_runs: dict[Hashable, list[_Run]] = defaultdict(list)
_is_repeated = ContextVar("is_repeated", default=False)
surprises = 0
"""How often a kernel has taken more than its estimate. Plans from before are not to be used."""


def _covering(size: _Size, repeated: bool = False) -> list[_Run]:
    larger = (r for r in _runs[size.kind] if all(map(operator.le, size.numbers, r.size.numbers)))
    return [run for run in larger if run.seconds is not None or not repeated]


def is_repeatable(op: Op) -> bool:
    """Whether the op has been measured, and seen to give the same results twice."""
    return bool(_covering(_Size.of(op.operator, op.args), repeated=True))


def cost_of(op: Op) -> Cost:
    size, cost = _Size.of(op.operator, op.args), estimate(op)
    runs = sorted(_covering(size), key=lambda run: run.size.nbytes)
    if not runs:  # The smaller runs may show that the estimate is too low.
        known = _runs[size.kind]
        scaled = (run.workspace * size.nbytes // max(run.size.nbytes, 1) for run in known)
        return cost._replace(workspace=max([cost.workspace, *scaled]))
    state_bytes = 2 * op.args[RNG].type.nbytes if RNG in op.args else 0
    cost = cost._replace(workspace=min(run.workspace for run in runs) + state_bytes)
    if timed := next((run for run in runs if run.seconds), None):
        assert timed.seconds
        seconds = max(timed.seconds * size.nbytes / max(timed.size.nbytes, 1), CALL_SECONDS)
        cost = cost._replace(seconds=seconds, seconds_in_place=seconds)
    return cost


@contextmanager
def repeating() -> Iterator[None]:
    """Around code whose ops may be run again. A foreign one that cannot be is refused."""
    token = _is_repeated.set(True)
    try:
        yield
    finally:
        _is_repeated.reset(token)


@cache
def observed(target: Operator, meter: Meter, device: torch.device) -> Operator:
    """`target` with kernels that measure themselves."""
    observe = partial(_observe, target, meter, device)
    seeded = target.seeded_kernel and partial(observe, target.seeded_kernel)
    return replace(target, kernel=partial(observe, target.kernel), seeded_kernel=seeded)


def _observe(
    target: Operator,
    meter: Meter,
    device: torch.device,
    kernel: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    global surprises
    given = dict(zip(target.slots, args)) | kwargs
    size = _Size.of(target, given)
    is_repeated = _is_repeated.get()
    if _covering(size, is_repeated):
        return kernel(*args, **kwargs)
    generator = kwargs.get("generator") or default_generator(device)
    state, written = (
        generator.clone_state(),
        _tensors([given[s] for s in target.written_slots(given)]),
    )
    before = [tensor.clone() for tensor in written] if is_repeated else []

    def run() -> Any:
        with _torch.below_autograd():
            return kernel(*args, **kwargs)

    # Under a profiler it runs on another thread, as it may be allowed only one run.
    results, peak = unprofiled(lambda: metered(run, device), device)
    if not torch.equal(generator.get_state(), state.get_state()):
        seen_to_draw.add(target)
    made, seconds = sum(map(storage_bytes, _tensors(results))), None
    if is_repeated:
        first = _samples([results, written])
        del results
        generator.set_state(state.get_state())
        for tensor in written:
            tensor.copy_(before.pop(0))
        with draws_followed(shared_generators()) as shared:
            stop = meter.stopwatch()
            results, seconds = run(), stop()
        is_alike = all(map(_are_alike, first, _samples([results, written])))
        if not is_alike or any(map(SharedGenerator.has_own_change, shared)):
            raise CaptureError(
                f"{target.name} gives other results when it runs again on the same arguments, and "
                "this step has to repeat it. Have it draw from PyTorch's default generator, or "
                "take its seed or its state as an argument."
            )
    usual = 2 * (size.nbytes + made)
    workspace = max(peak - made, 0) if can_meter(device) else 2 * usual
    surprises += workspace > usual
    _runs[size.kind].append(_Run(size, workspace, seconds))
    return results


def _tensors(results: Any) -> list[Tensor]:
    return [leaf for leaf in _torch.tree_leaves(results) if isinstance(leaf, Tensor)]


def _samples(results: Any) -> list[Tensor]:
    """Some elements of each result. Integers beside floats may be scratch, or an unused seed."""
    tensors = [tensor for tensor in _tensors(results) if tensor.numel()]
    if any(tensor.is_floating_point() for tensor in tensors):
        tensors = [t for t in tensors if t.is_floating_point() or t.dtype is torch.bool]
    samples = []
    for tensor in tensors:
        every = tensor.numel() // _COMPARED_ELEMENTS | 1
        samples.append(tensor.take(torch.arange(0, tensor.numel(), every, device=tensor.device)))
    return samples


def _are_alike(one: Tensor, other: Tensor) -> bool:
    if not one.is_floating_point():
        return torch.equal(one, other)
    most = min(_ROUNDINGS * torch.finfo(one.dtype).eps, 1 / 16)
    one, other = (sample.cpu().double().nan_to_num(0, 0, 0) for sample in (one, other))
    return bool((one - other).norm() <= most * one.norm())
