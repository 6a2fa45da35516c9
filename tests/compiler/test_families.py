"""New sizes and scalars are served from earlier ones, with eager's results, within the budget."""

import random
from functools import partial

import numpy as np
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
    mlp,
    whole_step,
)
from torch import nn

import lowtide
from conformance import served
from lowtide._torch import inductor
from lowtide.compiler.families.monomials import Monomials, NoFit
from lowtide.ir.metering import peak_of


@pytest.fixture(autouse=True)
def compared():
    """Each size that is served is compiled in full too, and the programs must be equal."""
    with served.compared() as counts:
        yield counts


@pytest.fixture
def compiles(monkeypatch):
    """A function that counts the steps compiled in full."""
    return partial(count_searches(monkeypatch), "step")


class TestMonomials:
    def test_two_samples_tell_a_length_from_that_length_less_one(self):
        lengths = [[n, n - 1, 8] for n in (24, 20)]
        fit = Monomials(lengths, [[3 * n * n, 8 * (n - 1), 5] for n in (24, 20)])
        assert fit.at([1000, 999, 8]).tolist() == [3_000_000, 7992, 5]

    def test_a_sum_has_no_fit(self):
        with pytest.raises(NoFit):
            Monomials([[24], [20]], [[25], [21]])

    @pytest.mark.parametrize("atoms", [[6, 12, 9], [6, 13, 8]], ids=["constant", "proportion"])
    def test_what_has_always_held_must_hold(self, atoms):
        with pytest.raises(NoFit):
            Monomials([[4, 8, 8], [5, 10, 8]], [[4], [5]]).at(atoms)

    @pytest.mark.parametrize("seed", range(5))
    def test_random_products_are_predicted_or_declined(self, seed):
        draw = np.random.default_rng(seed)
        atoms, powers = draw.integers(2, 40, (30, 3)), draw.integers(0, 3, (6, 3))
        products = 7 * (atoms[:, None] ** powers).prod(axis=2)
        fit = Monomials(atoms[:4], products[:4])
        assert [fit.at(row).tolist() for row in atoms] == products.tolist()


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(600, WIDTH), nn.Linear(WIDTH, 600)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 64, dropout=0.1, batch_first=True)

    def forward(self, ids, tokens=None):
        logits = self.head(self.layer(self.embedding(ids[:, :-1]))).flatten(0, 1)
        total = F.cross_entropy(logits, ids[:, 1:].flatten(), reduction="sum")
        return total / (tokens or len(logits))


def words(lengths, rows=6, counts=None):
    lengths, counts = iter(lengths * 3), iter((counts or [None] * len(lengths)) * 3)
    return lambda: (torch.randint(600, (rows, next(lengths))), next(counts))


LENGTHS = [40, 38, 36, 39, 31, 42, 35, 33]


@pytest.mark.parametrize("form", FORMS)
def test_new_lengths_equal_eager_and_are_not_compiled(form, compiles):
    assert_like_eager(Words, words(LENGTHS), [form], steps=len(LENGTHS), memory="1GiB")
    assert compiles() == 2


@pytest.mark.parametrize("counts", [[91, 77, 130, 64, 12, 99], [9.5, 7.25, 3.0, 0.1, -8.0, 2.5]])
def test_a_changing_scalar_is_a_parameter_of_the_code(counts, compiles):
    assert_like_eager(Words, words([20] * 6, counts=counts), [whole_step], steps=6, memory="1GiB")
    assert compiles() == 2


@pytest.mark.parametrize("memory", ["900KiB", "500KiB", "min"])
def test_split_and_recomputed_steps_keep_the_budget_at_every_length(memory, compiles):
    lengths = random.Random(0).sample(range(44, 72), 14)
    model, reference = Words().eval(), Words().eval()
    reference.load_state_dict(model.state_dict())
    step = lowtide.train_step(model, memory)
    for length in lengths:
        ids = torch.randint(600, (12, length))
        model.zero_grad(), reference.zero_grad()
        plan = step.prepare(ids)
        assert peak_of(lambda: step(ids), ids.device) <= plan.peak_bytes  # noqa: B023
        assert plan.peak_bytes <= (plan.budget_bytes or plan.plain_peak_bytes / 2)
        reference(ids).backward()
        for ours, theirs in zip(model.parameters(), reference.parameters()):
            torch.testing.assert_close(ours.grad, theirs.grad)
    assert compiles() <= (11 if memory == "500KiB" else 7)  # Each count of slices starts anew.
    assert "split:" in str(plan) and "def step" in plan.code


COMPUTE_WITH_SIZES = {
    "variance": lambda m, h: h * h.var(0),
    "fft": lambda m, h: torch.fft.irfft(torch.fft.rfft(h, dim=0).square(), len(h), dim=0),
    "halves": lambda m, h: torch.cat([h[len(h) // 2 :], 2 * h[: len(h) // 2]]),
    "root": lambda m, h: h / len(h) ** 0.5,
    "power": lambda m, h: h.abs().add(1) ** (len(h) / 16),
    "pooling": lambda m, h: F.avg_pool1d(h.t(), 3, 2).t(),
    "square": lambda m, h: (h @ h.t()).tril(-1).softmax(1) @ h,
    "rolled": lambda m, h: h.roll(len(h) - 3, 0).cumsum(0) * h,
    "masked": lambda m, h: h[h[:, 0] > h[:, 0].median()],
    "resampled": lambda m, h: F.interpolate(h.t()[None], 9, mode="linear")[0].t(),
}


@pytest.mark.parametrize("name", COMPUTE_WITH_SIZES)
def test_ops_that_compute_with_sizes(name):
    rows = [8, 12, 16, 10, 9, 17, 4]
    sizes = iter(rows * 2)
    assert_like_eager(
        lambda: Sandwich(COMPUTE_WITH_SIZES[name]),
        lambda: (features(next(sizes)),),
        [whole_step],
        tolerance=1e-4,
        steps=len(rows),
        memory="1GiB",
    )


def test_a_rule_that_agrees_with_a_product_by_chance_is_traced_again():
    weight = nn.Parameter(torch.ones(()))
    lowtide.register_rule("aten.flip")(lambda grad, result, x, dims: grad * min(len(x), 7))
    try:
        step = lowtide.train_step(lambda n: (weight * torch.ones(n)).flip(0).sum())
        for n in (4, 5, 6, 9):
            weight.grad = None
            step(n)
            assert weight.grad == n * min(n, 7)
    finally:
        del lowtide.autodiff.templates.registered_rules[lowtide.ir.operator("aten.flip")]


@pytest.mark.slow
def test_a_size_that_does_not_fit_is_refused():
    step = lowtide.train_step(mlp(), "200KiB", loss=lambda y: energy(y.cumsum(0).cumsum(1)))
    for rows in (40, 50, 45):
        step(features(rows))
    with pytest.raises(lowtide.BudgetError):
        step(features(50_000))


@pytest.mark.slow
def test_fused_kernels_take_dynamic_sizes(compiles, monkeypatch):
    built, load = [], inductor.load_inductor_source
    monkeypatch.setattr(inductor, "load_inductor_source", lambda s: built.append(s) or load(s))
    rows, counts = iter([40, 36, 33, 57, 21, 38] * 2), []

    def batch():
        counts.append(len(built))
        return [features(next(rows))]

    class Gated(nn.Linear):
        def forward(self, x):
            h = super().forward(x)
            return (h * h.sigmoid() / len(h)).tanh().sum(0).square().sum()

    assert_like_eager(
        lambda: Gated(WIDTH, 24), batch, [whole_step], steps=6, memory="1GiB", fuse=True
    )
    assert compiles() == 2 and counts[-4] < counts[-3] == len(built)


def cast(function):
    def apply(h, number):
        with torch.autocast("cpu"):
            return function(h.bfloat16(), number).float()

    return apply


DECIDED_FROM_A_NUMBER = {
    "folded": (lambda h, n: h * (1 + (torch.full((len(h), 1), n) >= 10)), [3.0, 5.0, 7.0, 11.0]),
    "clamped": (lambda h, n: h / torch.full((), n).clamp(max=40), [20, 30, 35, 100]),
    "read": (lambda h, n: h if torch.full((), n) >= 10 else -h, [3.0, 5.0, 7.0, 11.0]),
    "slope": (F.leaky_relu, [0.3, 0.1, 0.2, -0.1]),
    "bounds": (cast(lambda h, n: F.hardtanh(4 * h, -n, n)), [2.0, 3.0, 4.0, 1.3]),
}


@pytest.mark.parametrize("name", DECIDED_FROM_A_NUMBER)
def test_what_a_pass_decided_from_a_number_is_decided_again(name):
    function, numbers = DECIDED_FROM_A_NUMBER[name]

    def build():
        return Sandwich(lambda m, h: m.last(function(h, m.number)), last=nn.Linear(WIDTH, WIDTH))

    def before_step(model, step):
        model.number = numbers[step]

    assert_like_eager(build, forms=[whole_step], steps=4, before_step=before_step, memory="1GiB")


def test_pooling_s_indices_get_a_wider_type_when_a_plane_outgrows_theirs():
    class Pools(nn.ModuleList):
        def forward(self, x):
            for convolution in self:
                x = F.max_pool2d(convolution(x), 3, 1, 1)
            return energy(x)

    sizes = iter([(61, 13), (53, 13), (47, 15), (19, 23)] * 2)

    def batch():
        samples, side = next(sizes)
        return [torch.randn(samples, 8, side, side)]

    build = lambda: Pools(nn.Conv2d(8, 8, 1) for _ in range(4))  # noqa: E731
    assert_like_eager(build, batch, [whole_step], steps=4, exact=True)
