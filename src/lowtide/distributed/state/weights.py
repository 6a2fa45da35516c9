"""Tracks a model's parameters and buffers, including those without data on this rank."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lowtide import _torch
from lowtide.errors import ArgumentError
from lowtide.ir import TensorType
from lowtide.record import Bindings


class Absent(Tensor):
    """A meta tensor's stand-in. It has no data, but reports a real device so it can be recorded."""

    records_as_plain = True
    __torch_function__ = _torch.disabled_torch_function

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        aten = torch.ops.aten
        if func is aten.detach.default or (
            func is aten.view.default and args[0].shape == (*args[1],)
        ):
            return _absent(TensorType.of(args[0]))
        raise ArgumentError(
            f"{func} reads a model tensor that has no data on this rank: it was built on the meta "
            "device, and either step.load has not run yet or it belongs to another rank"
        )

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Absent({TensorType.of(self)})"


def _absent(kind: TensorType) -> Absent:
    options = {"strides": kind.strides, "dtype": kind.dtype, "device": kind.device}
    return _torch.make_wrapper(Absent, kind.shape, **options)


def check_present(tensors: Collection[Tensor]) -> None:
    """Refuse to train on tensors without data. A dry run, with all of them on meta, may go on."""
    if any(type(t) is Absent for t in tensors) or len({t.is_meta for t in tensors}) > 1:
        raise ArgumentError(
            "the model was built on the meta device and has no weights yet: call "
            "step.load(path), which in a pipeline comes after step.prepare"
        )


def become(tensor: Tensor, other: Tensor) -> None:
    """Give `tensor` the contents of `other` in place, so that tied weights stay tied."""
    is_parameter = isinstance(tensor, nn.Parameter)
    contents = other.detach().requires_grad_(tensor.requires_grad)
    try:
        _torch.swap_contents(tensor, contents)
    except RuntimeError as error:
        raise ArgumentError(
            "cannot fill a tensor from the meta device while something holds a weak reference "
            "to it, as a profiler with record_shapes does. Start profiling after step.load."
        ) from error
    vars(tensor).pop("_is_param", None)
    tensor.__class__ = nn.Parameter if is_parameter and type(other) is Tensor else type(other)
    if is_parameter and type(other) is Absent:
        vars(tensor)["_is_param"] = True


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

    def leave_meta(self, device: torch.device) -> None:
        """Make the tensors on the meta device `Absent`."""
        members = (t for root in self.roots.values() for t in (*root.parameters(), *root.buffers()))
        for tensor in () if self.is_final else (t for t in members if t.is_meta):
            self.from_meta.append(tensor)
            become(tensor, _absent(TensorType.of(tensor)._replace(device=device)))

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
