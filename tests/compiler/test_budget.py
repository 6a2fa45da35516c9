import pytest
import torch
from oracle import FORMS, Sandwich, assert_like_eager, energy, features, kernels, mlp, state_of
from torch import nn
from torch.testing import assert_close

import lowtide
from benchmarks.meter import MIB, peak_bytes, resident_growth
from lowtide.backends import cpu
from lowtide.compiler import scheduler
from lowtide.compiler.budget import Budget
from lowtide.compiler.costs import Estimated
from lowtide.compiler.options import Options
from lowtide.runtime.step import Step
from lowtide.sizing.batches import recorded
from lowtide.sizing.inputs import Inputs
from lowtide.sizing.subjects import Subject


def stack():
    return mlp(depth=6, width=64, dropout=0.2), features(1024, 64)


@pytest.mark.parametrize("share", [0.25, 0.5, 0.9])
def test_the_budget_holds_from_the_first_step_and_the_prediction_is_tight(share):
    model, x = stack()
    limit = int(share * peak_bytes(lambda: energy(model(x)).backward()))
    model.zero_grad()
    step = lowtide.train_step(model, limit, loss=energy)
    assert peak_bytes(lambda: step(x)) <= step.plan.peak_bytes <= limit
    model.zero_grad()
    assert step.plan.peak_bytes <= 1.02 * peak_bytes(lambda: step(x))


def test_compile_holds_its_budget_through_the_backward():
    model, x = stack()
    lean = lowtide.compile(lambda x: energy(model(x)), "3MiB")
    assert peak_bytes(lambda: lean(x).backward()) <= lean.plan.peak_bytes <= 3 * MIB


@pytest.mark.parametrize("form", FORMS)
def test_gradients_are_added_without_a_second_copy_of_all(form):
    model, x = mlp(depth=8, width=256), features(4, 256)
    energy(model(x)).backward()
    once = [p.grad.clone() for p in model.parameters()]
    step = form(lambda x: energy(model(x)), memory="auto")
    assert peak_bytes(lambda: step(x)) < sum(g.nbytes for g in once) / 4
    assert_close([p.grad for p in model.parameters()], [2 * g for g in once])


def test_the_lowest_peak_stays_low_once_gradients_accumulate():
    layers = [layer for _ in range(2) for layer in (nn.Conv3d(16, 16, 3, 1, 1), nn.Tanh())]
    step = lowtide.train_step(nn.Sequential(*layers), "min", loss=energy, fuse=False)
    x, peaks = torch.randn(4, 16, 20, 20, 48), []
    for _ in range(2):
        step(x)
        peaks.append(step.plan.peak_bytes)
    assert peaks[1] <= 1.05 * peaks[0]


def test_the_lowest_peak_is_not_searched_again_at_each_length(monkeypatch):
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4}
    config = hf.LlamaConfig(vocab_size=512, num_hidden_layers=2, use_cache=False, **sizes)
    step = Step(model := hf.LlamaForCausalLM(config), Options("min", False), Estimated())
    searched, search = [], scheduler.searched_frontier
    monkeypatch.setattr(scheduler, "searched_frontier", lambda g: searched.append(g) or search(g))
    counts = []
    for length in (128, 130, 90, 120):
        batch = dict.fromkeys(["input_ids", "labels"], torch.randint(512, (4, length)))
        with recorded(Subject(model, Inputs(lambda _, batch=batch: batch)), 1, step) as (
            call,
            spec,
        ):
            call.compile(spec, step.memory.budgets)
        counts.append(len(searched))
    assert counts[-1] == counts[0] > 0


def test_a_rerun_repeats_the_draws_and_updates_no_buffer_again():
    def build():
        layers = [(nn.BatchNorm1d(16), nn.GELU(), nn.Dropout(0.3)) for _ in range(16)]
        body = nn.Sequential(*(layer for block in layers for layer in block))
        return Sandwich(lambda m, h: m.body(h) + torch.randn_like(h), body=body)

    assert_like_eager(build, lambda: (features(2048),), exact=True, tolerance=0)
    plan = lowtide.train_step(build(), "min", exact=True).prepare(features(2048))
    assert kernels(plan)["aten.native_batch_norm"] > 16


def test_a_budget_error_names_a_budget_that_works_and_loses_nothing():
    model, x = Sandwich(lambda m, h: m.norm(h), norm=nn.BatchNorm1d(16)), features(512)
    model.lower[0][3].p = 0.5
    before, generator = state_of(model), torch.get_rng_state()
    with pytest.raises(lowtide.BudgetError, match=r"float32\[512, \d+\] from aten") as caught:
        lowtide.train_step(model, memory=1000)(x)
    assert_close(state_of(model), before)
    assert torch.equal(torch.get_rng_state(), generator)
    minimum = caught.value.minimum_bytes
    assert peak_bytes(lambda: lowtide.train_step(model, memory=minimum)(x)) <= minimum


def test_prepare_leaves_no_trace():
    def count(model, h):
        model.calls += 1
        return model.norm(h + torch.rand(()))

    model, x = Sandwich(count, calls=0, norm=nn.BatchNorm1d(16)), features()
    before, generator = state_of(model), torch.get_rng_state()
    for planned in (lowtide.train_step(model), lowtide.compile(model)):
        assert planned.prepare(x) is planned.plan
        assert "peak" in str(planned.plan)
    assert_close(state_of(model), before)
    assert model.calls == 0 and torch.equal(torch.get_rng_state(), generator)


def test_a_share_becomes_bytes_once():
    model, x = stack()
    step = lowtide.train_step(model, "50%", loss=energy)
    first = step.prepare(x)
    assert first.budget_bytes == pytest.approx(first.plain_peak_bytes / 2, abs=1)
    assert step.prepare(x[:512]).budget_bytes == first.budget_bytes


def test_auto_leaves_room_for_the_optimizer(monkeypatch):
    monkeypatch.setattr(cpu.memory, "free_bytes", lambda: 5 * MIB)
    model, x = stack()
    weights = sum(p.nbytes for p in model.parameters())
    assert lowtide.train_step(model, loss=energy).prepare(x).peak_bytes < 5 * MIB - 2 * weights


@pytest.mark.parametrize(
    ("given", "count"),
    [
        ("1.5GiB", 3 << 29),
        ("1.5 gb", 1_500_000_000),
        ("512M", 1 << 29),
        ("64", 64),
        (2e9, 2 * 10**9),
    ],
)
def test_sizes_as_people_type_them(given, count):
    assert Budget.parse(given).bytes == count


@pytest.mark.parametrize("entry", [lowtide.train_step, lowtide.compile])
@pytest.mark.parametrize("memory", ["lots", 0, -1, True, None, "0%", "", 0.5, float("nan")])
def test_a_bad_budget_is_named(entry, memory):
    with pytest.raises(lowtide.ArgumentError, match=r"memory=.* is not a valid budget"):
        entry(mlp(), memory=memory)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda net, x: net(x), r"must be a real scalar tensor, not torch.float32 \[32, 16\]"),
        (lambda net, x: {"logits": net(x)}, "no `loss` entry"),
        (lambda net, x: net(x).sum().detach(), "nothing is trainable"),
    ],
)
def test_a_bad_loss_is_named_and_loses_nothing(model, cause):
    net = nn.Sequential(mlp(), nn.BatchNorm1d(16))
    before = state_of(net)
    with pytest.raises(lowtide.ArgumentError, match=cause):
        lowtide.train_step(lambda x: model(net, x))(features())
    assert_close(state_of(net), before)


def test_loss_scale_and_further_results():
    model, x = mlp(), features()
    step = lowtide.train_step(model, loss=lambda out: (energy(out), {"best": out.argmax(1)}))
    step.loss_scale = 0.25
    loss, extra = step(x)
    assert_close((loss, extra["best"]), (energy(model(x)), model(x).argmax(1)))
    expected = torch.autograd.grad(energy(model(x)) / 4, list(model.parameters()))
    assert_close([p.grad for p in model.parameters()], list(expected))


def masked_rows(h):
    h = h.clone()
    h[h[:, :, 0] > -9] = torch.ones(2)
    return h


IDS = torch.arange(60_000).flip(0)
VALUE_DEPENDENT = {
    "boolean indexing": lambda h: h[h > -9],
    "masked_select": lambda h: h.masked_select(h > -9),
    "masked_scatter": lambda h: h.masked_scatter(h > -9, h.flip(0)),
    "a write under a mask": masked_rows,
    "unique": lambda h: h[0] * len(IDS.unique(return_inverse=True)[0]),
    "nonzero": lambda h: h[0] * len(IDS.view(30, 20, 100).nonzero()),
    "isin": lambda h: h[0] * torch.isin(IDS, IDS[:5000]).sum(),
    "NumPy": lambda h: h[0] * float(h.detach().transpose(0, 1).numpy().sum()),
}


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("name", VALUE_DEPENDENT)
def test_workspaces_that_depend_on_values_count(name, static):
    weight, x = torch.ones(2, requires_grad=True), torch.randn(256, 64, 2)

    def within(memory):
        return lowtide.train_step(
            lambda x: energy(VALUE_DEPENDENT[name](x * weight)), memory, exact=True, static=static
        )

    with pytest.raises(lowtide.BudgetError) as caught:
        within(1).prepare(x)
    step = within(least := caught.value.minimum_bytes)
    assert least / 3 < peak_bytes(lambda: step(x)) <= least
    assert peak_bytes(lambda: step(x)) <= least


def test_the_minimum_is_not_that_of_a_kernel_too_large_to_measure(tmp_path, monkeypatch):
    monkeypatch.setenv("LOWTIDE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cpu, "LEEWAY_BYTES", 0)
    head, x = nn.Linear(16, 512), features(256)

    def loss(x):
        logits = head(x)
        return logits.logsumexp(1).mean() * logits.detach().logsumexp(0).max().item()

    with pytest.raises(lowtide.BudgetError) as caught:
        lowtide.train_step(loss, "64KiB", exact=True).prepare(x)
    assert caught.value.minimum_bytes <= lowtide.train_step(loss).prepare(x).peak_bytes


@pytest.mark.parametrize("first", ["frontier", "a step that does not fit"])
def test_only_a_step_that_is_planned_fixes_a_share(first):
    step = lowtide.train_step(mlp(8), "60%", loss=energy, exact=True)
    if first == "frontier":
        step.frontier(features(2))
    else:
        with pytest.raises(lowtide.BudgetError):
            step(features(2))
    plan = step.prepare(features(2048))
    assert plan.budget_bytes == pytest.approx(0.6 * plan.plain_peak_bytes, abs=1)


@pytest.mark.parametrize("memory", ["50%", "1800KiB"])
def test_the_peak_with_no_saving_is_never_under_the_plan_s(memory, tmp_path, monkeypatch):
    monkeypatch.setenv("LOWTIDE_CACHE_DIR", str(tmp_path))
    model = nn.Sequential(nn.Conv3d(4, 8, 3, padding=1), nn.ReLU(), nn.Conv3d(8, 8, 3, padding=1))
    x = torch.randn(1, 4, 16, 16, 16)
    plan, whole = (lowtide.train_step(model, m, loss=energy).prepare(x) for m in (memory, "1GiB"))
    assert plan.peak_bytes <= plan.plain_peak_bytes == pytest.approx(whole.peak_bytes, rel=0.1)


@pytest.mark.parametrize("reads", [False, True])
def test_a_refusal_takes_no_more_than_the_budget(reads):
    weight, budget = torch.ones(4096, requires_grad=True), 20 << 20

    def forward(x):
        large = torch.outer(x, weight).sin()
        return large.sum() * (large.sum().item() if reads else 1)

    def refused():
        with pytest.raises(lowtide.BudgetError, match="is read after" if reads else "works"):
            lowtide.train_step(forward, budget, exact=True).prepare(torch.ones(16384))

    assert resident_growth(refused) < 3 * budget  # One tensor is 256 MiB.


SIZED_BY_DATA = {
    "mask": lambda x: x[x > 0],
    "nonzero": lambda x: x.view(4, 4, -1).nonzero(),
    "masked_select": lambda x: x.T.masked_select(x.T > 0),
    "unique": lambda x: x.unique(),
    "unique with inverse": lambda x: x.unique(return_inverse=True)[1],
    "unique_consecutive": lambda x: x.unique_consecutive(return_inverse=True)[1],
    "repeat_interleave": lambda x: torch.repeat_interleave(x[0, :4].long() << 20),
    "bincount": lambda x: (x[0, :4].long() << 22).bincount(x[0, :4].double()),
}


@pytest.mark.parametrize("name", SIZED_BY_DATA)
def test_an_op_that_is_sized_by_data_is_refused_before_it_overruns(name):
    weight, budget = torch.ones(1, requires_grad=True), 20 * MIB
    x = torch.ones(2048, 1024)
    step = lowtide.train_step(lambda x: weight.sum() * len(SIZED_BY_DATA[name](x)), budget)

    def refused():
        torch.ones(1)  # The meter has to see something.
        with pytest.raises(lowtide.BudgetError, match="is read after"):
            step(x)

    assert peak_bytes(refused) <= budget


@pytest.mark.parametrize("static", [False, True])
def test_a_sparse_mask_fits_and_a_later_dense_one_is_refused_in_time(static):
    weight, budget = torch.ones(1, requires_grad=True), 20 * MIB
    step = lowtide.train_step(lambda x: (weight * x[x > 0]).sum(), budget, static=static)
    sparse, dense = torch.eye(2048, 1024), torch.ones(2048, 1024)
    for _ in range(3):
        assert peak_bytes(lambda: step(sparse)) <= budget

    def refused():
        with pytest.raises(lowtide.BudgetError, match="is read after"):
            step(dense)

    assert peak_bytes(refused) <= budget
    assert weight.grad == 3 * 1024


@pytest.mark.parametrize("indices_are", ["given", "from a mask"])
def test_the_minimum_has_room_to_measure_on_dummy_indices(indices_are, tmp_path, monkeypatch):
    monkeypatch.setenv("LOWTIDE_CACHE_DIR", str(tmp_path))
    weight, x = torch.ones(256, requires_grad=True), features(16384, 256)
    places = tuple(column.contiguous() for column in (x > 0).nonzero().unbind(1))

    def loss(x):
        return (x * weight)[places if indices_are == "given" else x > 0].sum()

    with pytest.raises(lowtide.BudgetError, match="works") as caught:
        budget = 8 * MIB if indices_are == "given" else 60 * MIB
        lowtide.train_step(loss, budget, exact=True).prepare(x)
    least = caught.value.minimum_bytes
    step = lowtide.train_step(loss, least, exact=True)
    assert peak_bytes(lambda: step(x)) <= least
    assert_close(weight.grad, x.relu().sum(0))


def test_the_minimum_works_and_is_tight_though_its_kernels_were_not_measured(tmp_path, monkeypatch):
    monkeypatch.setenv("LOWTIDE_CACHE_DIR", str(tmp_path))
    head, x, ids = nn.Linear(16, 4096), features(2048), torch.randint(4096, (2048, 1))

    def loss(x):
        logits = head(x)  # 32 MiB
        return (logits.gather(1, ids)[:, 0] - logits.logsumexp(1)).mean()

    with pytest.raises(lowtide.BudgetError) as caught:
        lowtide.train_step(loss, "4MiB", exact=True).prepare(x)
    least = caught.value.minimum_bytes
    assert least <= 1.05 * lowtide.train_step(loss, least, exact=True).prepare(x).peak_bytes


@pytest.mark.parametrize("option", ["memory", "device_memory"])
def test_a_share_follows_the_largest_step(option):
    def step_of():
        return lowtide.train_step(mlp(), loss=energy, fuse=False, **{option: "70%"})

    step, budgets = step_of(), []
    for rows in (256, 8192, 512):
        step(features(rows))
        step.model.zero_grad()
        budgets.append(step.plan._budgets.device or step.plan._budgets.memory)
    fresh = step_of().prepare(features(8192))._budgets
    assert budgets[0].bytes < budgets[1].bytes == budgets[2].bytes
    assert budgets[1].bytes == pytest.approx((fresh.device or fresh.memory).bytes, rel=0.05)


@pytest.mark.parametrize("names", [("memory", "device_memory"), ("device_memory", "memory")])
def test_a_read_keeps_a_budget_in_bytes_beside_a_share(names):
    def loss(y):
        return y.sum() * (2 if (y @ y.T).detach().flatten().sort().values[5].item() > -9 else 1)

    budgets = dict(zip(names, ("100%", "8MiB"), strict=True))
    step = lowtide.train_step(torch.nn.Linear(8, 8), loss=loss, fuse=False, **budgets)
    step(torch.randn(100, 8))
    with pytest.raises(lowtide.BudgetError, match=f"forward needs {names[1]}="):
        step(torch.randn(2000, 8))


def test_shapes_worked_out_on_the_meta_device_leave_the_budget_where_it_is():
    def loss(y):
        return energy(y) * torch.empty(y.shape, device="meta").stride(0)

    step, x = lowtide.train_step(mlp(4), "min", loss=loss, fuse=False), features(512)
    assert peak_bytes(lambda: step(x)) <= step.plan.peak_bytes
