import copy
import random
from functools import partial, partialmethod

import pytest
import torch
from oracle import energy, features, mlp, seed_all
from torch import nn, optim
from torch.testing import assert_close

import lowtide
from benchmarks.meter import peak_bytes
from lowtide.parameters.optimizer import sizes
from lowtide.parameters.optimizer.independence import ELEMENTWISE, Independence, Inspector
from lowtide.parameters.optimizer.updates import Updates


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


def variant(update):
    """An optimizer whose step is `update(optimizer, group, weights)`, and that warms up."""

    class Variant(optim.Optimizer):
        def __init__(self, groups):
            super().__init__(groups, {"lr": 0.0, "size": 1e-12})

        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                update(self, group, [p for p in group["params"] if p.grad is not None])

    return Variant


def each(change):
    return variant(lambda o, g, ps: [p.sub_(g["lr"] * change(p, ps)) for p in ps])


def growing(optimizer, group, weights):
    group["size"] = min(3 * group["size"], 1e-3) if group["lr"] else group["size"]


def counting(optimizer, group, weights):
    optimizer.state.setdefault("count", torch.zeros(())).add_(1)


def by_lists(optimizer, group, weights):
    torch._foreach_add_(weights, torch._foreach_sign([p.grad for p in weights]), alpha=-group["lr"])


INDEPENDENCE = [
    (each(lambda p, ps: p.grad.sign()), Independence.ELEMENT),
    (variant(by_lists), Independence.ELEMENT),
    (type("Named", (optim.AdamW,), {}), Independence.ELEMENT),
    (each(lambda p, ps: p.grad / p.grad.norm().clamp(min=1e9)), Independence.WEIGHT),
    (optim.Adafactor, Independence.WEIGHT),
    (each(lambda p, ps: p.grad + 1e-30 * ps[0].grad.sum()), Independence.NONE),
    (each(lambda p, ps: p.grad * min(p.grad.norm().item(), 1e-9)), Independence.NONE),
    (each(lambda p, ps: p.grad / len(ps)), Independence.NONE),
    (each(lambda p, ps: p.grad + 0 * torch.rand_like(p)), Independence.NONE),
    *((variant(update), Independence.NONE) for update in (growing, counting)),
]


@pytest.mark.parametrize(("make", "independence"), INDEPENDENCE)
def test_only_what_a_recorded_step_shows_is_believed(make, independence):
    assert Inspector(make(mlp().parameters())).independence() is independence


def hooked(groups):
    optimizer = optim.SGD(groups, 0.1)
    weights = [p for group in optimizer.param_groups for p in group["params"]]
    optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(weights, 0.01) and None)
    return optimizer


OPTIMIZERS = [
    Squashed,
    partial(Squashed, norm=0.01),
    partial(Squashed, counts=True),
    hooked,
    *(partial(kind, lr=0.01) for kind in ELEMENTWISE),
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
    monkeypatch.setattr(sizes, "piece_bytes", lambda device: 400)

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


def test_an_optimizer_that_needs_a_closure_is_refused():
    with pytest.raises(lowtide.ArgumentError, match="LBFGS"):
        lowtide.train_step(model := Shared(), optimizer=optim.LBFGS(model.parameters()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_ordinary_step_after_the_backward_stays_within_the_plan(dtype):
    model, x = mlp(4, 64).to(dtype), features(8, 64).to(dtype)
    optimizer = optim.Adam(model.parameters(), foreach=True, weight_decay=0.1)
    optimizer.register_step_pre_hook(lambda *_: None)
    step = lowtide.train_step(model, "min", loss=energy, optimizer=optimizer, master_weights=True)
    step(x)
    assert peak_bytes(lambda: step(x)) <= step.plan.peak_bytes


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
def test_after_a_failed_update_only_a_load_helps(updates, monkeypatch, tmp_path):
    model, x = mlp(), features()
    optimizer, left = optim.SGD(model.parameters(), 0.1, momentum=0.9), iter(range(updates))
    step = lowtide.train_step(model, loss=energy, optimizer=optimizer)
    step(x), step.save(tmp_path)
    expected = [step(x), step(x)]

    def failing(self, update=optim.SGD.step):
        if None in [next(left, None) for _ in self.param_groups[0]["params"]]:
            raise MemoryError
        update(self)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(optim.SGD, "step", failing)
        step(x)
    for refused in (lambda: step(x), lambda: step.save(tmp_path)):
        with pytest.raises(lowtide.LowtideError, match="failed halfway"):
            refused()
    step.load(tmp_path)
    assert_close([step(x), step(x)], expected)


def test_a_failure_says_that_it_has_dropped_earlier_gradients():
    model = mlp()
    step = lowtide.train_step(model, loss=energy, optimizer=optim.SGD(model.parameters(), 0.1))
    with step.accumulate():
        step(features())
        model[0][0].weight.register_hook(lambda gradient: 1 / 0)
        with pytest.raises(ZeroDivisionError) as caught:
            step(features())
    assert "earlier calls were dropped" in caught.value.__notes__[-1]


def coupled_later(optimizer, group, weights):
    for p in weights:
        count = optimizer.state[p]["count"] = optimizer.state[p].get("count", 0) + 1
    norm = torch.stack([p.grad.norm() for p in weights]).norm() if weights and count > 5 else 1
    for p in weights:
        p.sub_(0.1 * p.grad / norm)


def by_position(optimizer, group, weights):
    position = [each is group for each in optimizer.param_groups].index(True)
    for p in weights:
        p.sub_(p.grad, alpha=0.1 / (1 + position))


def with_clipping_in_its_step(groups):
    optimizer = optim.SGD(groups, 0.1)
    weights, step = [p for g in optimizer.param_groups for p in g["params"]], optimizer.step
    optimizer.step = lambda: (nn.utils.clip_grad_norm_(weights, 0.01), step())
    return optimizer


@pytest.mark.parametrize(
    "make",
    [
        variant(coupled_later),
        variant(by_position),
        variant(lambda o, g, ps: [p.sub_(p.grad, alpha=random.random()) for p in ps]),
        with_clipping_in_its_step,
    ],
)
def test_a_coupling_is_found_whenever_and_however_it_comes(make, another_thread):
    x, found = features(), []
    for is_inside in (False, True):
        seed_all(0)
        model = mlp()
        optimizer = make([{"params": block.parameters()} for block in model])
        step = lowtide.train_step(model, loss=energy, optimizer=optimizer if is_inside else None)
        for _ in range(8):
            step(x)
            if not is_inside:
                optimizer.step(), optimizer.zero_grad()
        found.append(model.state_dict())
    assert_close(*found)


@pytest.mark.parametrize("memory", ["1GiB", "min"])
def test_small_weights_share_a_call_within_the_plan(memory, monkeypatch):
    calls, x = [], features(4096)
    reference = copy.deepcopy(model := mlp(8))
    ours, theirs = (optim.AdamW(m.parameters(), foreach=True) for m in (model, reference))
    step = lowtide.train_step(model, memory, loss=energy, optimizer=ours, max_grad_norm=0.1)
    step(x)
    with monkeypatch.context() as patch:
        patch.setattr(Updates, "_step", partialmethod(counted, Updates._step, calls))
        assert peak_bytes(lambda: step(x)) <= step.plan.peak_bytes
    for _ in range(2):
        energy(reference(x)).backward(), nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
        theirs.step(), theirs.zero_grad()
    assert_close(model.state_dict(), reference.state_dict(), rtol=1e-3, atol=1e-5)
    assert sum(calls) == 48 and (len(calls) == 1 or memory == "min")


@pytest.mark.parametrize(("memory", "fused"), [("1GiB", False), ("min", False), ("min", True)])
def test_small_weights_share_a_call_inside_the_backward(memory, fused, monkeypatch):
    def adamw(model):
        groups = [{"params": [p for p in model.parameters() if p.dim() == n]} for n in (1, 2)]
        groups[0]["lr"] = 0.01
        return optim.AdamW(groups, **{"fused" if fused else "foreach": True})

    calls, x = [], features(16, 64)
    layers = (layer for _ in range(64) for layer in (nn.Linear(64, 64), nn.Tanh()))
    reference = copy.deepcopy(model := nn.Sequential(*layers))
    step = lowtide.train_step(model, memory, loss=energy, optimizer=adamw(model), exact=True)
    step(x)
    with monkeypatch.context() as patch:
        patch.setattr(Updates, "_step", partialmethod(counted, Updates._step, calls))
        assert peak_bytes(lambda: step(x)) <= step.plan.peak_bytes
    theirs = adamw(reference)
    for _ in range(2):
        energy(reference(x)).backward(), theirs.step(), theirs.zero_grad()
    assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
    assert sum(calls) == 128 and len(calls) <= (10 if fused else 64)
    assert step.plan.peak_bytes < sum(p.nbytes for p in model.parameters())
    assert all(p.grad is None for p in model.parameters())


def counted(updates, step, calls, parameters, group):
    calls.append(len(parameters))
    step(updates, parameters, group)
