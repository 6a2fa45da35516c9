"""Other people's kernels see only real data, draw what they draw in eager, and keep the budget."""

import itertools
import random

import pytest
import torch
from oracle import FORMS, Sandwich, assert_like_eager, features, mlp
from torch import nn

import lowtide
from benchmarks.meter import MIB, peak_bytes

_numbers = itertools.count()


def library_op(kernel, backward=lambda grad, output: grad, has_fake=True):
    name = f"lowtide_foreign::op{next(_numbers)}"
    op = torch.library.custom_op(name, kernel, mutates_args=(), schema="(Tensor x) -> Tensor")
    if has_fake:
        op.register_fake(torch.empty_like)
    op.register_autograd(
        lambda ctx, grad: backward(grad, *ctx.saved_tensors),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
    )
    return op


def masking(draw=torch.rand_like):
    return library_op(lambda x: x * (draw(x) < 0.5), lambda grad, output: grad * (output != 0))


class Stack(nn.Module):
    def __init__(self, op, dropout=0.0, depth=5):
        super().__init__()
        self.layers, self.op = mlp(depth, dropout=dropout), op

    def forward(self, x):
        for layer in self.layers:
            x = self.op(layer(x)).sin()
        return x.square().mean()


@pytest.mark.parametrize("memory", ["min", "70%", "auto"])
@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_an_op_that_draws_gives_eagers_numbers(memory, dropout):
    op = masking()
    assert_like_eager(lambda: Stack(op, dropout), lambda: (features(512),), memory=memory)


def test_an_op_that_draws_in_the_backward():
    noise = library_op(lambda x: x * torch.rand_like(x))
    op = library_op(torch.clone, lambda grad, output: noise(grad))
    assert_like_eager(lambda: Stack(op, 0.2, depth=3))


def test_an_op_that_takes_a_generator():
    library = torch.library.Library("lowtide_seeded", "DEF")
    library.define("noise(Tensor x, Generator? generator) -> Tensor")
    library.impl("noise", lambda x, generator: torch.rand(x.shape, generator=generator), "CPU")
    library.impl("noise", lambda x, generator: torch.empty_like(x), "Meta")

    def noisy(model, h):
        return h * torch.ops.lowtide_seeded.noise(h.detach(), model.generator)

    assert_like_eager(lambda: Sandwich(noisy, generator=torch.Generator().manual_seed(1)))


@pytest.mark.parametrize("source", ["a generator of its own", "Python"])
def test_an_op_that_cannot_be_repeated_runs_once_or_is_refused(source):
    own = torch.Generator()

    def draw(x):
        own.manual_seed(random.getrandbits(32)) if source == "Python" else None
        return torch.rand(x.shape, generator=own)

    op = masking(draw)
    assert_like_eager(lambda: Stack(op), memory="auto", before_step=lambda m, n: own.manual_seed(n))
    model = Stack(op)
    with pytest.raises(lowtide.CaptureError, match="gives other results when it runs again"):
        lowtide.train_step(model, "min")(features(512))
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("memory", ["min", "auto"])
def test_an_op_sees_only_what_it_sees_in_eager(form, memory):
    seen = []
    logged = library_op(lambda x: (seen.append(x.sum().item()), x.clone())[1])
    op = library_op(lambda x: logged(x), lambda grad, output: logged(grad))
    model, x = Stack(op, depth=3), features(512)
    model(x).backward()
    expected, seen[:] = torch.tensor(seen), []
    form(model, memory=memory)(x)
    firsts = torch.tensor([*dict.fromkeys(seen)])
    torch.testing.assert_close(firsts, expected, rtol=1e-3, atol=1e-4)


def test_an_op_without_a_fake_kernel_in_a_backward_is_not_run_on_zeros():
    seen = []
    unknown = library_op(lambda x: (seen.append(x), x.clone())[1], has_fake=False)
    op = library_op(torch.clone, lambda grad, output: unknown(grad))
    with pytest.raises(lowtide.CaptureError, match="register_fake"):
        lowtide.train_step(Stack(op))(features())
    assert not seen


def hungry(x):
    return x.repeat(24, 1, 1).mean(0)


@pytest.mark.parametrize("place", ["forward", "backward"])
def test_a_workspace_is_learned(place):
    """In the forward before the first step, and in the backward from that step."""
    inner = library_op(hungry)
    op = inner if place == "forward" else library_op(torch.clone, lambda grad, output: inner(grad))
    model, x, budget = Stack(op, depth=8), features(4096), 12 * MIB
    step = lowtide.train_step(model, budget, fuse=False)
    if place == "backward":
        step(x)
    step.prepare(x)
    assert (
        step.plan.recompute_seconds
        and peak_bytes(lambda: step(x)) <= step.plan.peak_bytes <= budget
    )


def unrepeatable(kind, own):
    name = f"lowtide_foreign::op{next(_numbers)}"
    if kind == "a mask":
        schema, kernel = "(Tensor x) -> Tensor", lambda x: torch.rand(x.shape, generator=own) < 0.5
        mask = torch.library.custom_op(name, kernel, mutates_args=(), schema=schema)
        mask.register_fake(lambda x: torch.empty_like(x, dtype=torch.bool))
        return lambda x: x * mask(x.detach())
    if kind == "a write":
        schema, kernel = "(Tensor(a!) x) -> ()", lambda x: (x.uniform_(generator=own), None)[1]
        fill = torch.library.custom_op(name, kernel, mutates_args=["x"], schema=schema)
        return lambda x: (fill(noise := torch.empty_like(x)), x * noise)[1]
    return library_op(lambda x: x * (1.0 if random.random() < 0.999 else -1.0))


@pytest.mark.parametrize("kind", ["a mask", "a write", "a rare coin"])
@pytest.mark.parametrize("is_marked", [False, True])
def test_no_kind_of_unrepeatable_op_is_recomputed(kind, is_marked, another_thread):
    op = unrepeatable(kind, torch.Generator())

    def marked(x):
        with lowtide.always_recompute():
            return op(x).sin()

    model = Stack(marked if is_marked else op)
    with pytest.raises(lowtide.CaptureError, match="gives other results when it runs again"):
        lowtide.train_step(model, "auto" if is_marked else "min")(features(512))


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("has_gradient", [False, True])
def test_an_op_that_draws_and_has_no_fake_kernel(static, has_gradient):
    noise = library_op(lambda x: x * torch.rand_like(x), has_fake=False)
    op = noise if has_gradient else lambda x: x * noise(x.detach())
    assert_like_eager(lambda: Stack(op, 0.2, depth=2), static=static)


def test_backwards_draw_in_the_order_of_their_calls():
    class Noisy(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad * torch.rand(grad.shape))

    def used_in_another_order(model, h):
        first, second, third = (Noisy.apply(h * scale) for scale in (1, 2, 3))
        return third.sin() * second.cos() + first

    assert_like_eager(lambda: Sandwich(used_in_another_order))
