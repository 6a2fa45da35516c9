"""A pass that recursed or revisited nodes would never finish these."""

import pytest
import torch
from torch.testing import assert_close

import lowtide


def diamonds(x):
    for _ in range(60):
        x = 0.6 * x.sin() + 0.4 * x.tanh()
    return x.sum()


def chain(x):
    for _ in range(2500):
        x = (x * 1.001).sin()
    return x.sum()


@pytest.mark.parametrize("model", [diamonds, pytest.param(chain, marks=pytest.mark.slow)])
def test_every_stage(model):
    x = torch.rand(256, dtype=torch.float64, requires_grad=True)
    expected = torch.autograd.grad(model(x), x)
    program = lowtide.parse(str(lowtide.grad(lowtide.capture(model, x))))
    passes = ["decompose", "constants", "cse", "dce", "place"]
    assert_close(lowtide.run(lowtide.run_passes(program, passes, verify=True), x), expected)
    step = lowtide.train_step(model, memory="30%")
    step(x)
    assert_close((x.grad,), expected)
