"""Runs the user's `saved_tensors_hooks`, around a step or in it, and checks that they lose nothing.

The planner chooses what a step saves, so such hooks cannot decide how that is stored. They run once
for each tensor that eager would save, and must give back a copy of it.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import torch
import torch.utils.checkpoint
from torch import Tensor

from lowtide import _torch
from lowtide.errors import CaptureError
from lowtide.ir import Builder, Op, Value
from lowtide.record.failures import caused_by_a_placeholder
from lowtide.record.origins import refusal

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]

_LOSSLESS = (torch.autograd.graph.__file__, torch.utils.checkpoint.__file__)
"""The files of `save_on_cpu` and of checkpointing, whose hooks cannot be unpacked at once."""
_COPIED_SLOT = {
    **dict.fromkeys(["aten.alias", "aten.detach", "aten.clone", "aten._to_copy"], "self"),
    **dict.fromkeys(["aten.view", "aten._unsafe_view"], "self"),
    "aten.copy_": "src",
}
_ADVICE = (
    "lowtide chooses itself what is saved, so remove them. To save memory, lower memory= or pass "
    "offload=."
)
_ENTER = torch.autograd.graph.saved_tensors_hooks.__enter__
_current = threading.local()


class Saver(Protocol):
    """The recorder, as far as it stands between autograd and the tensors that are saved."""

    builder: Builder
    side_effects: list[str]

    def data(self, tensor: Tensor) -> Value: ...
    def pack(self, tensor: Tensor) -> Any: ...
    def unpack(self, saved: Any) -> Tensor: ...


def foreign() -> Hooks | None:
    """The innermost hooks, if they might change what is saved."""
    hooks = _torch.innermost_saved_tensor_hooks()
    return hooks if hooks and _might_lose(hooks[0]) else None


def _might_lose(pack: Callable[..., Any]) -> bool:
    code = getattr(inspect.unwrap(pack), "__code__", None)
    is_ours = isinstance(getattr(pack, "__self__", None), _torch.DispatchMode)
    return not (is_ours or (code and code.co_filename in _LOSSLESS))


@contextmanager
def saving_through(recorder: Saver) -> Iterator[None]:
    """Have autograd save tensors with the recorder, after trying the user's hooks on each."""
    _current.recorder, outer = recorder, foreign()
    try:
        with _torch.saved_tensor_hooks(recorder.pack, recorder.unpack):
            if outer:
                _try_on_each(outer, recorder)
            yield
    finally:
        _current.recorder = None


def enter(context: torch.autograd.graph.saved_tensors_hooks) -> None:
    """Stands in for `saved_tensors_hooks.__enter__`."""
    _ENTER(context)
    if (recorder := getattr(_current, "recorder", None)) and _might_lose(context.pack_hook):
        _try_on_each((context.pack_hook, context.unpack_hook), recorder)


def _try_on_each(hooks: Hooks, recorder: Saver) -> None:
    recorder.side_effects.append("hooks on saved tensors run")
    _torch.replace_saved_tensor_hooks(partial(_packed, hooks, recorder), recorder.unpack)


def _packed(hooks: Hooks, recorder: Saver, tensor: Tensor) -> Any:
    (pack, unpack), ops = hooks, recorder.builder.ops
    value, first = recorder.data(tensor), len(ops)
    name = getattr(pack, "__qualname__", "pack hook")
    try:
        returned = unpack(pack(tensor))
    except (CaptureError, RuntimeError) as error:
        if not (isinstance(error, CaptureError) or caused_by_a_placeholder(error)):
            raise
        raise refusal(
            f"saved_tensors_hooks whose {name} cannot run without data", _ADVICE
        ) from error
    if not (torch.is_tensor(returned) and _is_a_copy(recorder.data(returned), value, ops[first:])):
        raise refusal(f"saved_tensors_hooks whose {name} may change what autograd saves", _ADVICE)
    return recorder.pack(tensor)


def _is_a_copy(copy: Value, original: Value, ops: list[Op]) -> bool:
    shape, dtype = original.type.shape, original.type.dtype
    if (copy.type.shape, copy.type.dtype) != (shape, dtype):
        return False
    for op in reversed(ops):
        if copy in op.defined:
            is_exact = copy.type.dtype == dtype or _widens(dtype, copy.type.dtype)
            is_whole = copy.type.numel == original.type.numel
            if not (op.operator.name in _COPIED_SLOT and is_exact and is_whole):
                return False
            copy = op.args[_COPIED_SLOT[op.operator.name]]
    return copy is original


def _widens(source: torch.dtype, result: torch.dtype) -> bool:
    are_floats = source.is_floating_point and result.is_floating_point
    return are_floats and result.itemsize > source.itemsize
