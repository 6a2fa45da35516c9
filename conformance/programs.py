"""Seeded random programs, with views, writes, lists and draws, at random budgets."""

from __future__ import annotations

import random
from functools import partial

import torch
import torch.nn.functional as F

import lowtide
from benchmarks.meter import peak_bytes
from conformance import Outcome, fuse
from conformance.judge import OverBudget, judge, worst

ROWS, WIDTH = 96, 32


def _write_slice(a, b, w):
    c = a.clone()
    older_view = c.t()
    c[:, ::2] = b[:, 1::2]
    c[3:7].mul_(0.5)
    return older_view.t()


def _write_through_view(a, b, w):
    c = (a + b).contiguous()
    c.view(-1, 4)[:, 1].add_(w.flatten()[: c.numel() // 4])
    return c.relu_()


def _unused_piece(a, b, w):
    first, _, last = torch.cat([a, b], 1).split([WIDTH // 2, WIDTH, WIDTH // 2], 1)
    return torch.cat([last, first], 1)


def _attend(a, b, w):
    q, k = (x.unflatten(0, (4, -1)) for x in (a, b))
    return (F.dropout((q @ k.mT / WIDTH).softmax(-1), 0.1) @ k).flatten(0, 1)


def _stopped(a, b, w):
    with torch.no_grad():
        scale = b.abs().mean(1, keepdim=True)
    return a / (1 + scale) + b.detach()


MOVES = (
    lambda a, b, w: a @ w,
    lambda a, b, w: F.linear(a, w, w[0]).tanh(),
    lambda a, b, w: a + b,
    lambda a, b, w: a * b.sigmoid(),
    lambda a, b, w: F.gelu(a),
    lambda a, b, w: F.relu(a) - b,
    lambda a, b, w: F.layer_norm(a, [WIDTH], w[1], w[2]),
    lambda a, b, w: a - a.mean(0),
    lambda a, b, w: a.log_softmax(1) / 4,
    lambda a, b, w: F.dropout(a, 0.25),
    lambda a, b, w: a + 0.1 * torch.randn_like(b),
    lambda a, b, w: a[torch.randperm(ROWS)],
    lambda a, b, w: a.t().contiguous().t(),
    lambda a, b, w: a.t().reshape(ROWS, WIDTH),
    lambda a, b, w: a[:1].expand(ROWS, WIDTH) + b.roll(1, 1),
    lambda a, b, w: torch.stack([a, b, a]).mean(0),
    lambda a, b, w: torch.stack(a.unbind(1)[::-1], 1),
    lambda a, b, w: torch.where(a > 0, a, b),
    lambda a, b, w: a if b.sum() > 0 else -a,
    lambda a, b, w: F.max_pool2d(a[None], 3, 1, 1)[0],
    _write_slice,
    _write_through_view,
    _unused_piece,
    _attend,
    _stopped,
)


class RandomModel(torch.nn.Module):
    def __init__(self, seed: int) -> None:
        super().__init__()
        chance, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        weights = (
            torch.randn(4, WIDTH, WIDTH, generator=generator, dtype=torch.float64) / WIDTH**0.5
        )
        self.weights = torch.nn.ParameterList(weight.clone() for weight in weights)
        self.register_buffer("average", torch.zeros(WIDTH, dtype=torch.float64))
        moves = chance.sample(MOVES, chance.randint(4, len(MOVES)))
        self.recipe = [
            (chance.choice(moves), -chance.randint(1, min(i, 3)), chance.randrange(i), i % 4)
            for i in range(1, chance.randint(6, 40))
        ]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        values = [x @ self.weights[0] - self.average]
        for move, first, second, weight in self.recipe:
            values.append(move(values[first], values[second], self.weights[weight]))
        self.average.lerp_(values[-1].detach().mean(0), 0.1)
        return sum(value.tanh().square().mean() for value in values[-3:])


def names() -> list[str]:
    return [str(seed) for seed in range(60)]


def _train(seed: int, make_step) -> list[object]:
    model = RandomModel(seed)
    torch.manual_seed(seed)
    x = torch.randn(ROWS, WIDTH, dtype=torch.float64)
    step = make_step(model, x)
    losses = [step() for _ in range(2)]
    return [losses, [p.grad for p in model.parameters()], model.average, torch.rand(2)]


def _backward(loss: torch.Tensor) -> torch.Tensor:
    loss.backward()
    return loss.detach()


def check(name: str) -> Outcome:
    seed = int(name)
    share = random.Random(seed).random() ** 2

    def within_a_budget(entry, finish):
        def make_step(model, x):
            lowest = entry(model, "min").prepare(x)
            least = 0.7 * lowest.peak_bytes  # This low, only splitting can help.
            budget = round(least + share * (lowest.plain_peak_bytes - least))
            planned = entry(model, budget)

            def step():
                nonlocal budget, planned
                losses = []
                try:
                    peak = peak_bytes(lambda: losses.append(finish(planned(x))))
                except lowtide.BudgetError as error:
                    if error.minimum_bytes <= budget:
                        raise
                    budget = error.minimum_bytes
                    planned = entry(model, budget)
                    peak = peak_bytes(lambda: losses.append(finish(planned(x))))
                if peak > budget:
                    raise OverBudget(f"{peak} bytes of {budget}")
                return losses[0]

            return step

        return lambda: _train(seed, make_step)

    expected = _train(seed, lambda model, x: lambda: _backward(model(x)))
    runs = [
        within_a_budget(partial(lowtide.train_step, fuse=fuse()), torch.detach),
        within_a_budget(partial(lowtide.compile, fuse=fuse()), _backward),
    ]
    return worst([judge(run, expected, 1e-9) for run in runs])
