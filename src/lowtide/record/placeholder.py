"""Tensors that stand for IR values, and how they alias each other."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from lowtide import _torch
from lowtide.errors import CaptureError
from lowtide.ir import TensorType, Value
from lowtide.record.origins import refusal


class Storage:
    """Memory that tensors share. A write to any of them gives it a new `value`."""

    __slots__ = ("exposed", "is_real", "saved", "seen_writes", "start", "value", "version")

    def __init__(self, value: Value, start: int = 0, is_real: bool = False) -> None:
        self.value = value
        self.start = start
        """The byte at which the first element of `value` lies."""
        self.version = 0
        self.seen_writes = 0
        """How many of the writes autograd knows of."""
        self.is_real = is_real
        self.saved: tuple[tuple[Value, int], ...] = ()
        """The parts of this memory that autograd saved, each with its first byte."""
        self.exposed: tuple[Tensor, Tensor] | None = None
        """A tensor that NumPy may write to, and what it held when recorded."""


class Binding:
    """What a tensor holds: `value`, as long as its storage stays at `version`."""

    __slots__ = ("born", "carrier", "hidden", "storage", "value", "version")

    def __init__(self, storage: Storage, value: Value, hidden: bool = False) -> None:
        self.storage = storage
        self.value = value
        self.version = self.born = storage.version
        self.hidden = hidden
        """Reached through `.data`, so that autograd does not learn of writes."""
        self.carrier: tuple[int, Value] | None = None
        """For a leaf or an outdated view, where its gradient goes, and at which version."""


class Saved(NamedTuple):
    """A tensor that autograd keeps for a backward. It keeps no placeholder alive."""

    value: Value
    binding: Binding
    start: int
    version: int
    seen_writes: int


class Placeholder(Tensor):
    """Reports a real device, so that models take their usual paths, and has no storage."""

    binding: Binding
    owner: object
    __torch_function__ = _torch.disabled_torch_function

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.ops.aten.view.default and tuple(args[1]) == args[0].shape:
            return blank(TensorType.of(args[0]))  # How autograd is asked for a leaf's node.
        raise lost_tensor(func)

    def data_ptr(self) -> NoReturn:
        raise refusal(
            "data_ptr(): a tensor has no address while its step is recorded",
            "Wrap a kernel that works on raw pointers in torch.library.custom_op.",
        )

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Placeholder({TensorType.of(self)})"


def lost_tensor(use: object) -> CaptureError:
    return refusal(
        f"{use} on a tensor that has no data",
        "It was made by a step that failed or was only planned, or by another thread's step.",
    )


def blank(type: TensorType, start: int = 0) -> Placeholder:
    tensor = _torch.make_wrapper(
        Placeholder,
        type.shape,
        strides=type.strides,
        storage_offset=start // type.dtype.itemsize,
        dtype=type.dtype,
        device=type.device,
    )
    if type.conj or type.neg:
        _torch.set_lazy_bits(tensor, type.conj, type.neg)
    return tensor


class _NonLeaf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, make: Callable[[], Tensor]) -> Tensor:
        return make()


def non_leaf(anchor: Tensor, make: Callable[[], Tensor]) -> Tensor:
    """What `make` returns, needing a gradient as `anchor` does, yet free to be written in place."""
    return _NonLeaf.apply(anchor, make)


def start_of(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def make_real(placeholder: Tensor, real: Tensor) -> None:
    """Turn `placeholder` into `real` wherever Python holds it. This uses `real` up."""
    _torch.swap_contents(placeholder, real)
    attributes = vars(placeholder)
    for name in ("binding", "owner"):
        attributes.pop(name, None)
    placeholder.__class__ = torch.nn.Parameter if attributes.pop("_is_param", False) else Tensor
