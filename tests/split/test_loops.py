"""Slices and tiles as loops: any number of them, with the whole step's results."""

import ast
import random

import pytest
import torch
from oracle import Sandwich, assert_like_eager, energy, features, mlp
from test_split import Language, tokens
from torch import nn
from torch.testing import assert_close

import lowtide
from benchmarks.meter import peak_bytes
from lowtide.compiler.ranking import Ranking
from lowtide.passes.loops import close_loops
from lowtide.split import Split, split_forward


@pytest.fixture
def force(monkeypatch):
    def force(*split):
        monkeypatch.setattr(Ranking, "lowest", Split(*split))

    monkeypatch.setattr("lowtide.split.recipe._MOST_UNROLLED_OPS", 0)
    return force


def code_of(model, *batch):
    return str(lowtide.train_step(model, "min").prepare(*batch)._details.code)


@pytest.mark.parametrize("seed", range(6))
def test_any_slices_and_tiles_give_eager_s_results(force, seed):
    chance = random.Random(seed)
    batch, length = chance.randint(2, 9), chance.randint(9, 40)
    force(chance.randint(1, batch), 1 << chance.randint(12, 16))
    assert_like_eager(Language, lambda: tokens(batch, length), steps=2)
    code = ast.parse(code_of(Language(), *tokens(batch, length)))
    assert any(isinstance(node, ast.For) for node in ast.walk(code))


def test_two_loops_that_each_need_a_result_of_the_other(force):
    class Crossed(nn.ModuleList):
        def forward(self, x, y):
            first, second = self[0](x).tanh(), self[1](y).tanh()
            means = first.mean(), second.mean()
            return energy(first * means[1]) + energy(second * means[0])

    force(1, 4 << 10)
    build = lambda: Crossed(nn.Linear(16, 256) for _ in range(2))  # noqa: E731
    assert_like_eager(build, lambda: (features(64), features(48)), steps=1)


def test_the_code_does_not_grow_with_the_pieces(force):
    lengths = []
    for slices in (4, 512):
        force(slices)
        lengths.append(code_of(Sandwich(), features(1024)).count("\n"))
    assert lengths[1] <= 1.2 * lengths[0]


def test_a_loop_prints_parses_and_runs():
    model, x = Sandwich(), features(70)
    program = lowtide.capture(model, x)
    opened, _ = split_forward(program, Split(9), ())
    text = str(close_loops(opened, set(opened.values())))
    parsed = lowtide.parse(text)
    assert text.count("lowtide.loop(") == 2 and str(parsed) == text
    assert_close(lowtide.run(parsed, x, *program.state.values())[0], model(x))
    with pytest.raises(lowtide.IRError, match="equal parts"):
        lowtide.run_passes(
            lowtide.parse(text.replace(", 8, program", ", 7, program")), ["dce"], verify=True
        )


def wide():
    torch.manual_seed(0)
    return mlp(6, width=128)


@pytest.mark.parametrize("autocast", [False, True])
def test_slices_add_into_existing_gradients_without_a_copy(force, autocast):
    force(16)
    model, reference, x = wide(), wide(), features(64, 128)
    step = lowtide.train_step(model, "min", loss=energy)
    for _ in range(3):
        with torch.autocast("cpu", enabled=autocast):
            peak, loss = peak_bytes(lambda: step(x)), energy(reference(x))
        loss.backward()
    assert peak <= step.plan.peak_bytes < sum(p.nbytes for p in model.parameters()) / 2
    for ours, eagers in zip(model.parameters(), reference.parameters()):
        assert_close(
            ours.grad, eagers.grad, rtol=0, atol=(2e-2 if autocast else 1e-5) * eagers.grad.norm()
        )


def test_gradients_that_cannot_be_totals_are_delivered(force):
    class Reads(Sandwich):
        def forward(self, x):
            return super().forward(x * self.upper[0][0].bias.grad)

    def prepared():
        model = Reads()
        for weight in model.parameters():
            weight.grad = torch.ones_like(weight)
        first = model.lower[0][1].weight
        first.grad = torch.ones(first.shape[::-1]).T
        return model

    force(4)
    torch.manual_seed(0)
    model, x = prepared(), features()
    torch.manual_seed(0)
    (reference := prepared())(x).backward()
    lowtide.train_step(model, "min")(x)
    assert_close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])


def test_a_bad_index_in_a_late_slice_leaves_the_gradients_as_they_were(force):
    force(4)
    model, ids = nn.Sequential(nn.Embedding(9, 16), mlp()), torch.randint(9, (8, 5))
    step = lowtide.train_step(model, "min", loss=energy)
    step(ids)
    ids[-1], before = 9, [p.grad.clone() for p in model.parameters()]
    with pytest.raises(IndexError):
        step(ids)
    assert_close([p.grad for p in model.parameters()], before, rtol=0, atol=0)


def test_another_failure_in_a_late_slice_says_that_gradients_have_changed(force):
    force(4)
    table, x = nn.Sequential(nn.Embedding(9, 16), mlp()), torch.rand(8, 5)
    step = lowtide.train_step(lambda x: energy(table(x.long())), "min")
    step(x)
    x[-1] = 9
    with pytest.raises(IndexError, match="Zero it"):
        step(x)
