"""Seeded random programs, with views, writes, layouts, masks and draws, at random budgets."""

from __future__ import annotations

import random
from functools import partial

import torch
import torch.nn.functional as F

import lowtide
from conformance import Outcome, device, fuse
from conformance.judge import OverBudget, judge, peak_bytes, worst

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


def _norm_of_a_transpose(a, b, w):
    sequences = a.unflatten(0, (4, -1)).transpose(1, 2)
    normal = F.batch_norm(sequences, None, None, w[0], training=True)
    return F.dropout(normal, 0.2).transpose(1, 2).flatten(0, 1)


def _transposed_in_place(a, b, w):
    c = a[:WIDTH] @ w
    rows = c[:3]
    c.t_()[1:5].mul_(0.5)
    return b @ c / WIDTH + rows.sum(0)


def _view_reshaped_in_place(a, b, w):
    c = a + b
    rows = c[8:24].unsqueeze_(0).transpose_(1, 2)
    rows[:, 1::2].mul_(2)
    return c + rows.squeeze_(0).mean(1)


def _write_through_data(a, b, w):
    c = a.tanh()
    c.data.mul_(0.5)
    return c + b.data


def _masked(a, b, w):
    rows, c = b[:, 0] > b[:, 1], a.clone()
    c[rows] = a[rows] @ w
    return c.masked_fill(b > 1, 0) + a[b > 0].sum() / a.numel()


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
    lambda a, b, w: a[torch.randperm(len(a))],
    lambda a, b, w: a.t().contiguous().t(),
    lambda a, b, w: a.t().reshape(a.shape),
    lambda a, b, w: a[:1].expand(a.shape) + b.roll(1, 1),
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
    lambda a, b, w: F.dropout(F.logsigmoid(a.t()), 0.1).t(),
    _norm_of_a_transpose,
    _transposed_in_place,
    _view_reshaped_in_place,
    _write_through_data,
    _masked,
)


class _Changing(torch.autograd.Function):
    """Its forward takes another path in some steps, and its backward in others."""

    @staticmethod
    def forward(ctx, a, w, model):
        ctx.model, gate = model, (a @ w).sigmoid()
        ctx.save_for_backward(a, w, gate)
        return gate * 2 if model.turn % 4 == 2 else gate.square()

    @staticmethod
    def backward(ctx, grad):
        a, w, gate = ctx.saved_tensors
        grad = grad * gate * (1 - gate) * (1 + ctx.model.turn / 4)
        grad = grad.tanh() if ctx.model.turn % 4 == 3 else grad
        return grad @ w.t(), a.t() @ grad, None


@torch.library.custom_op("conformance::softened", mutates_args=())
def _softened(a: torch.Tensor, by: float) -> torch.Tensor:
    return (a * by).tanh()


def _keep_the_result(ctx, inputs, output):
    ctx.by = inputs[1]
    ctx.save_for_backward(output)


def _through_the_result(ctx, grad):
    slope = 1 - ctx.saved_tensors[0] ** 2
    return grad * slope * ctx.by if ctx.by > 1 else grad * slope, None


_softened.register_fake(lambda a, by: torch.empty_like(a))
_softened.register_autograd(_through_the_result, setup_context=_keep_the_result)


class RandomModel(torch.nn.Module):
    def __init__(self, seed: int) -> None:
        super().__init__()
        chance, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        weights = (
            torch.randn(4, WIDTH, WIDTH, generator=generator, dtype=torch.float64) / WIDTH**0.5
        )
        self.weights = torch.nn.ParameterList(weight.clone() for weight in weights)
        self.register_buffer("average", torch.zeros(WIDTH, dtype=torch.float64))
        self.masks_a_weight, self.writes_its_argument = (chance.random() < 0.3 for _ in range(2))
        moves = chance.sample(MOVES, chance.randint(4, len(MOVES)))
        self.recipe = [
            (chance.choice(moves), -chance.randint(1, min(i, 3)), chance.randrange(i), i % 4)
            for i in range(1, chance.randint(6, 40))
        ]
        self.turn, self.changes = -1, seed % 4 == 2

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        self.turn += self.changes
        if self.masks_a_weight:
            self.weights[1].data *= self.weights[1].data.abs() < 0.4
        x = x.mul_(0.9) if self.writes_its_argument else x
        values = [x @ self.weights[0] + y - self.average]
        for move, first, second, weight in self.recipe:
            values.append(move(values[first], values[second], self.weights[weight]))
            if self.changes and weight == 1:
                changed = _Changing.apply(values[-1], self.weights[2], self)
                values[-1] = _softened(changed, 1.5 if self.turn % 4 else 0.5)
        self.average.lerp_(values[-1].detach().mean(0), 0.1)
        return sum(value.tanh().square().mean() for value in values[-3:])


def names() -> list[str]:
    return [str(seed) for seed in range(60)]


def _train(seed: int, make_step) -> list[object]:
    """The two arguments are windows of one series: apart, overlapping or the same, by turns."""
    model, chance = RandomModel(seed).to(device()), random.Random(seed)
    torch.manual_seed(seed)
    series = torch.randn(3 * ROWS, WIDTH, dtype=torch.float64).to(device())
    series = series.t().contiguous().t() if seed % 3 == 0 else series

    def batch(distance):
        first = series[:ROWS]
        return first, series[distance : distance + ROWS] if distance else first

    step = make_step(model, batch(ROWS))
    distances = [ROWS, ROWS, *(chance.choice([0, 5, ROWS, 2 * ROWS]) for _ in range(2))]
    losses = [step(batch(distance)) for distance in distances]
    weights = [(p.detach(), p.grad) for p in model.parameters()]
    return [losses, weights, model.average, series, torch.rand(2), torch.rand(2, device=device())]


def _backward(loss: torch.Tensor) -> torch.Tensor:
    loss.backward()
    return loss.detach()


def check(name: str) -> Outcome:
    entries = (lowtide.train_step, lowtide.compile)
    return compare(int(name), [partial(entry, fuse=fuse()) for entry in entries])


def compare(seed: int, entries: list[partial]) -> Outcome:
    share = random.Random(seed).random() ** 2

    def within_a_budget(entry, finish):
        def make_step(model, sample):
            lowest = entry(model, "min").prepare(*sample)
            least = 0.7 * lowest.peak_bytes  # This low, only splitting can help.
            budget = round(least + share * (lowest.plain_peak_bytes - least))
            planned = entry(model, budget)

            def step(batch):
                nonlocal budget, planned
                losses = []
                try:
                    peak = peak_bytes(lambda: losses.append(finish(planned(*batch))))
                except lowtide.BudgetError as error:
                    if error.minimum_bytes <= budget:
                        raise
                    budget = error.minimum_bytes
                    planned = entry(model, budget)
                    peak = peak_bytes(lambda: losses.append(finish(planned(*batch))))
                if peak > budget:
                    raise OverBudget(f"{peak} bytes of {budget}")
                return losses[0]

            return step

        return lambda: _train(seed, make_step)

    expected = _train(seed, lambda model, _: lambda batch: _backward(model(*batch)))
    runs = [
        within_a_budget(
            partial(entry, static=seed % 2 == 1),
            _backward if entry.func is lowtide.compile else torch.detach,
        )
        for entry in entries
    ]
    return worst([judge(run, expected, 1e-9) for run in runs])
