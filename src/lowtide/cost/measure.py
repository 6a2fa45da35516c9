"""Measures an op's time and allocations by running its kernel on dummy operands."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor

from lowtide import _torch
from lowtide.cost.estimate import Cost
from lowtide.ir import Op, TensorType, Value, kernels, substitute
from lowtide.ir.in_place import overwritable_slots, overwriting
from lowtide.ir.metering import peak_of
from lowtide.ir.operators import RNG
from lowtide.ir.placement import device_of
from lowtide.ir.ssa import map_values
from lowtide.target import allocated

_TIMING_SECONDS = 0.02
"""Timing repeats until this much is spent, unless the first run took ten times as long."""
MOST_TIMINGS = 4


class Meter(Protocol):
    """What measuring needs from the backend of an op's device."""

    warms_up: bool
    """Whether a kernel's first run is unlike later ones, as when it loads a library."""

    def stopwatch(self) -> Callable[[], float]:
        """Start timing. Returns a function that gives the seconds of work since."""

    def measuring_excess(self, op: Op, nbytes: int, room: float) -> float:
        """The bytes by which measuring `op` on `nbytes` exceeds `room`; infinite if unsafe."""

    def release_cached(self) -> None:
        """Give back the memory that the allocator keeps for later."""

    def while_measuring(self) -> AbstractContextManager[None]:
        """In this block, an allocation fails if the device's budget has no room for it."""

    def failed_allocations(self) -> int:
        """How often the allocator has run out of memory."""

    def kernel_context(self) -> AbstractContextManager[None]:
        """The settings under which a step's kernels run."""


def measure(
    op: Op, meter: Meter, resident: Mapping[Value, Tensor], only_in_place: bool, timings: int
) -> Cost:
    """Measure `op`, on a thread without a profiler. `resident` operands need no dummies.

    It is timed at most `timings` times. With none, it takes no time and no device is waited for.
    """
    device, slots = device_of(op), overwritable_slots(op)
    with _torch.plain_dispatch(), torch.enable_grad():  # As in generated code.
        tensors = dict(resident)
        for values in _by_storage(op, resident):
            tensors |= _dummies(values)
        tensors |= {op.args[slot]: dummy for slot, dummy in op.operator.dummies(op.args).items()}
        if RNG in op.args:
            tensors[op.args[RNG]] = torch.Generator(device).get_state()
        costs = [] if only_in_place else [_observe(op, meter, tensors, None, timings)]
        if slots:
            reused = op.args[slots[0]]
            if reused in resident:
                tensors |= _dummies([reused])
            costs.append(_observe(overwriting(op, slots[0]), meter, tensors, reused, timings))
    workspace = max(cost.workspace for cost in costs)
    return costs[0]._replace(seconds_in_place=costs[-1].seconds, workspace=workspace)


def measuring_bytes(op: Op, resident: Collection[Value]) -> int:
    """What the dummy operands and the results take in `measure`."""
    storages = [*map(_storage_type, _by_storage(op, resident)), *(v.type for v in op.defined)]
    return sum(allocated(kind.nbytes, kind.device) for kind in storages)


def _by_storage(op: Op, resident: Collection[Value]) -> list[list[Value]]:
    """The operands that need dummies, grouped by the storage that they get.

    Those with gaps share one, as the columns of a matrix do. With one each, measuring could take
    many times what the step does.
    """
    overwritten = [op.args[slot] for slot in overwritable_slots(op)]
    groups: dict[Hashable, list[Value]] = defaultdict(list)
    for value in dict.fromkeys(op.data_operands):
        if value not in resident:
            shares = value.type.extent > value.type.numel and value not in overwritten
            groups[value.type[2:] if shares else value].append(value)
    return list(groups.values())


def _storage_type(values: Sequence[Value]) -> TensorType:
    extent = max(value.type.extent for value in values)
    return values[0].type._replace(shape=(extent,), strides=(1,))


def _dummies(values: Sequence[Value]) -> dict[Value, Tensor]:
    """Views of one storage. 0 is a valid index, and 0.5 avoids slow and failing paths of 0.0."""
    storage = _storage_type(values).zeros()
    if storage.is_floating_point():
        storage.fill_(0.5)
    return {value: storage.as_strided(value.type.shape, value.type.strides) for value in values}


def _run(op: Op, tensors: Mapping[Value, Tensor], reused: Value | None) -> list[Any]:
    """Run `op` exactly as generated code does."""
    unread, written = op.operator.shape_slots(op.args), op.operator.written_slots(op.args)
    args = {}
    for slot, arg in op.args.items():
        if slot in unread:
            args[slot] = arg.type.empty() if slot in written else kernels.stand_in(arg.type)
        elif slot in written and arg is not reused:
            args[slot] = map_values(lambda value: kernels.copy_as(tensors[value], value.type), arg)
        else:
            args[slot] = substitute(arg, tensors)
    results = _torch.tree_leaves(kernels.apply(op.operator, args, device_of(op)))
    del args
    values = _torch.tree_leaves(op.results)
    return [_laid_out(t, value.type) for t, value in zip(results, values) if type(value) is Value]


def _laid_out(tensor: Tensor | None, type: TensorType) -> Tensor | None:
    is_comparable = tensor is not None and TensorType.of(tensor).packed() == type.packed()
    return kernels.laid_out(tensor, type) if tensor is not None and is_comparable else tensor


def _observe(
    op: Op, meter: Meter, tensors: Mapping[Value, Tensor], reused: Value | None, most: int
) -> Cost:
    device = device_of(op)
    sizes: list[int] = []
    timings: list[float] = []

    def timed() -> None:
        stop = meter.stopwatch() if most else float
        with _torch.below_autograd():
            sizes[:] = map(storage_bytes, _run(op, tensors, reused))
        timings.append(stop())

    if meter.warms_up:
        timed()
        timings.clear()
    peak = peak_of(timed, device)
    while len(timings) < most and sum(timings[1:]) + timings[0] / 10 < _TIMING_SECONDS:
        timed()
    results = sum(size for size, value in zip(sizes, op.defined) if value.type.device == device)
    new_bytes = results - (allocated(reused.type.nbytes, device) if reused else 0)
    return Cost(min(timings), min(timings), max(peak - new_bytes, 0), tuple(sizes))


def storage_bytes(tensor: Tensor | None) -> int:
    if tensor is None or tensor.layout != torch.strided:
        return 0
    return allocated(tensor.untyped_storage().nbytes(), tensor.device)
