"""A step follows what other code puts in the place of PyTorch's functions and kernels."""

from contextlib import ExitStack
from itertools import cycle
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from oracle import FORMS, WIDTH, Sandwich, assert_like_eager, features, whole_step
from torch import nn

import lowtide

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*[Oo]verriding a previously registered")


def assert_follows(change, middle, **options):
    """`change(stack)` is in force in the fourth and fifth of six steps, by when there is a tape."""

    def before_step(model, number):
        stack.close()
        if number in (3, 4):
            change(stack)

    def build():
        return Sandwich(middle, attention=nn.MultiheadAttention(WIDTH, 2))

    with ExitStack() as stack:
        options = {"memory": "1GiB", "forms": [whole_step]} | options
        assert_like_eager(build, steps=6, before_step=before_step, tolerance=1e-4, **options)


def attends(m, h):
    return m.attention(h, h, h, need_weights=False)[0]


CALLERS = {
    "inside attention": (F, "scaled_dot_product_attention", attends),
    "two calls down": (F, "linear", attends),
    "a compiled function": (torch, "relu", lambda m, h: F.relu(h)),
    "a binding": (torch._C._nn, "leaky_relu", lambda m, h: F.leaky_relu(h)),
    "a method": (torch.Tensor, "softmax", lambda m, h: F.softmax(h, 1)),
    "an operator": (torch.Tensor, "__truediv__", lambda m, h: F.normalize(h)),
    "the function itself": (F, "softmax", lambda m, h: F.softmax(h, 1)),
    "the method itself": (torch.Tensor, "softmax", lambda m, h: h.softmax(1)),
    "a method in Python": (torch.Tensor, "split", lambda m, h: h.split(len(h))[0]),
}


@pytest.mark.parametrize("name", CALLERS)
def test_a_wrapper_runs_once_for_each_call_while_it_is_in_place(name):
    owner, attribute, middle = CALLERS[name]
    original, scales = getattr(owner, attribute), {}

    def change(stack):
        scales["now"] = 5 - scales.get("now", 2)  # The same wrapper does something else next.
        stack.enter_context(patch.object(owner, attribute, wrapper))

    def wrapper(x, *args, **kwargs):
        return original(scales["now"] * x, *args, **kwargs)

    assert_follows(change, middle)


def override(key, name, kernel):
    def change(stack):
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        library.impl(name, kernel, key)

    return change


@pytest.mark.parametrize("options", [{}, {"fuse": True}, {"static": True}], ids=str)
@pytest.mark.parametrize("key", ["CPU", "AutogradCPU"])
def test_an_overridden_op_runs_its_new_kernel(key, options, interpreted):
    scales = cycle([1, 2])

    def change(stack):
        override(key, "sinh", lambda x, scale=next(scales): x - scale * x.mean(0))(stack)  # noqa: B008

    assert_follows(change, lambda m, h: (h / 4).sinh() * 2, forms=FORMS, **options)


def test_the_plan_says_that_an_overridden_op_is_left_whole():
    with ExitStack() as stack:
        override("CPU", "sinh", lambda x: x * 2)(stack)
        plan = lowtide.train_step(Sandwich(lambda m, h: h.sinh())).prepare(features())
    assert "savings that are off:\n  aten.sinh is not split or fused" in str(plan)


@pytest.mark.parametrize("by_method", [False, True])
def test_requires_grad_may_be_assigned_otherwise_on_a_tape(by_method):
    def middle(model, h):
        model.kept = kept = h.detach() * 2
        if by_method:
            kept.requires_grad_(model.flag)
        else:
            kept.requires_grad = model.flag
        return h + kept

    assert_like_eager(
        lambda: Sandwich(middle),
        steps=6,
        before_step=lambda model, number: setattr(model, "flag", number in (3, 4)),
        observe=lambda model: model.kept.grad,
        memory="1GiB",
    )


def test_a_function_s_forward_may_be_a_class_method_that_others_inherit():
    class Doubles(torch.autograd.Function):
        factor = 2

        @classmethod
        def forward(cls, ctx, x):
            return cls.factor * x

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    triples = type("Triples", (Doubles,), {"factor": 3})
    assert_like_eager(lambda: Sandwich(lambda m, h: Doubles.apply(h) + triples.apply(h)), steps=1)
