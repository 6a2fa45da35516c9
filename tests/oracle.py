"""Holds lowtide against eager PyTorch."""

import random
from collections import Counter
from contextlib import nullcontext
from itertools import groupby

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import lowtide
from lowtide.compiler.compiler import Compiler

WIDTH = 16


def mlp(depth=2, width=WIDTH, dropout=0.0):
    def block():
        hidden = [nn.Linear(width, 2 * width), nn.GELU(), nn.Dropout(dropout)]
        return nn.Sequential(nn.LayerNorm(width), *hidden, nn.Linear(2 * width, width))

    return nn.Sequential(*(block() for _ in range(depth)))


def features(rows=32, width=WIDTH):
    return torch.randn(rows, width)


def energy(x):
    return (x - 0.5).square().mean()


class Sandwich(nn.Module):
    """`middle(self, h)` between two stacks, down to a loss. `members` become attributes."""

    def __init__(self, middle=lambda self, h: h, **members):
        super().__init__()
        self.lower, self.upper, self.middle = mlp(), mlp(), middle
        for name, member in members.items():
            if type(member) is torch.Tensor:
                self.register_buffer(name, member)
            else:
                setattr(self, name, member)

    def forward(self, x):
        return energy(self.upper(self.middle(self, self.lower(x))))


def by_backward(module, context=nullcontext):
    def step(*args):
        with context():
            loss = module(*args)
        loss.backward()
        return loss

    return step


def eager(model, context=nullcontext, **options):
    return by_backward(model, context)


def drop_in(model, context=nullcontext, **options):
    return by_backward(lowtide.compile(model, **{"memory": "min"} | options), context)


def whole_step(model, context=nullcontext, **options):
    planned = lowtide.train_step(model, **{"memory": "min"} | options)

    def step(*args):
        with context():
            return planned(*args)

    return step


FORMS = (drop_in, whole_step)


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def state_of(model):
    """Copies of all that a step can change in a model."""
    seen = dict(model.state_dict())
    seen |= {f"gradient of {name}": p.grad for name, p in model.named_parameters()}
    return {name: None if t is None else t.detach().clone() for name, t in seen.items()}


def train(form, build, batch, steps=3, before_step=None, observe=None, **options):
    seed_all(0)
    model = build()
    step, optimizer = form(model, **options), torch.optim.SGD(model.parameters(), lr=0.05)
    history = []
    for number in range(steps):
        if before_step:
            before_step(model, number)
        seed_all(100 + number)
        args = batch()
        seen = {"loss": step(*args).detach(), **state_of(model)}
        seen["next draws"] = torch.tensor([torch.rand(()), random.random(), np.random.rand()])
        for i, tensor in enumerate(filter(torch.is_tensor, tree_leaves(args))):
            seen[f"argument {i}"] = tensor.detach().clone()
            seen[f"gradient of argument {i}"] = tensor.grad if tensor.is_leaf else None
        history.append(seen | ({"observed": observe(model)} if observe else {}))
        optimizer.step()
        optimizer.zero_grad()
    return history


def assert_like_eager(build, batch=lambda: (features(),), forms=FORMS, tolerance=1e-5, **options):
    """A few steps of training leave what they leave in eager, through each entry point."""
    expected = train(eager, build, batch, **options)
    for form in forms:
        actual = train(form, build, batch, **options)
        torch.testing.assert_close(actual, expected, rtol=10 * tolerance, atol=tolerance)


def operators(program):
    return [op.operator.name for op in program.ops]


def kernels(plan):
    """How often the plan's code names each operator, in place or not. A loop counts once."""
    code = plan._details.code
    lines = zip(code._source.splitlines(), code._places)
    places = groupby(place for line, place in lines if place and "(" in line)
    return Counter(name.removesuffix("_") for (name, _), _ in places)


def count_searches(monkeypatch):
    """A function that tells how many steps and value reads have been compiled in full."""
    compilers, init = [], Compiler.__init__

    def noted(self, *args, **kwargs):
        init(self, *args, **kwargs)
        compilers.append(self)

    monkeypatch.setattr(Compiler, "__init__", noted)
    return lambda subject: sum(c.searches for c in compilers if c._subject == subject)
