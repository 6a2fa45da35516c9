"""Stops gradient hooks from what they cannot do in a step, with an error that says so."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lowtide import _torch
from lowtide.ir import operator
from lowtide.ir.operators import Effect
from lowtide.record import Bindings
from lowtide.record.origins import refusal
from lowtide.runtime.execution import Hook

_DIFFERENTIATES = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_CUTS_THE_GRAPH = (Tensor.detach, torch.detach, vars(_torch.TensorBase)["data"].__get__)


def guarded_hooks(bindings: Bindings, is_sharded: bool) -> list[Hook]:
    """A call's callbacks. They may not differentiate through an activation, whose graph is gone."""
    if not bindings.callbacks:
        return []
    activations = weakref.WeakValueDictionary(
        {id(tensor): tensor for tensor in bindings.escaped if id(tensor) in bindings.histories}
    )
    return [partial(_call, callback, activations, is_sharded) for callback in bindings.callbacks]


def _call(
    callback: Hook, activations: Mapping[int, Tensor], is_sharded: bool, *gradients: Any
) -> Sequence[Any]:
    with _HistoryGuard(activations), _CollectiveGuard() if is_sharded else nullcontext():
        return callback(*gradients)


class _CollectiveGuard(_torch.DispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator(func).effect is Effect.COLLECTIVE:
            raise refusal(
                "a collective in a gradient hook of a sharded model, which other ranks may wait "
                "for in the middle of a gather",
                "Call it in the backward of an autograd.Function, where it is planned.",
            )
        return func(*args, **kwargs or {})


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
