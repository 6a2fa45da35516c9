from functools import partial

import pytest
import torch
import torch.nn.functional as F
from oracle import FORMS, Sandwich, assert_like_eager, eager, energy, features, mlp
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import lowtide


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, limit):
        ctx.save_for_backward(x)
        ctx.limit = limit
        return (4 * x).round() / 4

    @staticmethod
    def backward(ctx, grad):
        return grad * (ctx.saved_tensors[0].abs() < ctx.limit), None


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: -grad)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    backward = staticmethod(lambda ctx, grad: 3 * grad)


class TwoResults(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.sign = x.sign()
        ctx.mark_non_differentiable(best := x.argmax(1))
        return x.abs(), x.exp(), best

    backward = staticmethod(lambda ctx, a, b, _: a * ctx.sign + b)


class NoisyGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x + 1)
    backward = staticmethod(lambda ctx, grad: grad + 0.01 * torch.randn_like(grad))


def hooked(model, h):
    h.register_hook(lambda grad: grad / (grad.norm() + 1))
    return h


def without_gradient(model, h):
    with torch.no_grad():
        target = model.upper(h)
    return h * target + h.detach().sin()


def penalised(model, h):
    (slope,) = torch.autograd.grad(model.upper(h).tanh().sum(), h, create_graph=True)
    return h + slope.square()


def in_complex(model, h):
    z = torch.fft.rfft(h)
    return torch.fft.irfft(z.conj() * z * (0.1 + 0.2j) + z)


MIDDLES = {
    "saved tensors": lambda m, h: StraightThrough.apply(h, 0.5),
    "a view from a Function": lambda m, h: Reverse.apply(h),
    "a dirty input": lambda m, h: Doubled.apply(h) + h,
    "an unused result": lambda m, h: TwoResults.apply(h)[0],
    "draws in a backward": lambda m, h: NoisyGradient.apply(F.dropout(h)),
    "a tensor hook": hooked,
    "no_grad and detach": without_gradient,
    "create_graph": penalised,
    "complex": in_complex,
    "checkpoint": lambda m, h: checkpoint(m.extra, h, use_reentrant=False),
    "reentrant checkpoint": lambda m, h: checkpoint(m.extra, h, use_reentrant=True),
    "vmap": lambda m, h: torch.vmap(torch.dot, (0, None))(h, h[0])[:, None] + h,
}


@pytest.mark.parametrize("name", MIDDLES)
def test_in_the_forward(name):
    assert_like_eager(lambda: Sandwich(MIDDLES[name], extra=mlp(dropout=0.3)))


def test_module_and_parameter_hooks():
    def build():
        model = Sandwich()
        model.upper.register_full_backward_hook(lambda module, into, out: (into[0] * 2,))
        model.lower[1].register_full_backward_pre_hook(lambda module, out: (out[0] + 0.01,))
        model.lower[0][1].weight.register_hook(lambda grad: grad.sign())
        model.upper[0][1].bias.register_post_accumulate_grad_hook(
            lambda p: setattr(p, "grad", 3 * p.grad)
        )
        return model

    assert_like_eager(build)


def test_inputs_that_need_gradients():
    assert_like_eager(Sandwich, lambda: (features().requires_grad_(),))


@pytest.mark.parametrize("form", FORMS)
def test_a_gradient_flows_on_into_the_callers_graph(form):
    model, before, x = Sandwich(), nn.Linear(16, 16), features()
    expected = torch.autograd.grad(model(before(x)), before.weight)
    form(model)(before(x))
    assert_close((before.weight.grad,), expected)


@pytest.mark.parametrize("table", [nn.Embedding, nn.EmbeddingBag])
def test_sparse_gradients(table):
    def build():
        return Sandwich(
            lambda m, h: h + m.table(torch.randint(9, (32, 2))).view(32, -1, 16).sum(1),
            table=table(9, 16, sparse=True),
        )

    assert_like_eager(build)


def test_recurrent_layers():
    def build():
        layers = {"lstm": nn.LSTM(16, 16, batch_first=True), "gru": nn.GRU(16, 16)}
        return Sandwich(lambda m, h: m.gru(m.lstm(h.view(4, 8, 16))[0])[0], **layers)

    assert_like_eager(build)


def test_two_forwards_before_one_backward():
    model, x, y = Sandwich(lambda m, h: F.dropout(h)), features(), features()

    def gradients(module):
        torch.manual_seed(1)
        return torch.autograd.grad(module(x) * module(y), list(model.parameters()))

    assert_close(gradients(lowtide.compile(model, "min")), gradients(model))


def test_the_caller_may_use_other_outputs_than_last_time():
    net, x = mlp(dropout=0.2), features()

    def model(x):
        hidden = net(x)
        return energy(hidden), hidden

    lean = lowtide.compile(model, "min")
    for use in (lambda a, b: a, lambda a, b: b.sum(), lambda a, b: a + b.mul_(2).mean()):
        results = []
        for module in (model, lean):
            torch.manual_seed(1)
            results.append(torch.autograd.grad(use(*module(x)), list(net.parameters())))
        assert_close(*results)


def with_inner_outputs():
    lower, upper = nn.Linear(16, 16), nn.Linear(16, 16)

    def model(x):
        hidden = lower(x)
        aside = x @ upper.weight
        logits = upper(hidden.tanh())
        return energy(logits), logits, hidden, aside

    return model, [*lower.parameters(), *upper.parameters()]


@pytest.mark.parametrize("with_weights", [False, True])
@pytest.mark.parametrize("is_used_outside", [False, True])
def test_no_part_of_an_outputs_gradient_passes_for_the_whole(with_weights, is_used_outside):
    model, weights = with_inner_outputs()
    loss, _, hidden, _ = lowtide.compile(model, "min")(features())
    total = loss + hidden.sum() + energy(hidden) if is_used_outside else loss
    gradient = torch.autograd.grad(total, [hidden, *weights * with_weights], allow_unused=True)[0]
    for use in (torch.sum, torch.isnan, repr, lambda g: g + 1):
        with pytest.raises(lowtide.LowtideError, match="an output that the model also used"):
            use(gradient)


@pytest.mark.parametrize("detects_anomalies", [False, True])
def test_gradients_that_no_inner_use_adds_to_are_given(detects_anomalies):
    (model, weights), x = with_inner_outputs(), features()

    def gradients(module):
        loss, logits, hidden, aside = module(x)
        outside = energy(logits) + hidden.sum() + energy(hidden) + energy(aside)
        with torch.autograd.set_detect_anomaly(detects_anomalies):
            return [
                *torch.autograd.grad(loss + outside, aside, retain_graph=True),
                *torch.autograd.grad(outside, logits, retain_graph=True),
                *torch.autograd.grad(loss + outside, weights),
            ]

    assert_close(gradients(lowtide.compile(model, "min")), gradients(model))


@pytest.mark.parametrize("late", [torch.Tensor.retain_grad, lambda t: t.register_hook(print)])
@pytest.mark.parametrize("watched", [0, 1], ids=["base", "view"])
def test_a_late_hook_on_a_tensor_that_the_model_used_is_refused(late, watched):
    net = mlp()

    def model(x):
        hidden = net(x)
        flat = hidden.view(-1)
        return energy(flat), hidden, flat

    loss, *outputs = lowtide.compile(model, "min")(features())
    late(outputs[watched])
    with pytest.raises(lowtide.LowtideError, match="added after the call"):
        loss.backward()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "then",
    [lambda h: None, lambda h: h.mul_(3), lambda h: h.register_hook(lambda g: 2 * g)],
    ids=["nothing", "written", "hooked"],
)
def test_retain_grad_in_the_forward(form, then):
    def middle(model, h):
        model.kept = h = h * 2
        h.retain_grad()
        assert h.retains_grad
        then(h)
        return h.tanh()

    def retained(wrap):
        torch.manual_seed(0)
        model = Sandwich(middle)
        step = wrap(model)
        gradients = []
        for _ in range(3):
            step(features())
            gradients.append(model.kept.grad)
        return gradients

    assert_close(retained(form), retained(eager))


def test_retain_grad_under_a_gradient_in_the_forward_is_refused():
    def middle(model, h):
        h.retain_grad()
        return h + torch.autograd.grad(h.tanh().sum(), h, create_graph=True)[0]

    with pytest.raises(lowtide.LowtideError, match="retain_grad"):
        lowtide.train_step(Sandwich(middle), "min")(features())


def test_autocast():
    context = partial(torch.autocast, "cpu", torch.bfloat16)
    build = partial(Sandwich, lambda m, h: m.lower(h))
    assert_like_eager(build, context=context, exact=True, tolerance=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_dtypes_are_bit_equal(dtype):
    build, batch = lambda: Sandwich().to(dtype), lambda: (features().to(dtype),)
    assert_like_eager(build, batch, exact=True, tolerance=0)


def test_grad_scaler():
    x = features()

    def trained(lean):
        torch.manual_seed(0)
        model, scaler = Sandwich(), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if lean:
            step = lowtide.train_step(model, "min")
            step.loss_scale = scaler.scale(torch.ones(()))
            step(x)
        else:
            eager(lambda x: scaler.scale(model(x)))(x)
        scaler.step(optimizer)
        return list(model.parameters())

    assert_close(trained(lean=True), trained(lean=False))
