"""Writes, aliases, draws and reads of values."""

import pytest
import torch
import torch.nn.functional as F
from oracle import Sandwich, assert_like_eager, energy, features, mlp
from torch import nn

import lowtide
from benchmarks.meter import peak_bytes
from lowtide.driver.reader import Reader


def through_views(model, h):
    older = h.view(-1, 4)
    h[:, 0] = model.upper[0][0].bias[0]
    h[::2] *= 0.5
    h.t()[-1].add_(1)
    return older.view_as(h)


def buffer_after_its_use(model, h):
    out = (h - model.centre).tanh()
    model.centre[:8].mul_(0.7).add_(h.detach().mean(0)[:8])
    return out + model.centre.sum().item()


def through_data(model, h):
    model.upper[0][1].weight.data.clamp_(-0.1, 0.1)
    out = h * h
    h.data.mul_(2)
    return out


def into_out(model, h):
    with torch.no_grad():
        total = torch.add(h, 1, out=torch.empty(0))
    return h.unsqueeze_(0).transpose_(1, 2).mT[0] * total


def under_a_mask(model, h):
    out, mask = torch.zeros_like(h), h[:, 0] > h[:, 0].median()
    out[mask] = h[mask].sin()
    return out


def reseeded(model, h):
    with torch.random.fork_rng():
        torch.manual_seed(7)
        fixed = torch.rand_like(h)
    torch.rand(3)
    return F.dropout(h * fixed)


def experts(model, h):
    weights, chosen = h[:, :3].softmax(-1).topk(2)
    mixed = torch.zeros_like(h)
    for number, expert in enumerate((model.lower[0], model.lower[1], model.upper[0])):
        rows, slots = torch.where(chosen == number)
        if rows.numel():
            mixed.index_add_(0, rows, expert(h[rows]) * weights[rows, slots, None])
    return mixed


def looped(model, h):
    carried = (torch.tensor(0), h)
    return torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x.sin()), carried)[1]


MIDDLES = {
    **{f.__name__: f for f in (through_views, buffer_after_its_use, through_data, into_out)},
    **{f.__name__: f for f in (under_a_mask, reseeded, experts, looped)},
    "private generator": lambda m, h: h + torch.randn(h.shape, generator=m.generator),
    "initial seed": lambda m, h: F.dropout(h) + torch.initial_seed() / 100,
    "rrelu": lambda m, h: F.rrelu(h, training=True),
    "a read of a draw": lambda m, h: F.dropout(h) if torch.rand(()) < 0.5 else h,
    "multinomial": lambda m, h: h[torch.multinomial(h[:, 0].softmax(0), 32, True)],
    "item": lambda m, h: h / h.abs().max().item(),
    "tolist and numpy": lambda m, h: h * h[0].tolist()[0] + float(h.detach().numpy().max()),
    "cond": lambda m, h: torch.cond(h.sum() > 0, torch.sin, torch.cos, (h,)),
}


@pytest.mark.parametrize("name", MIDDLES)
def test_in_the_forward(name):
    def build():
        generator = torch.Generator().manual_seed(3)
        return Sandwich(MIDDLES[name], centre=torch.zeros(16), generator=generator)

    assert_like_eager(build, observe=lambda model: model.generator.get_state())


def test_writes_to_arguments_that_overlap():
    class Model(Sandwich):
        def forward(self, left, right):
            left.mul_(2)
            return energy(self.lower(left) * right)

    def batch():
        whole = features(33)
        return whole[:-1], whole[1:]

    assert_like_eager(Model, batch)


class Gated(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.blocks = mlp(depth, width=64)

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x) / (1 + x.abs().max().item())
        return energy(x)


def test_reads_stay_within_the_budget():
    model, x = Gated(8), features(1024, 64)
    step = lowtide.train_step(model, "30%")
    assert peak_bytes(lambda: step(x)) <= step.plan.budget_bytes


def test_reads_are_linear_in_depth(monkeypatch):
    def ops_run(depth):
        sizes = []
        with monkeypatch.context() as patch:
            read = Reader.read
            patch.setattr(
                Reader, "read", lambda c, p, *a: sizes.append(len(p.ops)) or read(c, p, *a)
            )
            lowtide.train_step(Gated(depth)).prepare(features(8, 64))
        return sum(sizes)

    assert ops_run(32) < 2.3 * ops_run(16)
