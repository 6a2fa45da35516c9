"""Ways to run a workload. Each gives a function that runs a step and drops its gradients."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from unittest import mock

import torch
import torch._functorch.config
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.workloads import UNet, Workload
from lowtide.backends.cpu import products

Step = Callable[[], None]


class NotApplicable(Exception):
    """The peer would not compute the same step."""


def eager(workload: Workload, module: Callable[..., object] | None = None) -> Step:
    def step() -> None:
        workload.step(module)
        workload.model.zero_grad()

    return step


def checkpointed(workload: Workload) -> Step:
    model = workload.model
    if getattr(model, "supports_gradient_checkpointing", False):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return eager(workload)
    if isinstance(model, UNet):
        blocks = [*model.down, *model.up]
    else:
        blocks = [m for m in model.modules() if type(m).__name__.endswith("BottleNeckLayer")]
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    return eager(workload)


def accumulated(workload: Workload) -> Step:
    size = len(workload.batch["labels"])
    if size == 1:
        raise NotApplicable("one sample")
    if any(isinstance(module, nn.BatchNorm2d) for module in workload.model.modules()):
        raise NotApplicable("batch norm")

    def step() -> None:
        for i in range(size):
            sample = {
                name: entry[i : i + 1] if torch.is_tensor(entry) else entry
                for name, entry in workload.batch.items()
            }
            (workload.model(**sample)["loss"] / size).backward()
        workload.model.zero_grad()

    return step


def torch_compiled(workload: Workload, activation_budget: float) -> Step:
    torch._functorch.config.activation_memory_budget = activation_budget
    # Returning the loss alone lets the compiler drop the logits: the peer at its best.
    lean = torch.compile(lambda **batch: {"loss": workload.model(**batch)["loss"]})
    return eager(workload, lean)


PEERS: dict[str, Callable[[Workload], Step]] = {
    "checkpoint": checkpointed,
    "accumulate": accumulated,
    "compile": partial(torch_compiled, activation_budget=1.0),
    "compile:0.2": partial(torch_compiled, activation_budget=0.2),
}


def on_eagers_matmul() -> AbstractContextManager[object]:
    """Keeps lowtide's matrix products as eager's are: one call of MKL each.

    On AMD's CPUs lowtide has faster ways. That gain is real there, but no GPU would show it.
    """
    return mock.patch.object(products, "mkl_is_slow", return_value=False)
