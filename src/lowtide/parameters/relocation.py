"""Moves one weight, with its gradient and its optimizer state, between the device and a store."""

from __future__ import annotations

from collections.abc import Iterable, MutableMapping
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from lowtide import _torch
from lowtide.errors import ArgumentError
from lowtide.ir import TensorType
from lowtide.offload import Store, store_of
from lowtide.offload.absent import Absent
from lowtide.offload.disk import Disk
from lowtide.offload.policy import LEAST_BYTES
from lowtide.offload.stored import backing_of, become
from lowtide.parameters.fsdp.weights import sharded_weight
from lowtide.parameters.stamps import stamp_kept
from lowtide.support.interrupts import interrupts_held

_LEFT_BEHIND = "_lowtide_left_behind"


def is_plain(tensor: Tensor) -> bool:
    is_special = nn.parameter.is_lazy(tensor) or _torch.has_own_dispatch(type(tensor))
    return not is_special and tensor.layout is torch.strided


def is_bulky(entry: object) -> TypeGuard[Tensor]:
    """Whether `entry` is a tensor that can live in a store, and is large enough to."""
    if not (isinstance(entry, Tensor) and is_plain(entry) and entry.nbytes >= LEAST_BYTES):
        return False
    kind = TensorType.of(entry)
    return kind.is_dense and not (kind.conj or kind.neg or entry.is_quantized or entry.is_meta)


def is_hooked(weight: Tensor) -> bool:
    """Autograd must see such a weight's gradient, and moving the weight would lose the hooks."""
    return bool(_torch.tensor_hooks(weight)) or _torch.has_accumulation_hooks(weight)


def move(
    weight: Tensor, state: MutableMapping[str, Any], device: torch.device, store: Store | None
) -> None:
    """Put all that is not there yet in `store`, or with None on the device."""
    if isinstance(weight, Absent):
        return
    is_arriving = weight.device != device

    def placed(entry: Any) -> Any:
        if is_bulky(entry):
            is_there = entry.device == device and store_of(entry) is store
            return entry if is_there else _copy(entry, device, store)
        return entry.to(device) if is_arriving and torch.is_tensor(entry) and entry.dim() else entry

    if is_arriving or store_of(weight) is not store or _has_left_its_file(weight):
        contents = _copy(weight.detach(), device, store, is_frozen=not weight.requires_grad)
        if weight.requires_grad or not isinstance(weight, nn.Parameter):
            leave_behind(weight)
        with interrupts_held(), stamp_kept(weight):
            become(weight, contents)
    if sharded_weight(weight):
        weight.grad = placed(weight.grad)
    elif is_bulky(gradient := weight.grad) and not _is_shared(gradient):
        _replace_contents_of_grad(weight, gradient, placed(gradient))
    for key, entry in state.items():
        state[key] = placed(entry)


def _replace_contents_of_grad(weight: Tensor, gradient: Tensor, contents: Tensor) -> None:
    """`.grad` stays the same object, as the user may hold it to zero it."""
    if contents is not gradient:
        with interrupts_held():
            weight.grad = None
            become(gradient, contents)
            weight.grad = gradient


def _is_shared(gradient: Tensor) -> bool:
    """Whether it is on the device with other views, as of a flat buffer of all gradients."""
    return not store_of(gradient) and _torch.has_aliases(gradient)


def fill(weight: Tensor, contents: Tensor, store: Store) -> None:
    """Load `contents` into a weight that belongs in `store`."""
    is_frozen = not weight.requires_grad
    if store_of(weight) is store and not (is_frozen and isinstance(store, Disk)):
        store.fill(weight, contents)
        torch.autograd.graph.increment_version(weight)
    else:
        become(weight, _copy(contents, store.device, store, TensorType.of(weight), is_frozen))


def leave_behind(tensor: Tensor) -> None:
    vars(tensor.untyped_storage())[_LEFT_BEHIND] = True


def check_none_is_left_behind(inputs: Iterable[Tensor]) -> None:
    """Refuse a view of the memory that a weight has left. It would miss every later change."""
    for tensor in inputs:
        if _LEFT_BEHIND in vars(tensor.untyped_storage()):
            raise ArgumentError(
                f"the step reads a {TensorType.of(tensor)} that is no longer a view of its weight, "
                "which is offloaded or sharded. Take the view in the forward, or keep a clone. A "
                "view that is a module's attribute from the start keeps a weight from offloading."
            )


def _has_left_its_file(weight: Tensor) -> bool:
    if not (isinstance(store := store_of(weight), Disk) and store.is_borrowed(weight)):
        return False
    return weight.requires_grad or store.is_changed(weight)


def _copy(
    contents: Tensor,
    device: torch.device,
    store: Store | None,
    like: TensorType | None = None,
    is_frozen: bool = False,
) -> Tensor:
    own = TensorType.of(contents)._replace(device=device)
    kind = like or (own if own.is_dense else own.dense())
    if store is None:
        copy = kind.empty().copy_(backing_of(contents))
        if source := store_of(contents):
            source.release()
        return copy
    if is_frozen and kind == own and isinstance(store, Disk):
        borrowed = store.borrow(backing_of(contents))
        if borrowed is not None:
            return borrowed
    return store.holding(contents, kind)
