"""What cannot be done is refused by name, and no failure loses anything."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracle import FORMS, Sandwich, features, state_of
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import _get_current_dispatch_mode

import lowtide
from lowtide.ir import operator
from lowtide.runtime.execution import Execution


def throw(error):
    def fault(h):
        raise error

    return fault


FAULTS = {
    ZeroDivisionError: throw(ZeroDivisionError()),
    KeyboardInterrupt: throw(KeyboardInterrupt()),
    lowtide.KernelError: lambda h: h[torch.full((32,), 99)],
    lowtide.CaptureError: lambda h: h.data_ptr(),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("error", FAULTS)
def test_a_failed_step_leaves_nothing_behind_and_the_next_works(form, error):
    def middle(model, h):
        model.hidden = h = model.noise(h)
        model.seen.append(h)
        return model.fault(h)

    noise = nn.Sequential(nn.BatchNorm1d(16), nn.Dropout())
    model, x = Sandwich(middle, noise=noise, seen=[], fault=FAULTS[error]), features()
    step, before, generator = form(model), state_of(model), torch.get_rng_state()
    with pytest.raises(error):
        step(x)
    assert_close(state_of(model), before)
    assert not hasattr(model, "hidden") and not model.seen
    assert torch.equal(torch.get_rng_state(), generator)
    assert gc.isenabled() and torch.is_grad_enabled() and _get_current_dispatch_mode() is None
    assert not torch._C._len_torch_function_stack()

    model.fault = torch.sin
    loss = step(x)
    torch.set_rng_state(generator)
    assert_close(loss, model(x))


def through_numpy(model, h):
    h.detach().numpy()[0] = 0
    return h


def hook_on_a_node(model, h):
    h.grad_fn.register_hook(lambda into, out: into)
    return h


@pytest.mark.parametrize(
    ("middle", "name"),
    [
        (lambda m, h: h.data_ptr(), r"data_ptr\(\)"),
        (lambda m, h: h.sum().backward(), r"backward\(\) inside the step"),
        (lambda m, h: h.to_sparse(), "aten._to_sparse"),
        (through_numpy, "changed through a NumPy array"),
        (hook_on_a_node, "hook on the autograd node"),
    ],
)
def test_a_refusal_names_the_cause_and_the_users_line(middle, name):
    with pytest.raises(lowtide.CaptureError, match=rf"{name}.* at .*(test_failure|oracle).py:\d+"):
        lowtide.train_step(Sandwich(middle))(features())


def test_a_second_backward_is_refused():
    loss = lowtide.compile(Sandwich())(features())
    loss.backward(retain_graph=True)
    with pytest.raises(lowtide.LowtideError, match=r"second backward.*test_failure.py:\d+"):
        loss.backward()


def test_a_weight_changed_before_the_backward_is_refused():
    model = Sandwich()
    loss = lowtide.compile(model, "min")(features())
    with torch.no_grad():
        model.upper[0][1].weight.add_(1)
    with pytest.raises(lowtide.LowtideError, match="modified in place"):
        loss.backward()


def test_two_threads_with_a_model_each():
    jobs = [(Sandwich(), features(rows)) for rows in (32, 48)]

    def train(model, x):
        step = lowtide.train_step(model, "min")
        for _ in range(20):
            model.zero_grad()
            step(x)
        return [p.grad for p in model.parameters()]

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(train, *zip(*jobs)))
    for (model, x), gradients in zip(jobs, results):
        assert_close(gradients, list(torch.autograd.grad(model(x), list(model.parameters()))))
    assert gc.isenabled()


def test_a_draw_by_another_thread_repeats_none_of_the_steps():
    weight, theirs = torch.ones((), requires_grad=True), []

    def model():
        ours = torch.rand(64, dtype=torch.float64)
        with ThreadPoolExecutor(1) as pool:
            theirs.extend(pool.submit(torch.rand, 64, dtype=torch.float64).result().tolist())
        return weight * 1, torch.cat([ours, torch.rand_like(ours)])

    _, ours = lowtide.train_step(model, loss=lambda output: output)()
    assert len({*ours.tolist(), *theirs}) == 192


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_a_step_does_not_hold_on_to_its_batch(form, static):
    step = form(Sandwich(lambda m, h: torch.dropout(h, 0.5, True) * h.max().item()), static=static)
    gc.disable()
    try:
        for _ in range(2):
            x = features()
            step(x)
            reference = weakref.ref(x)
            del x
            assert reference() is None
    finally:
        gc.enable()


def test_prepare_takes_back_a_hook_that_the_forward_installed_once():
    def install(self, h):
        if not hasattr(self, "is_hooked"):
            self.is_hooked = self.upper.register_forward_hook(lambda m, args, out: 2 * out)
        return h

    model, x = Sandwich(install), features()
    step = lowtide.train_step(model)
    step.prepare(x)
    torch.testing.assert_close(step(x), model(x).detach())
    assert len(model.upper._forward_hooks) == 1


@pytest.mark.parametrize("what", ["step", "static step", "prepare", "function"])
def test_a_loader_s_draws_never_come_again(what):
    """The loader draws at each point of a step at which Python runs."""

    def load(*_):
        seen.extend(pool.submit(torch.randint, 2**62, (700,)).result().tolist())

    class Loading(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return load() or x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return load() or gradient

    def middle(model, h):
        if what == "function":
            return Loading.apply(h)
        around_the_draw = (lambda: None) if what == "static step" else load
        around_the_draw()
        noise = torch.rand(1)
        around_the_draw()
        return h * noise

    model, seen = Sandwich(middle), []
    step = lowtide.train_step(model, static=what == "static step")
    with ThreadPoolExecutor(1) as pool, pytest.MonkeyPatch.context() as patch:
        forward = Execution.forward
        patch.setattr(Execution, "forward", lambda self: load() or forward(self))
        for _ in range(4):
            (step.prepare if what == "prepare" else step)(torch.ones(32, 16))
            load()
    assert len(set(seen)) == len(seen)


def test_a_draw_without_a_generator_argument_leaves_the_global_generator_alone():
    for name in ("rand", "randn", "randn_like", "randint.low", "randperm", "bernoulli_.float"):
        assert operator(f"aten.{name}").seeded_kernel
