"""Hooks on saved tensors, and generators' states, act as in eager or are refused by name."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from oracle import FORMS, Sandwich, assert_like_eager, features
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks

import lowtide

LOSSLESS = {
    "on the CPU": save_on_cpu,
    "a copy": lambda: saved_tensors_hooks(lambda t: [t.detach().clone()], lambda kept: kept[0]),
    "flat": lambda: saved_tensors_hooks(
        lambda t: (t.flatten(), t.shape), lambda p: p[0].view(p[1])
    ),
    "wider": lambda: saved_tensors_hooks(lambda t: (t.double(), t.dtype), lambda p: p[0].to(p[1])),
}
LOSSY = {
    "narrower": lambda: saved_tensors_hooks(lambda t: t.bfloat16(), lambda t: t.float()),
    "rounded": lambda: saved_tensors_hooks(torch.round, lambda t: t),
    "by address": lambda: saved_tensors_hooks(lambda t: t.untyped_storage().data_ptr(), id),
    "when unpacked": lambda: saved_tensors_hooks(lambda t: t, lambda t: 2 * t),
}


def inside(hooks):
    def middle(model, h):
        with hooks():
            return h.sin() * h

    return lambda: Sandwich(middle)


@pytest.mark.parametrize("name", LOSSLESS)
def test_hooks_that_lose_nothing_change_nothing(name):
    assert_like_eager(Sandwich, context=LOSSLESS[name], memory="1GiB")
    assert_like_eager(inside(LOSSLESS[name]), memory="1GiB")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("name", LOSSY)
def test_others_are_refused_even_after_steps_without_them(name, static, form):
    contexts = iter([nullcontext] * 3 + [LOSSY[name]])
    step = form(Sandwich(), lambda: next(contexts)(), static=static, memory="1GiB")
    for _ in range(3):
        step(features())
    for refused in (step, form(inside(LOSSY[name])(), static=static)):
        with pytest.raises(lowtide.CaptureError, match="saved_tensors_hooks"):
            refused(features())


def test_a_hook_sees_what_eager_would_save_in_every_step():
    sizes = []

    def count(tensor):
        sizes.append(tensor.numel())
        return tensor

    def observe(model):
        seen, sizes[:] = sorted(sizes), []
        return seen

    hooks = lambda: saved_tensors_hooks(count, lambda t: t)  # noqa: E731
    assert_like_eager(Sandwich, context=hooks, observe=observe, steps=4, static=True)


def keeps_the_state(model, h):
    h = F.dropout(h)
    model.state = torch.get_rng_state()
    return F.dropout(h)


def computes_with_the_state(model, h):
    h = F.dropout(h)
    return h * (torch.get_rng_state().float().mean() / 100)


def draws_twice_alike(model, h):
    h, twin = F.dropout(h), torch.Generator()
    twin.set_state(torch.get_rng_state())
    return h + torch.randn(h.shape, generator=twin) * torch.randn(h.shape)


def copies_the_generator(model, h):
    h = F.dropout(h)
    return h + torch.randn(h.shape, generator=copy.deepcopy(torch.default_generator))


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize(
    "middle", [keeps_the_state, computes_with_the_state, draws_twice_alike, copies_the_generator]
)
def test_a_generator_s_state_after_a_draw_is_eager_s(middle, static):
    observe = lambda model: getattr(model, "state", None)  # noqa: E731
    options = {"observe": observe, "steps": 4, "static": static, "memory": "1GiB"}
    assert_like_eager(lambda: Sandwich(middle), **options)


def test_a_state_that_has_passed_through_an_op_is_refused():
    model = Sandwich(lambda m, h: torch.set_rng_state(torch.get_rng_state().clone()) or h)
    with pytest.raises(
        lowtide.CaptureError, match="a generator that is set to the result of an op"
    ):
        lowtide.train_step(model)(features())


@pytest.mark.parametrize("static", [False, True])
def test_a_generator_that_is_set_for_later_draws_as_in_eager(static):
    def middle(model, h):
        h = F.dropout(h)
        if model.hands_over:
            model.generator.set_state(torch.get_rng_state())
        return h

    assert_like_eager(
        lambda: Sandwich(middle, generator=torch.Generator()),
        before_step=lambda model, number: setattr(model, "hands_over", number > 1),
        observe=lambda model: torch.rand(2, generator=model.generator),
        steps=5,
        static=static,
    )
