"""Counts what training holds on the device between steps, for `device_memory=`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn, optim

from lowtide import _torch
from lowtide.compiler.budget import OPTIMIZER_COPIES, Budget, DeviceBudget, Resident
from lowtide.compiler.compiler import Compiler
from lowtide.errors import ArgumentError
from lowtide.ir.placement import result_device
from lowtide.record.placeholder import Placeholder
from lowtide.runtime import masters
from lowtide.runtime.probe import StateSizes
from lowtide.target import allocated


class Residents:
    """The modules that steps have called, and their optimizer. Each call counts them anew."""

    def __init__(self, compiler: Compiler, device_memory: object) -> None:
        """Make `compiler` keep the whole device within `device_memory`."""
        budget = Budget.parse(device_memory, "device_memory")
        if budget.is_lowest:
            if not (compiler.budget.is_auto or compiler.budget.is_lowest):
                raise ArgumentError('device_memory="min" asks for the lowest peak: omit memory=')
            compiler.budget = budget
        compiler.device, compiler.count_resident = DeviceBudget(budget), self._count
        self._modules: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
        self._sizes, self._has_masters, self._clips = StateSizes(), False, False
        self._optimizer: optim.Optimizer | None = None

    def add(self, modules: Iterable[object]) -> None:
        for module in modules:
            if isinstance(module, nn.Module) and id(module) not in self._modules:
                self._modules.update({id(inner): inner for inner in module.modules()})

    def use(
        self, optimizer: optim.Optimizer | None, has_masters: bool = False, clips: bool = False
    ) -> None:
        """Count this optimizer's state. Without one, room is left for Adam's."""
        if optimizer is not self._optimizer:
            self._optimizer, self._sizes = optimizer, StateSizes()
        self._has_masters, self._clips = has_masters, clips

    def _count(self, inputs: Iterable[Tensor], modules: Iterable[nn.Module]) -> Resident:
        self.add(modules)
        optimizer, inputs = self._optimizer, list(inputs)
        tables = (table for module in self._modules.values() for table in _torch.tables(module))
        members = [each for table in tables for each in table.values() if isinstance(each, Tensor)]
        members += [p for g in optimizer.param_groups for p in g["params"]] if optimizer else []
        weights = list({id(t): t for t in members if not isinstance(t, Placeholder)}.values())
        trained = [tensor for tensor in weights if tensor.requires_grad and tensor.is_leaf]
        state = _torch.tree_flatten(list(optimizer.state.values()))[0] if optimizer else []
        census = _Census(result_device([*inputs, *weights]))
        return Resident(
            census.add(weights),
            census.add(tensor.grad for tensor in trained),
            census.add(state),
            census.add(inputs),
            sum(allocated(n, census.device) for n in self._future_state(trained, census.device)),
        )

    def _future_state(self, trained: list[Tensor], device: torch.device) -> Iterator[int]:
        """The size of each tensor of state that no update has made yet."""
        if (optimizer := self._optimizer) is None:
            yield from [p.nbytes for p in trained if p.device == device] * OPTIMIZER_COPIES
            return
        if self._clips:
            yield torch.float64.itemsize  # The norm, which is kept.
        for group in optimizer.param_groups:
            for parameter in (p for p in group["params"] if p.requires_grad and p.device == device):
                state = optimizer.state.get(parameter, {})
                if masters.is_due(parameter, state, self._has_masters):
                    if not masters.is_in(state):
                        yield parameter.numel() * masters.DTYPE.itemsize
                        yield from self._sizes.of(optimizer, group, parameter, masters.DTYPE)
                elif not state:
                    yield from self._sizes.of(optimizer, group, parameter, parameter.dtype)


class _Census:
    """Adds up tensors on one device. A storage counts once, and for no more than its views cover.

    A batch may be a view of a whole data set, which is not training's to hold.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._counted, self._seen = Counter[int](), dict[int, Tensor]()

    def add(self, items: Iterable[object]) -> int:
        """The bytes that these add."""
        added = 0
        for tensor in items:
            if not isinstance(tensor, Tensor) or id(tensor) in self._seen:
                continue
            self._seen[id(tensor)] = tensor
            if tensor.device != self.device:
                continue
            if tensor.is_sparse:
                added += self.add(_torch.sparse_parts(tensor))
            elif tensor.layout is torch.strided:
                key = _torch.storage_id(tensor)
                whole = allocated(tensor.untyped_storage().nbytes(), self.device)
                more = min(allocated(tensor.nbytes, self.device), whole - self._counted[key])
                self._counted[key] += more
                added += more
        return added
