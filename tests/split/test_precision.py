"""Pieces overflow, round and mask no more than the whole does."""

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_like_eager, features, whole_step
from torch import nn

import lowtide
from lowtide.compiler.ranking import Ranking
from lowtide.split import Split

ROWS = 256
SIGNS = torch.tensor([1.0, -1.0]).repeat_interleave(ROWS // 2)[:, None]


@pytest.fixture(autouse=True, params=[Split(4), Split(1, 16 << 10)], ids=str)
def forced(request, monkeypatch):
    monkeypatch.setattr(Ranking, "lowest", request.param)


class Head(nn.Linear):
    def __init__(self, loss, dtype=torch.float32):
        super().__init__(16, 256, dtype=dtype)
        self.loss = loss

    def forward(self, x):
        return self.loss(super().forward(x))


def results(model, x):
    """The loss and the gradients of a split step, and those of the same model in float64."""
    step = lowtide.train_step(model, "min", fuse=False)
    ours = [step(x), model.weight.grad.clone(), model.bias.grad.clone()]
    assert "split:" in str(step.plan)
    model.double().zero_grad()
    (loss := model(x.double())).backward()
    return [each.double() for each in ours], [loss.detach(), model.weight.grad, model.bias.grad]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("reduction", [torch.sum, lambda z: z.sum(0).sum()], ids=["all", "rows"])
def test_terms_that_cancel_are_summed_before_they_are_rounded(reduction, dtype):
    """The halves of the batch are equal but for one row, and each alone overflows float16."""
    x = torch.rand(ROWS // 2, 16).repeat(2, 1).to(dtype)
    weights = 2048 * SIGNS
    weights[0] += 16
    model = Head(lambda z: reduction(z.abs() * weights.to(z.dtype)), dtype)
    for ours, exact in zip(*results(model, x)):
        assert (ours - exact).norm() <= 0.2 * exact.norm()


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("fuse", [False, True])
def test_the_weight_of_an_absent_class_is_never_read(reduction, fuse, interpreted):
    labels = torch.arange(ROWS).clamp(min=1)
    weight = 1 / labels.bincount()
    labels[5] = -100
    loss = lambda z: F.cross_entropy(z, labels, weight, reduction=reduction)  # noqa: E731
    options = {"forms": [whole_step], "steps": 1, "tolerance": 1e-4, "fuse": fuse}
    assert_like_eager(lambda: Head(loss), lambda: [features(ROWS)], **options)


class RoundsItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        return None, (grad.T @ ctx.saved_tensors[0]).to(torch.float8_e4m3fn).float()


PRODUCTS = {
    "in a Function": RoundsItsGradient.apply,
    "by a cast": lambda x, weight: x @ weight.to(torch.float8_e4m3fn).float().T,
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_gradient_passes_through_float8_once(name):
    class Model(nn.Linear):
        def forward(self, x):
            return PRODUCTS[name](x, self.weight).tanh().square().sum() / ROWS

    options = {"forms": [whole_step], "steps": 1, "tolerance": 1e-4, "fuse": False}
    assert_like_eager(lambda: Model(16, 256, False), lambda: [features(ROWS)], **options)
