"""Triton kernels: a model's own, and those of fused regions. The mock interprets them."""

import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from oracle import Sandwich, assert_like_eager, energy, features, mlp, whole_step
from own_kernels import RMSNorm, ScaleInPlace, normalise, scale
from pipelined import Language, tokens
from torch import nn

import lowtide
from benchmarks.meter import device_peaks
from lowtide.record.tape.writer import Writer

MIDDLES = {
    "a norm": lambda m, h: RMSNorm.apply(h, m.gain),
    "a norm of a view": lambda m, h: RMSNorm.apply(h.repeat(1, 2)[:, 8:24], m.gain),
    "a tuned kernel in place": lambda m, h: ScaleInPlace.apply(h * 3),
    "a write to what another op saved": lambda m, h: ScaleInPlace.apply(h.tanh()),
    "a value read from a kernel": lambda m, h: h * RMSNorm.apply(h, m.gain).max().item(),
}


def with_gain(middle):
    return Sandwich(middle, gain=nn.Parameter(torch.rand(16))).cuda()


@pytest.mark.parametrize("name", MIDDLES)
def test_a_model_with_its_own_kernels_trains_as_in_eager(name):
    def batch():
        return [features(20).cuda()]

    assert_like_eager(lambda: with_gain(MIDDLES[name]), batch, tolerance=1e-4, steps=2, fuse=False)


@pytest.mark.parametrize("name", ["a norm", "a norm of a view", "a tuned kernel in place"])
def test_launches_stay_on_a_tape_at_new_sizes(name):
    rows = iter([20, 20, 9, 33, 8] * 2)
    batch = lambda: [features(next(rows)).cuda()]  # noqa: E731
    assert_like_eager(
        lambda: with_gain(MIDDLES[name]), batch, [whole_step], 1e-4, steps=5, fuse=False
    )
    step = lowtide.train_step(with_gain(MIDDLES[name]), fuse=False)
    step(features(20).cuda())
    with mock.patch.object(Writer, "begin", side_effect=AssertionError):
        step(features(12).cuda())


def test_a_launch_writes_just_what_the_kernel_stores_to_and_keeps_to_the_budget():
    model, x = with_gain(MIDDLES["a norm"]), features(8).cuda()
    (launch,) = [op for op in lowtide.capture(model, x).ops if "normalise" in op.operator.name]
    assert launch.operator.writes == launch.operator.shape_only == ("y", "scales")
    step = lowtide.train_step(model, "min", fuse=False)
    assert device_peaks(lambda: step(x))[0] <= step.plan.peak_bytes


@pytest.mark.parametrize(
    ("launch", "reason"),
    [
        (lambda h: scale[(1,)](triton.reinterpret(h, tl.int32), h, 8, 2), "source holds a tensor"),
        (lambda h: normalise[(1,)](h, h[2], h[:2], h[1], 16, 16), "y and scales overlap"),
        (lambda h: normalise[(1,)](h, h[2], h[:2, :8], h[:2, 7], 8, 8), "y and scales overlap"),
    ],
)
def test_what_cannot_be_recorded_is_refused_by_name(launch, reason):
    with pytest.raises(lowtide.CaptureError, match=rf"Triton kernel.*{reason}.*triton.py:\d+"):
        lowtide.train_step(with_gain(lambda m, h: launch(h.detach())))(features().cuda())


def test_fused_regions_give_eager_s_results(device):
    assert_like_eager(
        lambda: Language(1, 16, dropout=0.2).cuda(),
        lambda: [each.cuda() for each in tokens(4, 8)],
        forms=[whole_step],
        tolerance=1e-4,
        steps=1,
        fuse=True,
    )


@pytest.mark.parametrize("norm", [nn.RMSNorm, nn.BatchNorm1d])
def test_regions_compute_a_norm_s_result_from_its_statistics(norm):
    def build():
        model = Sandwich(lambda m, h: F.silu(m.norm(h.view(8, 16, 16))), norm=norm(16))
        model.lower, model.upper = nn.Linear(16, 16), nn.Identity()
        return model.cuda()

    batch = [features(128).cuda()]
    assert_like_eager(build, lambda: batch, [whole_step], 1e-4, steps=1, fuse=True)
    assert re.search(
        "fused_.*mul_.*silu", lowtide.train_step(build(), fuse=True).prepare(*batch).code
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_fused_region_rounds_to_bf16_as_eager_does(dtype):
    x = torch.randn(256, 96, device="cuda", requires_grad=True)

    def loss(x):
        return (x.to(dtype) * x.bfloat16()).square().sum()

    step = lowtide.train_step(loss, fuse=True)
    step(x)
    assert "fused_" in step.plan.code
    torch.testing.assert_close(x.grad, *torch.autograd.grad(loss(x), x))


def test_a_fused_step_keeps_to_its_plan():
    model, x = mlp(1).cuda(), features(64).cuda()
    step = lowtide.train_step(model, "min", loss=energy, fuse=True)
    step.prepare(x)  # Without a budget, measuring may take more than the step.
    assert device_peaks(lambda: step(x))[0] <= step.plan.peak_bytes
    assert "fused_" in step.plan.code


def test_a_gradient_from_autograd_may_start_at_any_address():
    class Gated(nn.Linear):
        def forward(self, x):
            return (super().forward(x).tanh() * x.sigmoid()).flatten()

    model, x, gradients = Gated(16, 16).cuda(), features().cuda(), []
    for forward in (model.forward, lowtide.compile(model.forward, fuse=True)):
        model.zero_grad()
        energy(torch.cat([x.new_zeros(1), forward(x)])).backward()
        gradients.append(model.weight.grad)
    torch.testing.assert_close(*gradients)
