"""What the planner is given to choose from, and what users can tell it."""

import copy
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import Sandwich, assert_like_eager, energy, features, kernels, mlp
from torch import nn

import lowtide
from benchmarks.meter import MIB, peak_bytes
from conformance import budgets
from lowtide.passes.bits import pack_bits, unpack_bits


def exact_step(model, memory):
    return lowtide.train_step(model, memory, exact=True)


def test_bits_round_trip():
    for shape in [(8,), (3, 64), (2, 5, 24)]:
        mask = torch.rand(shape) < 0.5
        bits = pack_bits.kernel(mask)
        assert np.array_equal(bits, np.packbits(mask, axis=-1, bitorder="little"))
        assert torch.equal(unpack_bits.kernel(bits), mask)


class Pointwise(nn.Module):
    """Layers between scales, on a megabyte. The scales need the layers' outputs for nothing."""

    def __init__(self, layer, depth=12):
        super().__init__()
        self.layer, self.biases = layer, nn.Parameter(torch.zeros(depth))

    def forward(self, x):
        for bias in self.biases:
            x = self.layer(x + bias)
        return x.sum()


def megabyte():
    return (torch.randn(4, 4, 128, 128),)


def test_dropout_masks_are_kept_as_bits_rather_than_drawn_again():
    assert (
        exact_step(Pointwise(nn.Dropout(0.1)), 4 * MIB).prepare(*megabyte()).code.count("draw(")
        == 12
    )


@pytest.mark.parametrize(("layer", "budget"), [(nn.ReLU(), 4), (nn.MaxPool2d(3, 1, 1), 12)])
def test_masks_and_indices_are_kept_small_and_lose_nothing(layer, budget):
    """Twelve whole ones would not fit, and nothing may be recomputed."""

    def build():
        return lowtide.never_recompute(Pointwise(layer))

    assert_like_eager(build, megabyte, memory=budget * MIB, exact=True, tolerance=0)


@pytest.mark.parametrize("shape", [(64, 197), (33, 333), (8, 16, 9, 9)])
def test_dropout_draws_are_eagers_in_any_shape_and_layout(shape):
    def batch():
        return (torch.randn(shape).transpose(0, -1),)

    assert_like_eager(lambda: Pointwise(nn.Dropout(), 2), batch, exact=True, tolerance=0)


@pytest.mark.parametrize("activation", [nn.LeakyReLU(0.1), nn.ReLU6()])
def test_an_activation_reads_the_side_that_is_kept_anyway(activation):
    def build():
        layers = [layer for _ in range(8) for layer in (nn.Linear(16, 16), activation)]
        return Sandwich(lambda m, h: m.body(h), body=nn.Sequential(*layers))

    x, body = features(MIB // 64), build().body
    assert exact_step(lambda x: body(x).sum(), "auto").prepare(x).peak_bytes < 11 * MIB
    assert_like_eager(build, exact=True, tolerance=0)


def test_cross_entropy_holds_one_tensor_of_logits():
    head, x, labels = nn.Linear(8, 8192), features(1024, 8), torch.randint(8192, (1024,))
    step = exact_step(lambda x: F.cross_entropy(head(x), labels), "auto")
    assert peak_bytes(lambda: step(x)) < 1.2 * 32 * MIB
    (expected,) = torch.autograd.grad(F.cross_entropy(head(x), labels), head.weight)
    assert torch.equal(head.weight.grad, expected)


def test_casts_of_weights_are_redone_under_autocast():
    model, x = mlp(8, 256).requires_grad_(False), features(4, 256).requires_grad_()
    casts = sum(p.nbytes for p in model.parameters()) // 2
    step = lowtide.train_step(model, casts // 2, loss=energy, exact=True)
    with torch.autocast("cpu", torch.bfloat16):
        assert peak_bytes(lambda: step(x)) <= casts // 2


def gelus(plan):
    return kernels(plan)["aten.gelu"]


class TestMarks:
    def test_always(self):
        def build():
            model = Sandwich()
            model.lower[0][3].p = 0.5
            for block in model.lower:
                lowtide.always_recompute(block)
            return model

        plain, marked = (
            exact_step(each(), "auto").prepare(features(512)) for each in (Sandwich, build)
        )
        assert (gelus(plain), gelus(marked)) == (4, 6)
        assert marked.peak_bytes < plain.peak_bytes
        assert_like_eager(lambda: copy.deepcopy(build()), memory="auto", tolerance=0)

    def test_never(self):
        model, x = Sandwich(), features(512)
        assert gelus(exact_step(model, "min").prepare(x)) > 4
        lowtide.never_recompute(lowtide.always_recompute(model))
        assert gelus(exact_step(model, "min").prepare(x)) == 4

    def test_a_region(self):
        net = mlp(3)

        def model(x):
            with lowtide.always_recompute():
                x = net[0](x)
            return energy(net[1:](x))

        assert gelus(exact_step(model, "auto").prepare(features())) == 4

    def test_only_a_module_can_be_marked(self):
        with pytest.raises(lowtide.ArgumentError, match="only a module"):
            lowtide.never_recompute(torch.sin)


def test_a_larger_budget_never_gives_a_slower_plan():
    model, batch = budgets.NETWORKS["residual"]()
    plans = [exact_step(model, f"{share}%").prepare(*batch) for share in range(30, 101, 5)]
    assert all(a.seconds >= b.seconds for a, b in pairwise(plans))
    assert all(0 <= p.least_recompute_seconds <= p.recompute_seconds for p in plans)
    assert plans[0].least_recompute_seconds > 0.3 * plans[0].recompute_seconds


@pytest.mark.slow
def test_the_frontier_spans_all_budgets():
    model, batch = Sandwich(), [features(4096)]
    points = lowtide.train_step(model).frontier(*batch)
    assert all(a.peak_bytes < b.peak_bytes and a.seconds > b.seconds for a, b in pairwise(points))
    assert points[0].peak_bytes <= lowtide.train_step(model, "min").prepare(*batch).peak_bytes
    middle = exact_step(model, "auto").frontier(*batch)[-10]
    assert exact_step(model, middle.peak_bytes).prepare(*batch).seconds == middle.seconds
