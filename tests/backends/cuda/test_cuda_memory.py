"""Budgets on CUDA: libraries' workspaces, the allocator's rules, and running out all the same."""

import gc
import random
from functools import partial

import pytest
import torch
from oracle import FORMS, Sandwich, energy, features, mlp
from torch import nn
from torch.profiler import ProfilerActivity, profile

import lowtide
from benchmarks.meter import MIB, device_peaks
from lowtide.backends import backend_for
from lowtide.backends.cuda import allocator
from lowtide.compiler.options import Options
from lowtide.cost import store, table
from lowtide.ir.metering import can_meter
from lowtide.runtime.immediate import evaluate
from lowtide.runtime.step import Step
from lowtide.target import AllocatorRules, allocated


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    """A cached cost would hide a fault in measuring."""
    monkeypatch.setenv("LOWTIDE_CACHE_DIR", str(tmp_path))


@pytest.fixture
def new_stream():
    """cuBLAS has no workspace for it yet, as in a new process."""
    with torch.cuda.stream(torch.cuda.Stream()):
        yield


@pytest.fixture
def capacity(mock):
    def leave(nbytes):
        gc.collect()
        torch.cuda.empty_cache()
        mock.set_capacity(torch.cuda.memory_reserved() + nbytes)

    yield leave
    mock.set_capacity(8 << 30)


def large():
    return mlp(6, 256).cuda(), features(4096, 256).cuda()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("is_profiled", [False, True])
def test_a_first_step_counts_the_workspaces_that_it_makes(form, is_profiled, new_stream):
    (model, x), budget = large(), (150 if is_profiled else 120) * MIB
    step = form(lambda x: energy(model(x)), memory=budget, fuse=False)

    def run():
        if not is_profiled:
            return step(x)
        with profile(activities=[ProfilerActivity.CPU]):
            step(x)

    assert 32 * MIB < device_peaks(run)[0] <= budget


def test_a_workspace_that_exists_costs_nothing_and_is_no_kernel_s_own(new_stream):
    model, x = Sandwich().cuda(), features().cuda()
    first, second = (lowtide.train_step(model).prepare(x) for _ in range(2))
    assert 4 * MIB < first.peak_bytes < 70 * MIB and second.peak_bytes < MIB
    assert (
        max(
            cost.workspace
            for cost in store.load(store.path_for(backend_for(x.device).target())).values()
        )
        < MIB
    )


def test_nothing_but_a_workspace_is_taken_for_one():
    """Or the `minimum_bytes` of one try would be too low for the next."""
    model, x = nn.Linear(16, 16).cuda(), features().cuda()
    peaks = [
        lowtide.compile(model, "1MiB" if i else "1GiB").prepare(x).peak_bytes for i in range(9)
    ]
    assert len(set(peaks[1:])) == 1


def test_the_columns_of_one_matrix_are_measured_within_the_budget():
    model, x = nn.Linear(32, 32).cuda(), features(1024, 32).cuda()

    def loss(x):
        return energy(torch.stack(model(x).tanh().unbind(1)[::-1]))

    loss(x).backward()  # cuBLAS takes its workspaces.
    step = lowtide.train_step(loss, MIB, fuse=False, exact=True)
    assert device_peaks(lambda: step(x))[0] <= MIB


def test_a_share_is_of_what_a_plan_can_save(new_stream):
    model, x = mlp(8).cuda(), features(2048).cuda()
    cold, warm = (lowtide.train_step(model, "50%", loss=energy).prepare(x) for _ in range(2))
    assert cold.plain_peak_bytes > 2 * warm.plain_peak_bytes
    assert cold.plain_peak_bytes - cold.budget_bytes == warm.plain_peak_bytes // 2


@pytest.mark.parametrize(
    "settings", ["", "roundup_power2_divisions:[4:2,>:4]", "max_split_size_mb:21"]
)
def test_the_budget_holds_under_the_allocator_s_settings(settings):
    model, x = mlp(2, 264).cuda(), features(11_000, 264).cuda()
    try:
        torch._C._accelerator_setAllocatorSettings(settings)
        step = lowtide.train_step(model, "min", loss=energy, exact=True)
        step.prepare(x)
        torch.empty(40 * MIB, dtype=torch.uint8, device="cuda")  # An oversize block to reuse.
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        step(x)
        assert torch.cuda.max_memory_allocated() - before <= step.plan.peak_bytes
        for size in (random.Random(i).randrange(1, 50 * MIB >> i % 12) for i in range(48)):
            before = torch.cuda.memory_allocated()
            tensor = torch.empty(size, dtype=torch.uint8, device="cuda")
            taken = torch.cuda.memory_allocated() - before
            assert AllocatorRules.current().rounded(size) <= taken
            assert taken <= allocated(size, tensor.device)
            del tensor
    finally:
        torch._C._accelerator_setAllocatorSettings("")


def test_a_setting_that_the_allocator_has_not_read_is_ignored(monkeypatch):
    torch.empty(1, device="cuda")
    rules = AllocatorRules.current()
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", f"expandable_segments:{rules.has_gaps}")
    assert AllocatorRules.current() == rules


def test_the_budget_holds_with_an_allocator_that_the_profiler_cannot_see(mock, request):
    model, x = Sandwich(lambda m, h: h.sort(0).values[h[:, 0] > 0]).cuda(), features(2048).cuda()
    model(x).backward()
    can_meter.cache_clear()
    request.addfinalizer(can_meter.cache_clear)
    with mock.unreported_allocations():
        step, before = lowtide.train_step(model, "min", fuse=False), torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        step(x)
        assert torch.cuda.max_memory_allocated() - before <= step.plan.peak_bytes
        assert "workspaces are overestimated" in str(step.plan)
    assert not store.load(store.path_for(backend_for(x.device).target()))


def test_the_simulation_runs_out_of_memory_where_the_allocator_does(capacity):
    outcomes, device = set(), "cuda"
    for seed in range(8):
        chance, trace, live = random.Random(seed), [], []
        for number in range(60):
            trace.append((number, 512 * chance.randrange(4096, 80_000)))
            live.append(trace[-1])
            trace += [live.pop(chance.randrange(len(live)))] if len(live) > 5 else []
        capacity(0)
        blockers = []  # They fill the gaps that earlier tests have left.
        with pytest.raises(torch.OutOfMemoryError):
            while True:
                blockers.append(torch.empty(2 * MIB, dtype=torch.uint8, device=device))
        capacity(room := 200 * MIB)
        tensors, fits = {}, True
        try:
            for number, size in trace:
                if tensors.pop(number, None) is None:
                    tensors[number] = torch.empty(size, dtype=torch.uint8, device=device)
        except torch.OutOfMemoryError:
            fits = False
        assert (allocator.reserved_peak(trace, room) <= room) == fits
        outcomes.add(fits)
        del tensors, blockers
    assert outcomes == {False, True}


@pytest.mark.parametrize("free", [70, 130])
def test_auto_leaves_room_for_the_gaps_between_blocks(capacity, free):
    model, x = mlp(6, 300).cuda(), features(5000, 300).cuda()
    energy(model(x[:2])).backward()
    model.zero_grad()
    capacity(free * MIB)
    step = lowtide.train_step(model, loss=energy, fuse=False)
    for _ in range(2):
        step(x)
    assert free * MIB / 3 < step.plan.budget_bytes < free * MIB


@pytest.mark.parametrize(
    ("seed", "card"), [*enumerate(["is the budget", "is larger", "is all there is to go by"])]
)
def test_reserved_bytes_stay_within_the_budget_at_every_size(capacity, card, seed):
    chance, budget = random.Random(seed), 160 * MIB
    model = mlp(4, width := chance.randrange(300, 500)).cuda()
    energy(model(features(2, width).cuda())).backward()
    model.zero_grad()
    capacity(budget if card != "is larger" else 8 << 30)
    before = torch.cuda.memory_reserved()
    options = {} if card == "is all there is to go by" else {"device_memory": budget}
    optimizer = torch.optim.AdamW(model.parameters())
    step = lowtide.train_step(model, loss=energy, optimizer=optimizer, fuse=False, **options)
    torch.cuda.reset_peak_memory_stats()
    for _ in range(7):
        step(features(chance.randrange(3000, 9000), width).cuda())
        assert torch.cuda.max_memory_reserved() - before <= budget
    assert torch.cuda.max_memory_allocated() > budget / 2


def test_the_budget_that_an_error_names_has_room_for_gaps(capacity):
    model, x = mlp(2, 128).cuda(), features(60_000, 128).cuda()
    step = partial(lowtide.train_step, model, loss=energy, exact=True, fuse=False)
    with pytest.raises(lowtide.BudgetError, match="gaps between tensors") as caught:
        step(device_memory="130MiB")(x)
    capacity(caught.value.minimum_bytes)
    step(device_memory=caught.value.minimum_bytes)(x)


def test_running_out_of_memory_says_where_it_went(capacity):
    model, x = large()
    step = lowtide.train_step(model, "1GiB", loss=energy, fuse=False)
    step.prepare(x)
    capacity(40 * MIB)
    with pytest.raises(torch.OutOfMemoryError, match=r"tensors take.*reserved.*others.*memory="):
        step(x)


def test_cudnn_does_not_search_for_algorithms_within_a_step():
    seen = []

    @torch.library.custom_op("lowtide_tests::flag", mutates_args=())
    def flag(x: torch.Tensor) -> torch.Tensor:
        seen.append(torch.backends.cudnn.benchmark)
        return x.clone()

    flag.register_fake(torch.empty_like)
    model = Sandwich(lambda m, h: h + flag(h.detach())).cuda()
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        with pytest.warns(UserWarning, match="cudnn.benchmark is off"):
            lowtide.train_step(model)(features().cuda())
        assert torch.backends.cudnn.benchmark and seen and not any(seen)


def test_costs_are_kept_apart_by_what_changes_a_kernel():
    q = torch.randn(1, 2, 16, 8, device="cuda")
    attend = nn.functional.scaled_dot_product_attention
    programs = [lowtide.capture(lambda q, p=p: attend(q, q, q, dropout_p=p), q) for p in (0.0, 0.1)]
    keys = [[table._describe(op, str).partition("rng")[0][:-2] for op in p.ops] for p in programs]
    assert keys[0] != keys[1]
    usual = store.path_for(backend_for(q.device).target())
    for changed in ({"deterministic": True, "allow_tf32": False}, {"allow_tf32": True}):
        with torch.backends.cudnn.flags(enabled=True, **changed):
            assert store.path_for(backend_for(q.device).target()) != usual


def test_updates_go_in_parts_that_are_worth_a_launch(monkeypatch):
    model, calls = nn.Linear(2048, 2048, bias=False).cuda(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    step = lowtide.train_step(model, loss=energy, optimizer=optimizer)
    monkeypatch.setattr(optimizer, "step", lambda update=optimizer.step: calls.append(update()))
    assert device_peaks(lambda: step(features(4, 2048).cuda()))[0] <= step.plan.peak_bytes + MIB
    assert len(calls) == 1


def test_device_memory_bounds_weights_state_and_update():
    plans = []

    def train(device_memory):
        model, x = mlp(2, 128).to("cuda", torch.bfloat16), features(512, 128)
        options = {"max_grad_norm": 1.0, "master_weights": True, "fuse": False}
        optimizer = torch.optim.AdamW(model.parameters())
        step = lowtide.train_step(
            model, loss=energy, device_memory=device_memory, optimizer=optimizer, **options
        )
        for _ in range(2):
            step(x.to("cuda", torch.bfloat16))
        plans.append(step.plan)

    train("min")  # It also makes cuBLAS take its workspace.
    budget = plans[0].device_peak_bytes
    assert device_peaks(lambda: train(budget))[0] <= plans[1].device_peak_bytes <= budget


def test_predictions_that_do_not_fit_leave_the_device_in_pieces():
    model, x, budget = nn.Linear(64, 8192).cuda(), features(1024, 64).cuda(), 12 * MIB
    expected, found = model(x).cpu(), []

    def predict():
        with torch.no_grad():
            call = (step := Step(model, Options(budget))).record(model, model, (x,), {})
            evaluate(step, call, may_leave=True)
            found.append(call.bindings.result)

    assert device_peaks(predict)[0] <= budget < expected.nbytes
    torch.testing.assert_close(found[0], expected)


def test_one_tight_moment_does_not_lower_auto_for_good(capacity):
    model, x = mlp(2, 200).cuda(), features(12_000, 200).cuda()
    energy(model(x[:2])).backward()
    capacity(220 * MIB)
    step = lowtide.train_step(model, loss=energy, exact=True, fuse=False)
    step(x)
    torch.cuda.empty_cache()
    others = torch.empty(190 * MIB, dtype=torch.uint8, device="cuda")
    with pytest.raises(lowtide.BudgetError):
        step(x)
    del others
    step(x)
