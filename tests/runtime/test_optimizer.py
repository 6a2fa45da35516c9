from functools import partial

import pytest
import torch
from oracle import energy, features, mlp
from torch import nn, optim
from torch.testing import assert_close

import lowtide
from benchmarks.meter import peak_bytes
from lowtide.runtime import optimizer as prompt


class Squashed(optim.Optimizer):
    def __init__(self, groups, norm=None, counts=False):
        super().__init__(groups, {"lr": 0.01, "steps": 1})
        self.norm, self.counts = norm, counts

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["steps"] += self.counts
            if self.norm:
                nn.utils.clip_grad_norm_(group["params"], self.norm)
            for p in (p for p in group["params"] if p.grad is not None):
                p -= group["lr"] / group["steps"] * p.grad.tanh()


OPTIMIZERS = [
    Squashed,
    *(partial(kind, lr=0.01) for kind in prompt._ELEMENTWISE),
    partial(optim.SGD, lr=0.01, momentum=0.9, dampening=0.5, weight_decay=0.1),
    partial(optim.AdamW, amsgrad=True, foreach=True),
    partial(optim.AdamW, fused=True),
    optim.Adafactor,
]


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.unused = mlp(4, dropout=0.1), nn.Linear(2, 2)

    def forward(self, x):
        return energy(self.body[0](self.body(x)))


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_the_weights_are_those_of_stepping_afterwards(monkeypatch, make):
    monkeypatch.setattr(prompt, "piece_bytes", lambda device: 400)

    def trained(inside):
        torch.manual_seed(0)
        model = Shared()
        groups = [{"params": model.body[1:].parameters()}, {"params": model.unused.parameters()}]
        optimizer = make([*groups, {"params": model.body[0][1:].parameters(), "lr": 0.02}])
        schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        step = lowtide.train_step(model, "min", optimizer=optimizer, exact=True)
        model(features()).backward()
        for _ in range(3):
            if inside:
                step(features(256))
            else:
                model(features(256)).backward()
                optimizer.step()
                optimizer.zero_grad()
            schedule.step()
        return (
            model.state_dict(),
            [p.grad for p in model.parameters()],
            optimizer.state_dict()["state"],
        )

    assert_close(trained(inside=True), trained(inside=False))


def test_a_step_takes_less_memory_than_the_gradients():
    model, x = mlp(12, 256), features(8, 256)
    gradients = sum(p.nbytes for p in model.parameters())
    step = lowtide.train_step(
        model, gradients // 3, loss=energy, optimizer=optim.AdamW(model.parameters())
    )
    step(x)
    assert peak_bytes(lambda: step(x)) <= step.plan.peak_bytes


def test_what_needs_all_gradients_is_refused():
    model = Shared()
    clipping, hooked = (
        optim.SGD([{"params": model.parameters(), "max_grad_norm": 1}]),
        optim.SGD(model.parameters()),
    )
    hooked.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(model.parameters(), 1))
    for optimizer, name in (
        (clipping, "global-norm clipping"),
        (hooked, "global-norm clipping"),
        (optim.LBFGS(model.parameters()), "LBFGS"),
        (Squashed(model.parameters(), norm=1.0), "Squashed, whose update"),
        (Squashed(model.parameters(), counts=True), "Squashed, whose update"),
    ):
        with pytest.raises(lowtide.ArgumentError, match=name):
            lowtide.train_step(model, optimizer=optimizer)


@pytest.mark.parametrize("reader", ["hook", "history"])
def test_what_autograd_runs_sees_the_old_weights(reader):
    def trained(inside):
        torch.manual_seed(0)
        net, x = mlp(), features()
        weight, optimizer = net[1][4].weight, optim.SGD(net.parameters(), lr=0.5)

        def model(x):
            hidden = net[0](x)
            if reader == "hook":
                hidden.register_hook(lambda grad: grad * weight.detach().sum())
            return energy(net[1](hidden))

        model(x).backward()
        x = x @ weight @ weight.T if reader == "history" else x
        if inside:
            lowtide.train_step(model, optimizer=optimizer)(x)
        else:
            model(x).backward()
            optimizer.step()
        return net.state_dict()

    assert_close(trained(inside=True), trained(inside=False))


@pytest.mark.parametrize("is_reached", [False, True])
def test_updates_from_gradients_that_the_step_did_not_make_count(is_reached):
    model, other = mlp(), nn.Linear(16, 9000)
    optimizer = optim.Adam([*model.parameters(), *other.parameters()])
    energy(other(model(features()))).backward()
    optimizer.step()
    step = lowtide.train_step(model, "min", loss=energy, optimizer=optimizer)
    x = other(features(2))[:, :16] if is_reached else features(2)
    before = other.weight.detach().clone()
    assert peak_bytes(lambda: step(x)) <= step.plan.peak_bytes
    assert other.weight.grad is None and not torch.equal(other.weight, before)


@pytest.mark.parametrize("updates", [0, 2, 11])
def test_an_interrupted_update_leaves_no_gradient_for_the_next_step(updates, monkeypatch):
    model, x = mlp(), features()
    optimizer, left = optim.SGD(model.parameters(), 0.1), iter(range(updates))
    step = lowtide.train_step(model, loss=energy, optimizer=optimizer)

    def interrupted(update=optimizer.step):
        if next(left, None) is None:
            raise KeyboardInterrupt
        update()

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(optimizer, "step", interrupted)
        step(x)
    gradients = torch.autograd.grad(energy(model(x)), list(model.parameters()))
    expected = [p.detach() - 0.1 * gradient for p, gradient in zip(model.parameters(), gradients)]
    step(x)
    assert_close(list(model.parameters()), expected)
