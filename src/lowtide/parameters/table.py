"""Tracks a model's parameters and buffers, including those without data on this rank."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lowtide.errors import ArgumentError
from lowtide.ir import TensorType
from lowtide.offload.absent import absent
from lowtide.offload.stored import become
from lowtide.record import Bindings


class Weights:
    """The model's parameters, with the same numbers and names on every rank."""

    def __init__(self, model: object) -> None:
        owner = getattr(model, "__self__", model)
        self.roots: dict[str, nn.Module] = {"": owner} if isinstance(owner, nn.Module) else {}
        """The outermost modules, by the prefixes of their tensors' names."""
        self.names: list[str] = []
        self.tensors: list[Tensor] = []
        self.numbers: dict[int, int] = {}
        """Each tensor's number, by its `id`."""
        self.from_meta: list[Tensor] = []
        self.is_final = False
        self.has_lasting_names = False
        """Whether the `roots` are named by `roots_of`, and not by the order of one call."""

    def leave_meta(self, device: torch.device) -> None:
        """Make the tensors on the meta device `Absent`."""
        members = (t for root in self.roots.values() for t in (*root.parameters(), *root.buffers()))
        for tensor in () if self.is_final else (t for t in members if t.is_meta):
            self.from_meta.append(tensor)
            become(tensor, absent(TensorType.of(tensor)._replace(device=device)))

    def return_to_meta(self) -> None:
        while self.from_meta:
            tensor = self.from_meta.pop()
            become(tensor, TensorType.of(tensor)._replace(device=torch.device("meta")).empty())

    def learn(self, bindings: Bindings) -> None:
        """Number the parameters of the modules that were called, and all else that is trained."""
        if not self.is_final:
            self.include(bindings.modules, bindings.receivers.values())
        for tensor in bindings.receivers.values():
            if id(tensor) not in self.numbers:
                raise ArgumentError(
                    f"a tensor of type {TensorType.of(tensor)} needs a gradient, but was unknown "
                    "when the pipeline was cut. Create a new step for the changed model."
                )

    def include(self, modules: Iterable[nn.Module], others: Iterable[Tensor]) -> None:
        """Number the parameters of the model and of these modules, and then the other tensors."""
        inner = {id(module) for root in self.roots.values() for module in root.modules()}
        for module in modules:
            if id(module) not in inner:
                name = type(module).__name__
                taken = f"{name}." in self.roots
                self.roots[f"{name}{len(self.roots) if taken else ''}."] = module
                inner.update(map(id, module.modules()))
        for prefix, root in self.roots.items():
            self._add((prefix + name, tensor) for name, tensor in root.named_parameters())
        self._add((f"tensor{len(self.names)}", tensor) for tensor in others)

    def _add(self, named: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in named:
            if self.numbers.setdefault(id(tensor), len(self.names)) == len(self.names):
                self.names.append(name)
                self.tensors.append(tensor)

    def buffers(self) -> dict[str, Tensor]:
        roots = self.roots.items()
        return {prefix + name: t for prefix, root in roots for name, t in root.named_buffers()}

    def entries(self) -> dict[str, Any]:
        """The model's `state_dict` with the tensors themselves. A tied one has all its names."""
        entries: dict[str, Any] = {}
        for prefix, root in self.roots.items():
            entries |= root.state_dict(prefix=prefix, keep_vars=True)
        listed = set(map(id, entries.values()))
        return entries | {n: t for n, t in zip(self.names, self.tensors) if id(t) not in listed}
