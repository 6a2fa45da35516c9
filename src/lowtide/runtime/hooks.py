"""Stops gradient hooks from differentiating through activations, whose graph is gone by then."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lowtide import _torch
from lowtide.record import Bindings
from lowtide.record.origins import refusal
from lowtide.runtime.execution import Hook

_DIFFERENTIATES = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_CUTS_THE_GRAPH = (Tensor.detach, torch.detach, vars(_torch.TensorBase)["data"].__get__)


def guarded_hooks(bindings: Bindings) -> list[Hook]:
    """A call's callbacks, wrapped to raise if they differentiate through an activation."""
    if not bindings.callbacks:
        return []
    activations = weakref.WeakValueDictionary(
        {id(tensor): tensor for tensor in bindings.escaped if id(tensor) in bindings.histories}
    )
    return [partial(_call, callback, activations) for callback in bindings.callbacks]


def _call(callback: Hook, activations: Mapping[int, Tensor], *gradients: Any) -> Sequence[Any]:
    with _HistoryGuard(activations):
        return callback(*gradients)


class _HistoryGuard(TorchFunctionMode):
    def __init__(self, activations: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._activations = activations

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DIFFERENTIATES:
            self._check(args[0])
        result = func(*args, **kwargs or {})
        if torch.is_grad_enabled() and func not in _CUTS_THE_GRAPH and isinstance(result, Tensor):
            self._check((args, kwargs))
        return result

    def _check(self, operands: object) -> None:
        if any(id(leaf) in self._activations for leaf in _torch.tree_leaves(operands)):
            raise refusal(
                "a gradient hook that differentiates through an activation of the forward",
                "Detach it, and recompute what the hook needs under torch.enable_grad().",
            )
