"""Ordinary lines must not undo the savings, and the plan names those that do."""

import pytest
import torch
import torch.nn.functional as F
from oracle import WIDTH, Sandwich, assert_like_eager, energy, features, kernels, mlp, whole_step
from torch import nn

import lowtide
from lowtide.ir.metering import peak_of
from lowtide.runtime.reading import Reading
from lowtide.split import analysis, axes, narrow

WORDS = 2048


class Lines(nn.Module):
    """`loss(self, h, ids)` after an embedding. `head` widens a row a hundredfold."""

    def __init__(self, loss):
        super().__init__()
        self.embed, self.head, self.loss = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS), loss
        self.norm, self.seen = nn.BatchNorm1d(WORDS), []

    def forward(self, ids):
        return self.loss(self, self.embed(ids), ids)


def cross_entropy(logits, ids):
    return F.cross_entropy(logits.flatten(0, -2), ids.flatten())


def checked_for_nan(m, h, ids):
    loss = cross_entropy(m.head(h), ids)
    assert not loss.isnan()
    return loss


def with_metrics(m, h, ids):
    logits = m.head(h)
    loss, entropy = cross_entropy(logits, ids), (logits.softmax(-1) * logits).sum(-1)
    m.seen += [(logits.argmax(-1) == ids).float().mean().item(), entropy.mean().item(), loss.item()]
    return loss


def shifted_and_masked(m, h, ids):
    logits, mask = (m.head(h).float() / 2).tanh()[:, :-1], ids[:, 1:] % 3 > 0
    return cross_entropy(logits[mask], ids[:, 1:][mask])


def along_edges(scatter):
    def loss(m, h, ids):
        nodes, source, target = m.head(h[0, :8]), ids.flatten() % 8, ids.flatten() // 8 % 8
        return energy(scatter(nodes, target, nodes[source].sin()))

    return loss


class Scaled(torch.autograd.Function):
    """A product with its own backward, which `mixes` the rows or not."""

    @staticmethod
    def forward(ctx, x, weight, mixes=None):
        ctx.save_for_backward(x, weight)
        ctx.mixes = mixes
        return (x @ weight.t()).sin()

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        inner = 3 * gradient * (x @ weight.t()).cos()
        inner = inner - inner.mean((0, 1)) if ctx.mixes == "rows" else inner
        total = (x.flatten(0, -2).t() @ inner.flatten(0, -2)).t()
        changed = {"clipped": total.clamp(-1e-4, 1e-4), "decayed": total + 1e-3 * weight}
        return inner @ weight, changed.get(ctx.mixes, total / 2), None


@torch.library.custom_op("lines::widen", mutates_args=())
def widen(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight.t()


widen.register_fake(lambda x, weight: x.new_empty(*x.shape[:-1], len(weight)))
widen.register_autograd(
    lambda ctx, gradient: (gradient @ ctx.weight, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "weight", inputs[1]),
)


def by_own_op(m, h, ids):
    return cross_entropy(widen(h, m.head.weight.detach()), ids)


@pytest.fixture
def declared(monkeypatch):
    monkeypatch.setitem(axes.declared, "lines.widen", None)
    lowtide.declare_axes("lines.widen", "... _", x="... _")
    yield
    analysis.forget_cuts()


SAVED = {
    "nan": checked_for_nan,
    "metrics": with_metrics,
    "mask": shifted_and_masked,
    "first token": lambda m, h, ids: energy(m.norm(m.head(h).tanh()[:, 0])[:, :3]),
    "fft": lambda m, h, ids: torch.fft.rfft(m.head(h)).abs().mean(),
    "index_add": along_edges(lambda nodes, to, sent: nodes.index_add(0, to, sent)),
    "index_put": along_edges(lambda nodes, to, sent: nodes.index_put((to,), sent, accumulate=True)),
    "scatter_add": along_edges(
        lambda nodes, to, sent: nodes.new_zeros(8, WORDS).scatter_add_(
            0, to[:, None].expand_as(sent), sent
        )
    ),
    "function": lambda m, h, ids: cross_entropy(Scaled.apply(h, m.head.weight), ids),
    "own op": by_own_op,
}
LOGITS = 16 * 32 * WORDS * 4


def batch():
    return (torch.randint(WORDS, (16, 32)),)


@pytest.mark.parametrize("name", SAVED)
def test_the_step_fits_in_less_than_one_wide_tensor(name, declared):
    budget, peaks = LOGITS // 2, []

    def measured(model, **options):
        step = lowtide.train_step(model, budget)

        def run(ids):
            step.prepare(ids)
            losses = []
            peaks.append(peak_of(lambda: losses.append(step(ids)), ids.device))
            return losses[0]

        return run

    options = {"tolerance": 1e-4, "steps": 2, "observe": lambda m: [*m.seen]}
    assert_like_eager(lambda: Lines(SAVED[name]), batch, [measured], **options)
    assert max(peaks) <= budget


@pytest.mark.parametrize("mixes", ["rows", "clipped", "decayed"])
def test_a_function_whose_backward_couples_pieces_stays_whole(mixes):
    def loss(m, h, ids):
        return cross_entropy(Scaled.apply(h, m.head.weight, mixes), ids)

    assert_like_eager(lambda: Lines(loss), batch, [whole_step], steps=1)


def test_metrics_come_out_of_one_pass(monkeypatch):
    made, call = [], Reading.__call__

    def counting(self, program, *args):
        made.extend(op for op in program.ops if op.operator.name == "aten.addmm")
        return call(self, program, *args)

    def loss(m, h, ids):
        return with_metrics(m, sum(h.tanh() * n for n in range(6)), ids)

    monkeypatch.setattr(Reading, "__call__", counting)
    lowtide.train_step(Lines(loss), LOGITS // 2)(*batch())
    assert len(made) == 1


@pytest.mark.parametrize("exact", [False, True])
def test_with_room_the_step_takes_the_products_that_a_read_has_computed(exact):
    def checked(model, **options):
        step = lowtide.train_step(lambda x: (loss := model(x)) * bool(loss < 1e9), **options)

        def run(x):
            loss = step(x)
            assert kernels(step.plan)["aten.mm"] and not kernels(step.plan)["aten.addmm"]
            return loss

        return run

    rows = iter([32, 32, 20, 24, 28] * 2)
    options = {"memory": "1GiB", "exact": exact, "tolerance": 0 if exact else 1e-5, "steps": 5}
    assert_like_eager(Sandwich, lambda: [features(next(rows))], [checked], **options)


def test_a_bad_index_among_picked_rows_still_raises():
    rows = torch.tensor([[0, 1], [2, 32]])
    step = lowtide.train_step(Lines(lambda m, h, ids: energy(m.head(h)[rows[0], rows[1]])), "min")
    with pytest.raises(IndexError):
        step(*batch())


def hooked(m, h, ids):
    (logits := m.head(h)).register_hook(lambda gradient: gradient)
    return energy(logits)


BLOCKED = {
    "a gradient hook.*Hook a smaller": hooked,
    "batch_norm.*couples the samples": lambda m, h, ids: energy(m.norm(m.head(h).flatten(0, 1))),
    "lines.widen.*declare_axes": by_own_op,
    "autograd.Function.*couple": lambda m, h, ids: cross_entropy(
        Scaled.apply(h, m.head.weight, "rows"), ids
    ),
    "aten.median.*knows no axes": lambda m, h, ids: m.head(h).median(),
    "returns or leaves behind": lambda m, h, ids: m.seen.append(y := m.head(h)) or energy(y),
}


@pytest.mark.parametrize("words", BLOCKED)
def test_a_refusal_names_what_blocks_the_split(words):
    with pytest.raises(
        lowtide.BudgetError, match=f"splitting:(\n.*)*4.0 MiB: .*{words}"
    ) as refusal:
        lowtide.train_step(Lines(BLOCKED[words]), LOGITS // 2)(*batch())
    assert "test_ordinary_lines.py:" in str(refusal.value).split("splitting:")[1]


def test_the_plan_and_its_page_name_it_too(tmp_path):
    model = Sandwich(lambda m, h: m.norm(h), norm=nn.BatchNorm1d(WIDTH))
    plan = lowtide.train_step(nn.Sequential(mlp(1), model), "min").prepare(features(4096))
    plan.save_html(tmp_path / "plan.html")
    assert "couples the samples" in str(plan)
    assert "couples the samples" in (tmp_path / "plan.html").read_text()


@pytest.mark.parametrize(
    ("patterns", "message"),
    [({"y": "_"}, "no argument 'y'"), ({"x": "a ..."}, "no pattern"), ({"x": "a a"}, "no pattern")],
)
def test_a_bad_declaration_is_refused(patterns, message):
    with pytest.raises(lowtide.ArgumentError, match=message):
        lowtide.declare_axes("lines.widen", "... _", **patterns)


def test_a_declaration_that_does_not_fit_the_tensors_is_named(declared):
    lowtide.declare_axes("lines.widen", "a b c", x="a b c")
    with pytest.raises(lowtide.ArgumentError, match="widen do not fit"):
        lowtide.train_step(Lines(by_own_op), "min")(*batch())


def test_a_bad_index_in_a_row_that_is_not_picked_still_raises():
    table, (ids,) = nn.Embedding(WORDS, WORDS), batch()
    ids[0, 0] = WORDS
    with pytest.raises(IndexError):
        lowtide.train_step(lambda: energy(table(ids)[ids % 4 == 1]), "min")()


class Penalized(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient + ctx.saved_tensors[0].sign()


def test_a_function_s_unread_rows_keep_their_gradient():
    model = Lines(lambda m, h, ids: energy(Penalized.apply(m.head(h))[:, 0]))
    program = lowtide.capture(model, *batch())
    wrt = [program.input("head.weight")]
    ids = batch()
    narrowed, whole = (
        lowtide.run(lowtide.grad(p, wrt=wrt), *ids) for p in (narrow(program, wrt), program)
    )
    torch.testing.assert_close(narrowed, whole)
