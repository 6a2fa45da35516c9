"""Where the search gets its costs: from running kernels here, or from estimates alone."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from lowtide.backends import backend_for
from lowtide.cost import Cost, extrapolated_costs, known_costs, op_costs
from lowtide.cost.estimate import likely
from lowtide.cost.measure import measuring_bytes
from lowtide.fuse import build_kernels
from lowtide.ir import Op, Value
from lowtide.ir.placement import working_device
from lowtide.lower import StepGraph, StorageGraph
from lowtide.target import Hardware, Target

Tensors = Mapping[Value, Tensor]


class CostModel(Protocol):
    """Turns a program into the planner's graph, with each op's time and workspace."""

    def target(self, device: torch.device) -> Target: ...

    def graph(self, storage: StorageGraph, tensors: Tensors, room: float, quick: bool) -> StepGraph:
        """The graph to plan on. Measuring may read the input `tensors` and allocate `room` bytes.

        If `quick`, costs are scaled from other sizes where that is safe.
        """

    def known(self, storage: StorageGraph) -> StepGraph:
        """The best graph to be had without running a kernel. No plan may rest on it."""

    def library_bytes(self, ops: Sequence[Op], on_autograd: bool = False) -> int:
        """All that libraries such as cuBLAS keep, once they are ready to run `ops`."""


class Measured:
    """Costs from running each kernel on the real device.

    Where ranks wait for each other only bytes are measured, so that like batches plan alike.
    """

    def __init__(self) -> None:
        self._library_bytes, self._libraries = 0, set[Hashable]()

    def target(self, device: torch.device) -> Target:
        return backend_for(device).target()

    def graph(self, storage: StorageGraph, tensors: Tensors, room: float, quick: bool) -> StepGraph:
        build_kernels(storage.nodes)
        resident = partial(storage.resident_operands, tensors=tensors)
        costs = self.of_ops(storage.nodes, storage.device, resident, room, quick)
        if storage.offloading.is_sharded or storage.exchanges:
            return self._untimed(storage, costs)
        return storage.graph(costs)

    def untimed(self, storage: StorageGraph, tensors: Tensors, room: float) -> StepGraph:
        """`graph` with estimated times, whose schedules are the same in every run."""
        resident = partial(storage.resident_operands, tensors=tensors)
        costs = self.of_ops(storage.nodes, storage.device, resident, room, quick=False)
        return self._untimed(storage, costs)

    def _untimed(self, storage: StorageGraph, costs: Sequence[Cost]) -> StepGraph:
        rates = self.target(storage.device).rates
        pairs = zip(storage.nodes, costs)
        return storage.graph([Cost(*likely(op, rates)[:2], *cost[2:]) for op, cost in pairs])

    def of_ops(
        self,
        ops: Sequence[Op],
        device: torch.device,
        resident: Callable[[Op], Tensors],
        room: float,
        quick: bool,
    ) -> list[Cost]:
        return op_costs(ops, self.target(device), backend_for, room, resident, quick)

    def known(self, storage: StorageGraph) -> StepGraph:
        return storage.graph(known_costs(storage.nodes, self.target(storage.device)))

    def extrapolated(self, storage: StorageGraph, tensors: Tensors, room: float) -> StepGraph:
        """What `untimed` would likely give with more `room`. No plan may rest on it."""

        def for_dummies(op: Op) -> int:
            resident = storage.resident_operands(op, tensors)
            return measuring_bytes(op, resident) - storage.planned_bytes(op)

        target = self.target(storage.device)
        costs = extrapolated_costs(storage.nodes, target, backend_for, room, for_dummies)
        return self._untimed(storage, costs)

    def library_bytes(self, ops: Sequence[Op], on_autograd: bool = False) -> int:
        allocate = backend_for(
            working_device((v.type for op in ops for v in op.defined), ())
        ).allocate_workspaces
        self._library_bytes += allocate(ops, on_autograd, self._libraries)
        return self._library_bytes


class Estimated:
    """Costs from bytes and operation counts, for forecasts. Such a plan is not safe to run."""

    def __init__(
        self, hardware: Hardware | None = None, accelerator: torch.device | None = None
    ) -> None:
        """Tensors on the CPU stand for those of the `accelerator`, if one is given."""
        self._hardware, self._accelerator = hardware, accelerator

    def target(self, device: torch.device) -> Target:
        if self._hardware:
            rates = self._hardware.rates._replace(is_asynchronous=bool(self._accelerator))
            return Target(device, rates, self._hardware.link, stands_for=self._accelerator)
        return backend_for(device).target()

    def graph(self, storage: StorageGraph, tensors: Tensors, room: float, quick: bool) -> StepGraph:
        return self.known(storage)

    def known(self, storage: StorageGraph) -> StepGraph:
        return storage.estimated(self.target(storage.device).rates)

    def library_bytes(self, ops: Sequence[Op], on_autograd: bool = False) -> int:
        return 0
