"""Twenty budgets from the lowest to no saving, on networks whose peaks are hard to lower."""

from __future__ import annotations

import numpy as np
import torch
from torch import nn

import lowtide
from benchmarks.workloads import UNet
from conformance import Outcome, device, fuse
from conformance.judge import OverBudget, judge, peak_bytes, worst

WIDTH = 32


class Stack(nn.Module):
    """Each block is added to its input, or in a DenseNet joined to it."""

    def __init__(self, dense: bool) -> None:
        super().__init__()
        self.dense = dense
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(n), nn.Linear(n, 2 * n), nn.GELU(), nn.Linear(2 * n, WIDTH))
            for n in (WIDTH * (1 + i * dense) for i in range(10))
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for block in self.blocks:
            x = torch.cat([x, block(x)], 1) if self.dense else x + block(x)
        return x.square().mean()


NETWORKS = {
    "residual": lambda: (Stack(dense=False), [torch.randn(1024, WIDTH)]),
    "densenet": lambda: (Stack(dense=True), [torch.randn(512, WIDTH)]),
    "unet": lambda: (UNet((8, 16, 32)), [torch.randn(2, 3, 64, 64), torch.randint(4, (2, 64, 64))]),
}


def names() -> list[str]:
    return [f"{network}{suffix}" for network in NETWORKS for suffix in ("-exact", "")]


def check(name: str) -> Outcome:
    network, _, exact = name.partition("-")
    torch.manual_seed(0)
    model, batch = NETWORKS[network]()
    model, batch = model.to(device()), [tensor.to(device()) for tensor in batch]
    loss = model(*batch)
    expected = torch.autograd.grad(
        loss if torch.is_tensor(loss) else loss["loss"], model.parameters()
    )

    # CUDA's allocator may add up to 1 MiB to each large tensor, which a plan must count.
    slack = 1.02 if device() == "cpu" else 2

    def gradients(budget: int) -> list[torch.Tensor]:
        model.zero_grad()
        step = lowtide.train_step(model, budget, exact=bool(exact), fuse=not exact and fuse())
        peak = peak_bytes(lambda: step(*batch))
        if not peak <= step.plan.peak_bytes <= min(budget, slack * peak):
            raise OverBudget(f"{peak} bytes of {budget}, and {step.plan.peak_bytes} predicted")
        return [parameter.grad for parameter in model.parameters()]

    ends = [
        lowtide.train_step(model, m, exact=bool(exact), fuse=not exact and fuse()).prepare(*batch)
        for m in ("min", "100%")
    ]
    budgets = np.linspace(*(plan.peak_bytes for plan in ends), 20, dtype=int).tolist()
    return worst([judge(lambda b=budget: gradients(b), list(expected)) for budget in budgets])
