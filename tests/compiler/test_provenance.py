"""A family predicts a number from where it came, and never from a value that it once equalled."""

import logging

import pytest
import torch
from oracle import assert_like_eager, energy, features, mlp, whole_step
from torch import nn

import lowtide
from conformance import served
from lowtide.backends.cpu import CpuBackend
from lowtide.compiler.ranking import Ranking
from lowtide.ir.assumptions import decided
from lowtide.ir.metering import peak_of
from lowtide.passes.rewrite import rewrite
from lowtide.split import Split


def in_turn(batches, runs=2):
    return iter(batches * runs).__next__


def scale_of(op):
    return 1 / (op.operands[0].type.numel + 1)


@pytest.mark.parametrize("is_declared", [False, True])
def test_a_number_that_a_pass_computes_needs_an_origin(is_declared, monkeypatch, caplog):
    def scale_sums(program):
        def scaled(builder, op):
            if op.operator.name != "aten.sum":
                return None
            scale = decided(scale_of, op) if is_declared else scale_of(op)
            return [builder.call("aten.mul.Tensor", builder.call("aten.sum", *op.operands), scale)]

        return rewrite(program, scaled)

    monkeypatch.setattr(CpuBackend, "exact_passes", (scale_sums,))
    caplog.set_level(logging.DEBUG, "lowtide")
    weight = nn.Parameter(torch.ones(()))
    step = lowtide.train_step(lambda x, scale: (weight * x).sum() * scale, "1GiB", fuse=False)
    for n, scale in [(4, 1 / 5), (6, 1 / 7), (9, 1 / 10), (7, 0.5)]:  # Equal, until the last.
        assert step(torch.ones(n), scale).item() == pytest.approx(n / (n + 1) * scale)
    assert ("the pass scale_sums computes other=" in caplog.text) != is_declared


@pytest.mark.parametrize("split", [Split(4), Split(1, 32 << 10)], ids=str)
def test_a_mean_s_weight_is_not_a_scalar_that_equalled_it(split, monkeypatch):
    class Model(nn.Linear):
        def forward(self, x, labelled):
            h = super().forward(x).tanh()
            return energy(h) + h[:, 0].sum() * (1 / labelled) + h.sum() * (0.25 / len(x))

    monkeypatch.setattr(Ranking, "lowest", split)
    sizes = [(64, 64), (72, 72), (68, 68), (76, 76), (72, 4), (60, 13)]
    batches = [(features(rows), labelled) for rows, labelled in sizes]
    with served.compared() as counts:
        assert_like_eager(lambda: Model(16, 512), in_turn(batches), [whole_step], 1e-4, steps=6)
    assert counts[served.SAME]


def test_a_window_s_offset_follows_the_image_and_not_the_batch(interpreted):
    class Model(nn.Conv2d):
        def forward(self, x):
            return energy(super().forward(x))

    sizes = [(6, 4), (2, 14), (4, 14), (3, 8), (5, 6)]
    batches = [(torch.randn(samples, 128, side, side),) for samples, side in sizes]
    with served.compared():
        build, options = lambda: Model(128, 128, 2, 2), {"fuse": True, "memory": "1GiB"}
        assert_like_eager(build, in_turn(batches), [whole_step], 1e-4, steps=5, **options)


def test_a_product_s_workspace_counts_once_its_rows_overlap():
    model, signal, budget = nn.Linear(128, 2), torch.randn(40_000), 100_000
    step = lowtide.train_step(lambda hop: energy(model(signal.unfold(0, 128, hop))), budget)
    for hop in (256, 192, 160, 100, 32):
        model.zero_grad()
        try:
            assert peak_of(lambda: step(hop), signal.device) <= budget  # noqa: B023
        except lowtide.BudgetError:
            assert hop < 128


def test_the_oracle_notices_a_family_that_serves_another_program(monkeypatch):
    step = lowtide.train_step(mlp(), "1GiB", loss=energy, fuse=False)
    step(features(20)), step(features(24))

    def halve(program):
        def halved(builder, op):
            if op.operator.name == "aten.sub.Tensor":
                return builder.append(op.operator, {**op.args, "other": 0.25}).defined

        return rewrite(program, halved)

    monkeypatch.setattr(CpuBackend, "exact_passes", (halve,))
    with served.compared(), pytest.raises(served.Mismatch):
        step(features(28))
