"""Triton kernels: a model's own, and those of fused regions. The mock interprets them."""

import pytest
import torch
import triton
import triton.language as tl
from oracle import Sandwich, assert_like_eager, energy, features, mlp, whole_step
from pipelined import Language, tokens
from torch import nn

import lowtide
from benchmarks.meter import device_peaks


@triton.jit
def normalise(x, weight, y, scales, stride, WIDTH: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, WIDTH)
    values = tl.load(x + row * stride + columns)
    scale = 1 / tl.sqrt(tl.sum(values * values) / WIDTH + 1e-6)
    tl.store(scales + row, scale)
    tl.store(y + row * WIDTH + columns, values * scale * tl.load(weight + columns))


@triton.jit
def normalise_backward(grad, x, weight, scales, of_weight, stride, WIDTH: tl.constexpr):
    """It writes the input's gradient over `grad`, and adds into the weight's."""
    row, columns = tl.program_id(0), tl.arange(0, WIDTH)
    scale, given = tl.load(scales + row), tl.load(grad + row * WIDTH + columns)
    normal, inner = tl.load(x + row * stride + columns) * scale, given * tl.load(weight + columns)
    tl.atomic_add(of_weight + columns, given * normal)
    tl.store(
        grad + row * WIDTH + columns, scale * (inner - normal * tl.sum(inner * normal) / WIDTH)
    )


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        y, scales = x.new_empty(x.shape), x.new_empty(len(x))
        normalise[(len(x),)](x, weight, y, scales, x.stride(0), WIDTH=x.shape[1], num_warps=2)
        ctx.save_for_backward(x, scales)
        ctx.weight = weight
        return y

    @staticmethod
    def backward(ctx, grad):
        (x, scales), grad, of_weight = ctx.saved_tensors, grad.clone(), torch.zeros_like(ctx.weight)
        normalise_backward[(len(x),)](
            grad, x, ctx.weight, scales, of_weight, x.stride(0), x.shape[1]
        )
        return grad, of_weight


@triton.heuristics({"IS_EVEN": lambda args: args["count"] % args["BLOCK"] == 0})
@triton.jit
def _scale(source, target, count, factor, BLOCK: tl.constexpr, IS_EVEN: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if IS_EVEN:
        tl.store(target + at, tl.load(source + at) * factor)
    else:
        tl.store(target + at, tl.load(source + at, at < count) * factor, at < count)


scale = triton.autotune(
    [triton.Config({"BLOCK": size}) for size in (512, 128)],
    key=["count"],
    do_bench=lambda run, quantiles: [-next(TIMES)] * 3,  # The last is the fastest, and none is run.
)(_scale)
TIMES = iter(range(10**6))


class ScaleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        count = x.numel()
        scale[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](x, x, count, 0.5)
        return x.view_as(x).clone()

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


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
        (lambda h: normalise[(1,)](h, h[2], h[:2], h[1], 16, 16), "y and scales, that overlap"),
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


def test_a_fused_step_keeps_to_its_plan():
    model, x = mlp(1).cuda(), features(64).cuda()
    step = lowtide.train_step(model, "min", loss=energy, fuse=True)
    assert device_peaks(lambda: step(x))[0] <= step.plan.peak_bytes
    assert "fused_" in step.plan.code
