"""A backward that reads its gradient runs in the step, and sees what it would in eager."""

import pytest
import torch
from oracle import WIDTH, Sandwich, assert_like_eager, features
from torch.autograd import Function

import lowtide


def reading(forward, backward):
    def checking(ctx, gradient):
        assert not gradient.isnan().any()
        return backward(ctx, gradient)

    members = {"forward": staticmethod(forward), "backward": staticmethod(checking)}
    return type("Reading", (Function,), members).apply


def test_draws_come_in_eager_s_order():
    noisy = reading(lambda ctx, x: x.sin(), lambda ctx, g: g * torch.rand_like(g))

    def middle(model, h):
        first, second = noisy(h), noisy(2 * h)
        return second * 1 + first * 1

    assert_like_eager(lambda: Sandwich(middle))


def test_saved_tensors_keep_their_strides_and_share_memory():
    def forward(ctx, x):
        slope = x.cos()
        ctx.save_for_backward(slope.t(), slope[1:])
        ctx.column = slope[:, 0]
        return x.sin()

    def backward(ctx, gradient):
        transposed, rows = ctx.saved_tensors
        rows.mul_(3)
        ctx.column.add_(1)
        return gradient * transposed.t().view(-1).view_as(gradient)

    apply = reading(forward, backward)
    assert_like_eager(lambda: Sandwich(lambda model, h: apply(h)))


@pytest.mark.parametrize(
    ("backward", "reason"),
    [
        (lambda ctx, g: g * ctx.model.scale.mul_(2), "a write to a buffer"),
        (lambda ctx, g: None, "gives None"),
        (lambda ctx, g: g.to_sparse(), "gives a sparse one"),
    ],
)
def test_what_the_plan_cannot_hold_is_refused(backward, reason):
    def forward(ctx, x):
        ctx.model = model
        return x.sin()

    apply = reading(forward, backward)
    model = Sandwich(lambda model, h: apply(h * model.scale))
    model.register_buffer("scale", torch.ones(WIDTH))
    with pytest.raises(lowtide.CaptureError, match=reason):
        lowtide.train_step(model)(features())


@pytest.mark.parametrize("is_taped", [True, False])
def test_a_backward_that_counts_before_it_reads_is_refused_and_undone(is_taped):
    class Counting(Function):
        @staticmethod
        def forward(ctx, x):
            return x.sin()

        @staticmethod
        def backward(ctx, gradient):
            model.count += 1
            return gradient * model.count if gradient.abs().max() > 0 else gradient

    def middle(model, h):
        return Counting.apply(h if is_taped else (h + 1).t_().t())

    model = Sandwich(middle)
    model.count = 0
    with pytest.raises(lowtide.CaptureError, match=r"Counting, which assigns.*backwards.py:\d+"):
        lowtide.train_step(model)(features())
    assert model.count == 0
