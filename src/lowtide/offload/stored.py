"""`Stored`, which lets a model use a tensor that is offloaded as if it were on the accelerator."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from lowtide import _torch
from lowtide.errors import ArgumentError
from lowtide.ir import operator
from lowtide.record.state.process import is_recording


class Stored(Tensor):
    """A tensor that reports an accelerator as its device, while its contents lie at its `backing`.

    A step plans its copies. Outside one, each op brings it in and writes any change back.
    """

    backing: Tensor
    plain_class: type[Tensor] = Tensor
    records_as_plain = True
    __torch_function__ = _torch.disabled_torch_function

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        target = operator(func)
        given = dict(zip(target.slots, args)) | (kwargs or {})
        if target.view_of and isinstance(base := given[target.view_of], Stored):
            views, layout = _torch.tree_flatten(func(**given | {target.view_of: base.backing}))
            return _torch.tree_unflatten([stored(view, base.device) for view in views], layout)
        if func is torch.ops.aten.copy_.default:
            backing_of(args[0]).copy_(backing_of(args[1]))
            return args[0]
        if func is torch.ops.aten._to_copy.default:
            return func(
                args[0].backing, **{"device": args[0].device} | kwargs | {"non_blocking": False}
            )
        leaves, layout = _torch.tree_flatten(given)
        copies = {id(t): t.backing.to(t.device) for t in leaves if isinstance(t, Stored)}
        result = func(**_torch.tree_unflatten([copies.get(id(t), t) for t in leaves], layout))
        for tensor in _torch.tree_leaves([given[slot] for slot in target.written_slots(given)]):
            if isinstance(tensor, Stored):
                tensor.backing.copy_(copies[id(tensor)])
                result = tensor if result is copies[id(tensor)] else result
        return result

    @property
    def data(self) -> Tensor:
        return _torch.TensorBase.data.__get__(self)

    @data.setter
    def data(self, contents: Tensor) -> None:
        if is_recording():
            _torch.TensorBase.data.__set__(self, contents)
        elif isinstance(contents, Stored):
            _torch.TensorBase.data.__set__(self, contents)
            self.backing = contents.backing
        else:  # As in `model.half()`.
            become(self, contents)

    def untyped_storage(self) -> torch.UntypedStorage:
        """The backing's, by which libraries tell which tensors share memory."""
        return self.backing.untyped_storage()

    def data_ptr(self) -> int:
        return self.backing.data_ptr()

    def tolist(self) -> Any:
        return self.backing.tolist()

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Stored({self.backing}, device={str(self.device)!r})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_plain(self.backing.detach()).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._as_plain(self.backing.to(self.device))

    def _as_plain(self, contents: Tensor) -> Tensor:
        contents.requires_grad_(self.requires_grad).__class__ = self.plain_class
        vars(contents).update({k: item for k, item in vars(self).items() if k != "backing"})
        return contents


def stored(backing: Tensor, device: torch.device) -> Tensor:
    """The tensor on `device` that has this backing."""
    if backing.device == device:
        return backing
    layout = {"strides": backing.stride(), "storage_offset": backing.storage_offset()}
    tensor = _torch.make_wrapper(
        Stored, backing.shape, dtype=backing.dtype, device=device, **layout
    )
    _torch.set_lazy_bits(tensor, backing.is_conj(), backing.is_neg())
    tensor.backing = backing
    return tensor


def backing_of(tensor: Tensor) -> Tensor:
    return tensor.backing if isinstance(tensor, Stored) else tensor


def become(tensor: Tensor, other: Tensor) -> None:
    """Give `tensor` the memory of `other` in place, so that ties and optimizers keep up."""
    kinds = (type(tensor), type(other))
    if not any(map(_torch.overrides_dispatch, kinds)) and tensor.device == other.device:
        tensor.data = other
        return
    plain, gradient = getattr(tensor, "plain_class", type(tensor)), tensor.grad
    own_dtype = tensor.requires_grad and tensor.grad_dtype != tensor.dtype
    grad_dtype = tensor.grad_dtype if own_dtype else None
    node = _torch.accumulator(tensor) if tensor.requires_grad and tensor.is_leaf else None
    try:
        _torch.swap_contents(tensor, other.detach().requires_grad_(tensor.requires_grad))
    except RuntimeError as error:
        raise ArgumentError(
            "cannot fill or move a tensor while something holds a weak reference to it, as a "
            "profiler with record_shapes does. Start profiling after step.load and the first step."
        ) from error
    if node:  # A graph that has used the tensor holds this node, which now has the old contents.
        node.register_prehook(partial(_pass_on, tensor))
    vars(tensor).pop("backing", None)
    if isinstance(other, Stored):
        vars(tensor)["backing"] = other.backing
    tensor.__class__ = _mixed(type(other), plain) if _torch.overrides_dispatch(kinds[1]) else plain
    if own_dtype:
        tensor.grad_dtype = grad_dtype
    if gradient is not None:
        tensor.grad = gradient.to(tensor.device, tensor.grad_dtype)


def _pass_on(weight: Tensor, gradients: tuple[Tensor | None]) -> tuple[None]:
    if (gradient := gradients[0]) is not None and weight.requires_grad:
        weight.backward(gradient.to(weight.device, weight.dtype))
    return (None,)


@cache
def _mixed(stand_in: type[Tensor], plain: type[Tensor]) -> type[Tensor]:
    """A class of stand-ins that is still a `Parameter`, or a library's own kind of one."""
    if plain is Tensor:
        return stand_in
    return type(stand_in.__name__ + plain.__name__, (stand_in, plain), {"plain_class": plain})
