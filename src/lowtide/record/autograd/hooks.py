"""Records hooks on the gradients of activations, which the step calls in its backward."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lowtide.ir import primitives
from lowtide.ir.requests import Callback
from lowtide.record.recorder import Recorder
from lowtide.record.state.watching import submit


def register_hook(recorder: Recorder, tensor: Tensor, hook: Callable[..., Any]) -> RemovableHandle:
    hooks: OrderedDict[int, Callable[..., Any]] = OrderedDict()
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook

    def call(gradient: Tensor) -> list[Tensor]:
        changed = hook(gradient) if hooks else None
        return [gradient if changed is None else changed]

    submit(recorder, GradientHook(recorder.add_callback(call)), tensor)
    return handle


class GradientHook(NamedTuple):
    """Hooks a tensor, for the step and for gradients that the forward takes itself."""

    request: Callback

    def record(self, recorder: Recorder, tensor: Tensor) -> None:
        callbacks, number = recorder.callbacks, self.request.number
        tensor.register_hook(lambda gradient: callbacks[number](gradient)[0])
        hook_gradient(recorder, tensor, self.request)


def hook_gradient(recorder: Recorder, tensor: Tensor, request: Callback) -> None:
    has_node = tensor.grad_fn is not None  # This brings an outdated view's node up to date.
    recorder.prepare_op()
    carrier = recorder.gradients.carrier(tensor)
    if has_node:
        recorder.gradients.link(tensor, carrier)
    recorder.builder.call(primitives.hook, carrier, request)
