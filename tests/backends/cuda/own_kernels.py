"""Triton kernels as libraries launch them: from inside a `Function`, on raw pointers."""

import torch
import triton
import triton.language as tl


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
