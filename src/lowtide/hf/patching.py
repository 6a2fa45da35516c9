"""Changes to a trainer and its model that last while a step is recorded."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from lowtide import _torch
from lowtide.record.state.process import is_recording
from lowtide.runtime.step import Step
from lowtide.support.patching import replaced

_GATHERS = ("gather", "gather_for_metrics", "reduce")


@contextmanager
def without_checkpointing(model: nn.Module) -> Iterator[None]:
    """lowtide plans its own recomputation, so the model's would only cost the host time."""
    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, GradientCheckpointingLayer) and module.gradient_checkpointing:
                stack.enter_context(replaced(module, "gradient_checkpointing", False))
        yield


def without_offloaded_activations(args: object) -> AbstractContextManager[None]:
    """Hide TRL's hooks, which lose nothing but need real tensors, behind some that do not run."""
    is_on = getattr(args, "activation_offloading", False)
    return torch.autograd.graph.save_on_cpu() if is_on else nullcontext()


@contextmanager
def gathering_at_once(accelerator: Any, step: Step) -> Iterator[None]:
    """Make Accelerate's collectives read their operands. They carry metrics, and no gradient."""
    with ExitStack() as stack:
        for name in _GATHERS if accelerator.num_processes > 1 else ():
            collective = _at_once(getattr(accelerator, name), step)
            stack.enter_context(replaced(accelerator, name, collective))
        yield


def _at_once(collective: Callable[..., Any], step: Step) -> Callable[..., Any]:
    def described(tensor: Tensor) -> Callable[[], Tensor]:
        numbers, shape, dtype, device = tensor.tolist(), tensor.shape, tensor.dtype, tensor.device
        return lambda: torch.tensor(numbers, dtype=dtype, device=device).view(shape)

    def call(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(tensor, Tensor) or not is_recording():
            return collective(tensor, *args, **kwargs)
        operand = described(tensor)
        with _torch.plain_dispatch(), torch.no_grad():
            step.run.before_collective(None)
            result = described(collective(operand(), *args, **kwargs))
        return result()

    return call
