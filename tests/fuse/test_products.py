"""Scales and sums move into thin products, with eager's gradients."""

import itertools

import pytest
import torch
from oracle import assert_like_eager, energy, whole_step
from torch import nn

import lowtide
from lowtide.autodiff.templates import registered_rules
from lowtide.compiler import build
from lowtide.ir import operator


class Adapted(nn.Module):
    """A frozen layer with an adapter, whose product goes through `use(self, product)`."""

    def __init__(self, use):
        super().__init__()
        self.first, self.base = nn.Linear(32, 32), nn.Linear(32, 64).requires_grad_(False)
        self.down, self.up, self.use = nn.Linear(32, 4, False), nn.Linear(4, 64, False), use

    def forward(self, x):
        h = self.first(x)
        return energy(self.base(h) + self.use(self, self.up(self.down(h))))


def hooked(model, product):
    product.register_hook(lambda grad: grad.clamp(-1e-4, 1e-4))
    return product * 0.25


def scaled_without_gradients(model, product):
    with torch.no_grad():
        fixed = product * 3
    return fixed + model.up.weight[:, 0]


def by_a_changing_number(model, product):
    return product * next(vars(model).setdefault("numbers", itertools.count(0.5)))


USES = {
    "scaled": lambda model, product: product * 2.0,
    "read twice": lambda model, product: product * 2.0 + product.sin(),
    "transposed": lambda model, product: (product.mT * 2).mT,
    "broadcast": lambda model, product: product[:1] * 2,
    "hooked": hooked,
    "without gradients": scaled_without_gradients,
    "changing": by_a_changing_number,
}


@pytest.fixture(autouse=True)
def without_regions(monkeypatch):
    monkeypatch.setattr(build._Passes, "fuse_regions", lambda self, program: program)


@pytest.mark.parametrize("name", USES)
def test_results_are_eager_s(name):
    lengths = itertools.cycle([5, 7, 9, 11])
    options = {"forms": [whole_step], "steps": 4, "memory": "auto", "fuse": True}
    assert_like_eager(
        lambda: Adapted(USES[name]), lambda: (torch.randn(2, next(lengths), 32),), **options
    )


def test_a_registered_rule_sees_the_product_that_the_model_wrote(monkeypatch):
    def clipped(grad, result, x, scale):
        return grad.clamp(-1e-4, 1e-4) * scale

    def gradient(fuse):
        torch.manual_seed(0)
        model = Adapted(USES["scaled"])
        lowtide.train_step(model, fuse=fuse)(torch.randn(2, 8, 32))
        return model.up.weight.grad

    monkeypatch.setitem(registered_rules, operator("aten.mul.Tensor"), clipped)
    torch.testing.assert_close(gradient(True), gradient(False))


def test_an_adapter_takes_no_further_pass_over_its_result():
    model, x = Adapted(USES["scaled"]), torch.randn(2, 8, 32)
    plans = [lowtide.train_step(model, fuse=fuse).prepare(x) for fuse in (False, True)]

    def passes(plan):
        made = (value.type for value in plan._details.graph.buffers if value)
        return sum(kind.numel >= x.numel() for kind in made)

    assert passes(plans[0]) - passes(plans[1]) == 4  # Two scales and two sums.
    assert plans[1].code.count("add_product(") == 2
