"""Tensors that stand for IR values, and how they alias each other."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lowtide import _torch
from lowtide.errors import CaptureError
from lowtide.ir import TensorType, Value
from lowtide.record.failures import changed_class
from lowtide.record.origins import current_origin, refusal
from lowtide.record.state.process import OWN_ATTRIBUTES, is_recording
from lowtide.record.state.watching import watching

_CHANGES_OF_CLASS = (torch.ops.aten.alias.default, torch.ops.aten.detach.default)


class Storage:
    """Memory that tensors share. A write to any of them gives it a new `value`."""

    __slots__ = ("exposed", "is_real", "saved", "seen_writes", "start", "unset", "value", "version")

    def __init__(self, value: Value, start: int = 0, is_real: bool = False) -> None:
        self.value = value
        self.start = start
        """The byte offset of the first element of `value`."""
        self.version = 0
        self.seen_writes = 0
        """The number of writes that autograd knows of."""
        self.is_real = is_real
        self.saved: tuple[tuple[Value, int], ...] = ()
        """The parts of this memory that autograd saved, each with its first byte."""
        self.exposed: tuple[tuple[Tensor, Tensor], ...] = ()
        """The tensors that NumPy may write to, each with what it held when recorded."""
        self.unset: Value | None = None
        """The first value, if that comes from `empty`."""

    @property
    def is_unset(self) -> bool:
        return self.value is self.unset


class Binding:
    """Ties a tensor to its storage and its `value`, which is valid at the storage's `version`."""

    __slots__ = ("born", "carrier", "hidden", "is_base", "storage", "value", "version")

    def __init__(self, storage: Storage, value: Value, hidden: bool = False) -> None:
        self.storage = storage
        self.value = value
        self.version = self.born = storage.version
        self.is_base = False
        """Whether the placeholder is all of its storage, at any size."""
        self.hidden = hidden
        """Whether the tensor came from `.data`, which hides writes from autograd."""
        self.carrier: tuple[int, Value] | None = None
        """For a leaf or a stale view: a storage version, and the gradient's carrier at it."""


class Saved(NamedTuple):
    """A tensor that autograd keeps for a backward. It keeps no placeholder alive."""

    value: Value
    binding: Binding
    start: int
    version: int
    seen_writes: int


class Placeholder(Tensor):
    """A tensor without storage. It reports a real device, so that models take their usual paths."""

    binding: Binding
    owner: object = None
    real_class: type[Tensor] = Tensor
    __torch_function__ = _torch.disabled_torch_function

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.ops.aten.view.default and tuple(args[1]) == args[0].shape:
            return blank(TensorType.of(args[0]))  # How autograd is asked for a leaf's node.
        if func in _CHANGES_OF_CLASS and is_recording():
            raise CaptureError(changed_class(current_origin()))
        raise lost_tensor(func)

    def as_subclass(self, cls: Any) -> Any:
        if _torch.has_own_dispatch(getattr(cls, "real_class", cls)):
            raise refusal(f"an activation cast to {cls.__name__}, which has its own kernels")
        watcher = watching.watcher
        view = watcher.call(Alias(), [self]) if watcher else Alias().record(None, self)
        own = {name: vars(view).pop(name) for name in OWN_ATTRIBUTES if name in vars(view)}
        view.__class__ = cls if issubclass(cls, Placeholder) else _tagged(cls)
        for name, item in own.items():
            setattr(view, name, item)
        return view

    def is_shared(self) -> bool:
        return False  # Querying the storage would crash.

    def data_ptr(self) -> NoReturn:
        raise refusal(
            "data_ptr(): a tensor has no address while its step is recorded",
            "Wrap a kernel that works on raw pointers in torch.library.custom_op.",
        )

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Placeholder({TensorType.of(self)})"


class Alias(NamedTuple):
    """Gives a new placeholder for the same tensor, which may then get another class."""

    name: str = "as_subclass"

    def record(self, recorder: object, tensor: Tensor) -> Tensor:
        with _torch.no_torch_function():
            return torch.ops.aten.alias.default(tensor)


@cache
def _tagged(real_class: Any) -> type[Placeholder]:
    """The placeholder class for a subclass that only adds Python behaviour, like MONAI's images."""
    if real_class is Tensor:
        return Placeholder
    members = {
        "real_class": real_class,
        "__torch_function__": inspect.getattr_static(real_class, "__torch_function__"),
        **{name: _kept_apart() for name in OWN_ATTRIBUTES},
    }
    return type(real_class)(real_class.__name__, (Placeholder, real_class), members)


def _kept_apart() -> property:
    """A property stored outside `__dict__`, which a subclass may copy from operand to result."""
    table: Any = WeakIdKeyDictionary()
    return property(table.__getitem__, table.__setitem__, table.__delitem__)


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
    """Return `make()` as a non-leaf: it requires grad like `anchor`, but allows in-place writes."""
    return _NonLeaf.apply(anchor, make)


def start_of(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def make_real(placeholder: Any, real: Tensor) -> None:
    """Turn `placeholder` into `real` in place, for all who hold it. `real` is unusable after."""
    _torch.swap_contents(placeholder, real)
    for name in OWN_ATTRIBUTES:
        with suppress(AttributeError):  # A replay's placeholders have none.
            delattr(placeholder, name)
    is_parameter = vars(placeholder).pop("_is_param", False)
    placeholder.__class__ = torch.nn.Parameter if is_parameter else placeholder.real_class
