"""Writes, aliases, draws and reads of values."""

import re

import pytest
import torch
import torch.nn.functional as F
from oracle import Sandwich, assert_like_eager, energy, features, mlp, state_of
from torch import nn

import lowtide
from benchmarks.meter import peak_bytes
from conformance.programs import RandomModel
from lowtide.ir import operator
from lowtide.runtime.reading import Reading


def through_views(model, h):
    older = h.view(-1, 4)
    h[:, 0] = model.upper[0][0].bias[0]
    h[::2] *= 0.5
    h.t()[-1].add_(1)
    return older.view_as(h)


def buffer_after_its_use(model, h):
    out = (h - model.centre).tanh()
    model.centre[:8].mul_(0.7).add_(h.detach().mean(0)[:8])
    return out + model.centre.sum().item()


def through_data(model, h):
    model.upper[0][1].weight.data.clamp_(-0.1, 0.1)
    out = h * h
    h.data.mul_(2)
    return out


def into_out(model, h):
    with torch.no_grad():
        total = torch.add(h, 1, out=torch.empty(0))
    return h.unsqueeze_(0).transpose_(1, 2).mT[0] * total


def under_a_mask(model, h):
    out, mask = torch.zeros_like(h), h[:, 0] > h[:, 0].median()
    out[mask] = h[mask].sin()
    return out


def reseeded(model, h):
    with torch.random.fork_rng():
        torch.manual_seed(7)
        fixed = torch.rand_like(h)
    torch.rand(3)
    return F.dropout(h * fixed)


def experts(model, h):
    weights, chosen = h[:, :3].softmax(-1).topk(2)
    mixed = torch.zeros_like(h)
    for number, expert in enumerate((model.lower[0], model.lower[1], model.upper[0])):
        rows, slots = torch.where(chosen == number)
        if rows.numel():
            mixed.index_add_(0, rows, expert(h[rows]) * weights[rows, slots, None])
    return mixed


def looped(model, h):
    carried = (torch.tensor(0), h)
    return torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x.sin()), carried)[1]


MIDDLES = {
    **{f.__name__: f for f in (through_views, buffer_after_its_use, through_data, into_out)},
    **{f.__name__: f for f in (under_a_mask, reseeded, experts, looped)},
    "private generator": lambda m, h: h + torch.randn(h.shape, generator=m.generator),
    "initial seed": lambda m, h: F.dropout(h) + torch.initial_seed() / 100,
    "rrelu": lambda m, h: F.rrelu(h, training=True),
    "a read of a draw": lambda m, h: F.dropout(h) if torch.rand(()) < 0.5 else h,
    "multinomial": lambda m, h: h[torch.multinomial(h[:, 0].softmax(0), 32, True)],
    "item": lambda m, h: h / h.abs().max().item(),
    "tolist and numpy": lambda m, h: h * h[0].tolist()[0] + float(h.detach().numpy().max()),
    "cond": lambda m, h: torch.cond(h.sum() > 0, torch.sin, torch.cos, (h,)),
}


@pytest.mark.parametrize("name", MIDDLES)
def test_in_the_forward(name):
    def build():
        generator = torch.Generator().manual_seed(3)
        return Sandwich(MIDDLES[name], centre=torch.zeros(16), generator=generator)

    assert_like_eager(build, observe=lambda model: model.generator.get_state())


def _write_the_base(x, y):
    x.mul_(3)


def _write_a_view(x, y):
    x[1:5].add_(y[1:5])


def _write_through_a_detached_alias(x, y):
    x.detach()[2:].mul_(2)


@pytest.mark.parametrize("write", [_write_the_base, _write_a_view, _write_through_a_detached_alias])
@pytest.mark.parametrize("starts_constant", [False, True])
@pytest.mark.parametrize(
    "alias",
    [lambda x: x.detach()[:8], lambda x: x.data.t()[0], lambda x: x[3:].detach(), torch.detach],
)
def test_a_detached_alias_stays_detached_after_a_write(alias, starts_constant, write):
    def middle(model, h):
        x = torch.ones_like(h) if starts_constant else h * 2
        detached = alias(x)
        write(x, h)
        return h * detached.square().mean() + x

    assert_like_eager(lambda: Sandwich(middle), steps=1, memory="auto")


def test_writes_to_arguments_that_overlap():
    class Model(Sandwich):
        def forward(self, left, right):
            left.mul_(2)
            return energy(self.lower(left) * right)

    def batch():
        whole = features(33)
        return whole[:-1], whole[1:]

    assert_like_eager(Model, batch)


class Gated(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.blocks = mlp(depth, width=64)

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x) / (1 + x.abs().max().item())
        return energy(x)


def test_reads_stay_within_the_budget():
    model, x = Gated(8), features(1024, 64)
    step = lowtide.train_step(model, "30%")
    assert peak_bytes(lambda: step(x)) <= step.plan.budget_bytes


@pytest.mark.parametrize("static", [False, True])
def test_values_kept_for_later_reads_never_cause_a_refusal(static):
    model, (x, y) = RandomModel(1), torch.randn(2, 96, 32, dtype=torch.float64)
    lowest = lowtide.train_step(model, "min", static=static).prepare(x, y).peak_bytes
    fits = []
    for budget in range(int(0.85 * lowest), int(1.15 * lowest), lowest // 40):
        try:
            lowtide.train_step(model, budget, static=static, exact=True).prepare(x, y)
        except lowtide.BudgetError:
            fits.append(False)
        else:
            fits.append(True)
    assert fits[-1] and fits == sorted(fits)


def test_reads_are_linear_in_depth(monkeypatch):
    def ops_run(depth):
        sizes = []
        with monkeypatch.context() as patch:
            read = Reading.__call__
            patch.setattr(
                Reading, "__call__", lambda c, p, *a: sizes.append(len(p.ops)) or read(c, p, *a)
            )
            lowtide.train_step(Gated(depth)).prepare(features(8, 64))
        return sum(sizes)

    assert ops_run(32) < 2.3 * ops_run(16)


@pytest.mark.parametrize("channels", [1, 16])
@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.filterwarnings("ignore")
def test_an_observer_sizes_its_buffers_at_its_first_call(channels, is_fused):
    from torch.ao import quantization

    def build():
        fused = quantization.default_fused_per_channel_wt_fake_quant
        rounding = (fused if is_fused else quantization.default_per_channel_weight_fake_quant)()
        return Sandwich(
            lambda m, h: h * (h @ m.rounding(m.head.weight).T).sum(1, keepdim=True),
            rounding=rounding,
            head=nn.Linear(16, channels),
        )

    assert_like_eager(build)
    model = build()
    before = state_of(model)
    lowtide.train_step(model).prepare(features())
    torch.testing.assert_close(state_of(model), before)


def test_an_argument_changes_its_shape_in_place():
    class Model(Sandwich):
        def forward(self, x):
            return super().forward(x.mul_(2).t_().unsqueeze_(0)) + x.shape[0]

    assert_like_eager(Model, lambda: (features(16),))


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("has_result", [False, True])
def test_an_op_with_a_side_effect_runs_once_in_each_step(static, has_result):
    seen, name = [], f"lowtide_tests::log_{static}_{has_result}"

    def log(x):
        seen.append(x.sum())
        return x + 1 if has_result else None

    schema = f"(Tensor x) -> {'Tensor' if has_result else '()'}"
    op = torch.library.custom_op(name, log, mutates_args=(), schema=schema)
    if has_result:
        op.register_fake(torch.empty_like)
        op.register_effect(torch._library.effects.EffectType.ORDERED)
    model, batches = Sandwich(lambda m, h: (op(h.detach()), h)[1]), features(96).chunk(3)
    step = lowtide.train_step(model, "min", static=static)
    for x in batches:
        step(x)
    torch.testing.assert_close(seen, [model.lower(x).sum() for x in batches])


def test_an_op_that_writes_what_its_schema_does_not_mark_is_refused():
    @torch.library.custom_op("lowtide_tests::count", mutates_args=())
    def count(x: torch.Tensor) -> None:
        x.numpy()[0] += 1

    model = Sandwich(lambda m, h: (count(m.calls), h)[1], calls=torch.zeros(4))
    with pytest.raises(lowtide.CaptureError, match=r"count, which writes.*mutates_args"):
        lowtide.train_step(model)(features())
    assert not model.calls.any()


def test_a_write_through_the_earlier_of_two_numpy_views_is_refused():
    def middle(m, h):
        first, _ = h.detach().numpy(), h.detach().numpy()
        first[0] = 0
        return h * 2

    with pytest.raises(lowtide.CaptureError, match="NumPy"):
        lowtide.train_step(Sandwich(middle))(features())


def test_every_aten_op_that_takes_running_statistics_or_a_reserve_is_accounted_for():
    """Such operands are where schemas leave writes out. Those listed here are only read."""
    only_read = r"backward|functional|no_update|no_training"
    suspects = {"running_mean", "running_var", "running_min", "running_max", "dropout_state"}
    for name in torch._C._dispatch_get_all_op_names():
        if not name.startswith("aten::") or re.search(only_read, name):
            continue
        found = operator(name.replace("::", "."))
        if not torch._C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd"):
            written = found.written_slots(dict.fromkeys(found.slots, True))
            assert suspects.intersection(found.slots) <= set(written), name
