"""Counts what training holds on the device between steps, for `device_memory=`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn, optim

from lowtide import _torch
from lowtide.compiler.budget import OPTIMIZER_COPIES, Budget, DeviceBudget, Resident
from lowtide.compiler.compiler import Compiler
from lowtide.errors import ArgumentError
from lowtide.ir.placement import result_device
from lowtide.offload import store_of
from lowtide.offload.policy import LEAST_BYTES
from lowtide.parameters.optimizer import masters
from lowtide.parameters.optimizer.probe import StateSizes
from lowtide.record import Bindings
from lowtide.record.tensors.placeholder import Placeholder
from lowtide.target import allocated


class Residents:
    """The modules that steps have called, and their optimizer. Each call counts them anew."""

    may_move = False
    has_stand_ins = False
    """Whether a weight that has moved is no longer its own data."""

    def __init__(self, compiler: Compiler, device_memory: object) -> None:
        """Make `compiler` keep the whole device within `device_memory`."""
        budget = Budget.parse(device_memory, "device_memory")
        if budget.is_lowest:
            if not (compiler.budget.is_auto or compiler.budget.is_lowest):
                raise ArgumentError('device_memory="min" asks for the lowest peak: omit memory=')
            compiler.budget = budget
        compiler.device, compiler.residents, self._compiler = DeviceBudget(budget), self, compiler
        self._earlier_weights = 0
        self._modules: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
        self._sizes, self._has_masters, self._clips = StateSizes(), False, False
        self.optimizer: optim.Optimizer | None = None
        self.shards: Mapping[int, Tensor] = {}
        """During a sharded step: what is resident of each weight, by the id of its stand-in."""

    def add(self, modules: Iterable[object]) -> None:
        for module in modules:
            if isinstance(module, nn.Module) and id(module) not in self._modules:
                self._modules.update({id(inner): inner for inner in module.modules()})

    def use(
        self, optimizer: optim.Optimizer | None, has_masters: bool = False, clips: bool = False
    ) -> None:
        """Count this optimizer's state. Without one, room is left for Adam's."""
        if optimizer is not self.optimizer:
            self.optimizer, self._sizes = optimizer, StateSizes()
        self._has_masters, self._clips = has_masters, clips

    def estimate(self, arguments: object) -> None:
        """Before a recording, tell the compiler about what is resident: reads come first."""
        if last := self._compiler.device.resident:
            now = self._count(filter(torch.is_tensor, _torch.tree_leaves(arguments)))
            self._earlier_weights = now.weights
            self._tell(now._replace(inputs=now.inputs + last.inputs))  # Some are no arguments.

    def count(self, bindings: Bindings) -> None:
        """After a recording, tell the compiler what is resident."""
        self.add(bindings.modules)
        now = self._count(bindings.inputs.values())
        # A tensor that the forward replaces in a module lives until the step ends.
        self._tell(now._replace(weights=max(now.weights, self._earlier_weights)))

    def _tell(self, resident: Resident) -> None:
        self._compiler.device = self._compiler.device._replace(resident=resident)

    def _weights(self, has_attributes: bool = True) -> list[Tensor]:
        """The tensors of the modules and of the optimizer. A quantised one counts as its parts."""
        groups = self.optimizer.param_groups if self.optimizer else []
        first = int(not has_attributes)
        tables = (t for module in self._modules.values() for t in _torch.tables(module)[first:])
        members = [each for table in tables for each in table.values() if isinstance(each, Tensor)]
        members = [self.shards.get(id(each), each) for each in members] if self.shards else members
        members += [parameter for group in groups for parameter in group["params"]]
        real = (t for each in members if not isinstance(each, Placeholder) for t in _parts(each))
        return list({id(tensor): tensor for tensor in real}.values())

    def _count(self, inputs: Iterable[Tensor]) -> Resident:
        inputs, weights = [t for t in inputs if id(t) not in self.shards], self._weights()
        trained = [tensor for tensor in weights if tensor.requires_grad and tensor.is_leaf]
        state = _torch.tree_leaves(list(self.optimizer.state.values())) if self.optimizer else []
        device = result_device([*inputs, *weights])
        coming = self._future_state([p for p in trained if p.device == device])
        sizes = [n for p, own in coming for n in own if n < LEAST_BYTES or not store_of(p)]
        sizes += [torch.float64.itemsize] * self._clips  # The norm, which is kept.
        census = _Census(device)
        return Resident(
            census.add(weights),
            census.add(tensor.grad for tensor in trained),
            census.add(state),
            census.add(inputs),
            sum(allocated(size, device) for size in sizes),
        )

    def _future_state(self, trained: list[Tensor]) -> Iterator[tuple[Tensor, list[int]]]:
        """For each parameter, the size of each tensor of state that no update has made yet."""
        if (optimizer := self.optimizer) is None:
            yield from ((p, [p.nbytes] * OPTIMIZER_COPIES) for p in trained)
            return
        groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}
        for parameter in (p for p in trained if id(p) in groups):
            group, state = groups[id(parameter)], optimizer.state.get(parameter, {})
            if masters.is_due(parameter, state, self._has_masters):
                if not masters.is_in(state):
                    sizes = self._sizes.of(optimizer, group, parameter, masters.DTYPE)
                    yield parameter, [parameter.numel() * masters.DTYPE.itemsize, *sizes]
            elif not state:
                yield parameter, [*self._sizes.of(optimizer, group, parameter, parameter.dtype)]


def _parts(tensor: Tensor) -> Iterator[Tensor]:
    if tensor.requires_grad or not hasattr(tensor, "__tensor_flatten__"):
        yield tensor
        return
    for name in tensor.__tensor_flatten__()[0]:
        yield from _parts(getattr(tensor, name))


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
            if tensor.device != self.device or store_of(tensor):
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
