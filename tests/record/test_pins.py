"""A value that Python has read is the step's own to the bit, however either is fused or split."""

import random
from itertools import count

import pytest
import torch
import torch.nn.functional as F
from oracle import (
    FORMS,
    WIDTH,
    Sandwich,
    assert_like_eager,
    count_searches,
    energy,
    features,
    whole_step,
)
from torch import nn

import lowtide
from lowtide.compiler.ranking import Ranking
from lowtide.ir.metering import peak_of
from lowtide.runtime.reading import Reading
from lowtide.split import Split


@pytest.fixture(autouse=True)
def reads_round_otherwise(monkeypatch):
    """As if reads ran other kernels than the step: each sum of products is a little too large."""
    evaluate, mean = Reading.__call__, lowtide.ir.operator("aten.mean.dim")

    def perturbed(self, program, *rest):
        builder = lowtide.ir.Builder()
        for op in program.ops:
            if op.operator is mean:
                nearly = builder.append(mean, op.args).defined[0]
                scale = lowtide.ir.operator("aten.mul.Tensor")
                op = op.replace(scale, {"self": nearly, "other": 1 + 2e-7})
            builder.ops.append(op)
        return evaluate(self, program.with_ops(builder.ops), *rest)

    monkeypatch.setattr(Reading, "__call__", perturbed)


def unless(holds):
    """Zero where an exact relation holds, and NaN where it fails."""
    return torch.where(holds, 0, torch.nan)


RELATIONS = {
    "least": lambda s: (s - s.min().item()).pow(1.5).mean(),
    "largest": lambda s: s.mean() + unless((s == s.max().item()).any()),
    "a list": lambda s: s.mean() + unless(s == torch.tensor(s.tolist())).sum(),
    "an array": lambda s: s.mean() + unless(s == torch.from_numpy(s.detach().numpy())).sum(),
    "a threshold": lambda s: (s * (s > s.median().item())).mean(),
    "through a view": lambda s: s.mean() + unless(s.view(2, -1)[0, 3] == s[3].item()),
    "elementwise": lambda s: s.mean() + unless((s.exp() == (2 * s.exp()).min().item() / 2).any()),
    "twice": lambda s: ((s - s.min().item()) / (s.max().item() - s.min().item())).pow(1.5).mean(),
}


class Scores(Sandwich):
    def __init__(self, relation):
        super().__init__()
        self.relation = relation

    def forward(self, x):
        return self.relation(F.dropout(self.lower(x), 0.1).square().mean(1))


@pytest.mark.parametrize("name", RELATIONS)
def test_exact_relations_hold(name, interpreted, monkeypatch):
    draw = random.Random(name)
    monkeypatch.setattr(Ranking, "lowest", draw.choice([Split(), Split(2), Split(1, 2 << 10)]))
    rows = iter([32, 32, 32, 48, 40] * 2)
    options = {"fuse": draw.random() < 0.5, "static": draw.random() < 0.5, "steps": 5}
    assert_like_eager(
        lambda: Scores(RELATIONS[name]),
        lambda: [features(next(rows))],
        [draw.choice(FORMS)],
        1e-4,
        **options,
    )


def test_a_loss_that_was_logged_is_the_one_returned():
    logged = []

    def relation(scores):
        logged.append((loss := scores.mean(0)).item())
        return loss

    step = lowtide.train_step(Scores(relation), "min")
    assert [step(features()).item() for _ in range(4)] == logged


def test_a_pinned_value_that_is_overwritten_is_saved_as_overwritten():
    def middle(model, h):
        (h := h.tanh()).data.mul_(0.5)
        return h + h[h > 0].sum() / h.numel()

    assert_like_eager(lambda: Sandwich(middle), tolerance=1e-4)


@pytest.mark.parametrize("form", FORMS)
def test_a_large_pin_is_found_without_running_the_python_twice(form, caplog):
    def build():
        calls = count(1)
        return Sandwich(lambda m, h: (h - h.min().item()).pow(1.5) / next(calls))

    rows = iter([32, 32, 8192, 8192] * 2)
    assert_like_eager(build, lambda: [features(next(rows))], [form], 1e-4, steps=4, exact=True)
    assert "runs twice" not in caplog.text


def test_a_read_that_cannot_be_repeated_is_refused_once(monkeypatch):
    evaluate = Reading.__call__

    def rounding_by_outputs(self, program, *rest):
        return [t + 1e-6 * len(program.outputs) for t in evaluate(self, program, *rest)]

    monkeypatch.setattr(Reading, "__call__", rounding_by_outputs)
    build = lambda: Sandwich(lambda m, h: (h - h.min().item()).pow(1.5))  # noqa: E731

    def after_a_refusal(model):
        step = whole_step(model)
        with pytest.raises(lowtide.CaptureError, match=r"too large to keep.*Run the step again"):
            step(features(8192))
        return step

    assert_like_eager(build, lambda: [features(8192)], [after_a_refusal], 1e-4)


LOGGED = {
    "predictions": lambda z, y: z.argmax(1).tolist(),
    "a count": lambda z, y: (z.argmax(1) == y).sum().item(),
    "a mean": lambda z, y: z.mean().item(),
    "a flag": lambda z, y: bool(z.isnan().any() or z.amax(1).max() > 9),
}


@pytest.mark.parametrize("name", LOGGED)
def test_logits_that_a_metric_was_read_off_are_not_kept(name):
    head, x, y = nn.Linear(WIDTH, 1024), features(1024), torch.randint(1024, (1024,))

    def forward(x):
        LOGGED[name](z := head(x), y)
        return F.cross_entropy(z / 2.0, y)

    assert lowtide.train_step(forward, "3MiB", fuse=False)(x).isfinite()


def test_the_error_names_a_tensor_that_is_kept_for_a_read():
    head = nn.Linear(WIDTH, 1024)
    step = lowtide.train_step(lambda x: energy((z := head(x)) / z.max().item()), "3MiB")
    with pytest.raises(
        lowtide.BudgetError, match=r"tensor from .*test_pins.py:\d+.* is kept whole"
    ):
        step(features(1024))


def averaged(model, h):
    model.average.mul_(0.9).add_(h.detach().abs().mean())
    return h / float(model.average + 1e-6)


@pytest.mark.parametrize("middle", [averaged, lambda m, h: (h := m.norm(h))[h[:, 0] > 0]])
@pytest.mark.parametrize("static", [False, True])
def test_a_read_behind_a_write_to_a_buffer(middle, static):
    members = lambda: {"average": torch.ones(()), "norm": nn.BatchNorm1d(WIDTH)}  # noqa: E731
    assert_like_eager(lambda: Sandwich(middle, **members()), tolerance=1e-4, static=static)


def test_pins_count_against_the_budget():
    model, x = Sandwich(lambda m, h: (h - h.min().item()).pow(1.5)), features(8192)
    budget = lowtide.train_step(model, "min").prepare(x).peak_bytes * 5 // 4
    step = lowtide.train_step(model, budget)
    assert max(peak_of(lambda: step(x), x.device) for _ in range(3)) <= budget


def test_hundreds_of_reads_are_compiled_once(monkeypatch):
    cell, x, searches = nn.Linear(4, 4), features(4, 4), count_searches(monkeypatch)

    def forward(state):
        for _ in range(300):
            if (state := cell(state).tanh()).max() > 2:
                break
        return energy(state)

    step = lowtide.train_step(forward, "1GiB", fuse=False)
    step(x), step(x)
    before = searches("value read"), searches("step")
    step(x)
    assert (searches("value read"), searches("step")) == before
