"""A pipeline gives the whole batch's result, within its budget."""

import copy
import json

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from oracle import Sandwich, energy, features, mlp
from pipelined import Language, assert_gradients, assert_like_one_process, pipelined, tokens
from torch import nn
from torch.testing import assert_close

import lowtide
from benchmarks.meter import peak_bytes
from conformance.ranks import on_ranks, run_ranks
from lowtide.distributed.pipeline import weighting
from lowtide.schedules.orders import SCHEDULES


@on_ranks(2)
def test_every_schedule_with_tied_weights_and_uneven_labels():
    for schedule in ("auto", *SCHEDULES):
        assert_like_one_process(Language(), [tokens(), tokens()], schedule=schedule)


@on_ranks(5)
def test_five_ranks_seven_micro_batches_two_chunks():
    assert_like_one_process(Language(10), [tokens()], schedule="vpp", micro_batches=7)


@on_ranks(2)
def test_shapes_change_and_evaluation_runs_forward_only():
    model = Language()
    step = assert_like_one_process(model, [tokens(7, 6), tokens(5, 9), tokens(2, 3)], chunks=3)
    model.zero_grad()
    batch = tokens(6, 4)
    assert_close(step.evaluate(*batch), model(*batch).detach())
    assert all(p.grad is None for p in model.parameters())


@on_ranks(2)
def test_a_half_precision_sum_may_overflow_in_each_micro_batch():
    class Signed(Sandwich):
        def forward(self, x, advantages):
            total = (self.upper(self.lower(x)).sigmoid() * advantages).sum()
            return {"loss": (total / 64).float().half(), "total": total}

    model, x = Signed().half(), features(256).half().repeat(2, 1)
    advantages = torch.tensor([64.0, -63]).repeat_interleave(256)[:, None].half()
    expected = copy.deepcopy(model)(x, advantages)
    step = pipelined(model, loss=lambda out: (out["loss"], out["total"]))
    assert_close(step(x, advantages), (*expected.values(),), rtol=1e-2, atol=0)


@on_ranks(2)
def test_a_forward_that_seeds_its_draws_is_refused():
    def projected(model, h):
        return h @ torch.randn(16, 16, generator=torch.Generator().manual_seed(7))

    def reseeded(model, h):
        return h + torch.randn(16, generator=model.generator.manual_seed(7))

    for middle in (projected, reseeded):
        step = pipelined(Sandwich(middle, generator=torch.Generator()))
        with pytest.raises(lowtide.LowtideError, match="a generator that the forward seeds"):
            step(features())
    held = torch.Generator().manual_seed(7)
    pipelined(Sandwich(lambda m, h: h + torch.randn(16, generator=m.held), held=held))(features())


def test_replicas_whose_means_have_other_counts_are_refused():
    even, uneven = [[4.0, 64], [4.0, 64]], [[4.0, 64], [1.0, 64]]
    assert weighting.shares(even, [4, 4], may_differ=False) == [0.5, 0.5]
    with pytest.raises(lowtide.CaptureError, match="means over the same elements"):
        weighting.shares(uneven, [4, 4], may_differ=False)


class Skips(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.unused = mlp(4), nn.Linear(2, 2)

    def forward(self, x):
        first = self.layers[0](x)
        gate = first.argmax(1, keepdim=True) > 7
        shaped = first.double()
        second = self.layers[1](first.sin())
        third = self.layers[2](torch.where(gate, second, first))
        return energy(self.layers[3](third) * first + torch.ones_like(shaped).float())


@on_ranks(2)
def test_values_reach_every_later_reader_with_their_types():
    """The sine's operand is read again only by the first chunk's backward, jobs later."""
    for schedule in ("vpp", "zbv"):
        cuts = [f"layers.{i}" for i in (1, 2, 3)]
        step = assert_like_one_process(Skips(), [[features(5)]], schedule=schedule, cuts=cuts)
        assert any("layers.3" in stage for rank in step.plan.ranks for stage in rank.stages)


@pytest.mark.slow
@on_ranks(2)
def test_budgets_hold_and_the_named_minimum_works():
    model, batch = Language(4, 32), tokens(4, 512)
    plain = pipelined(copy.deepcopy(model), schedule="fthenb").prepare(*batch)
    half = assert_like_one_process(copy.deepcopy(model), [batch], memory="50%", schedule="fthenb")
    assert half.plan.peak_bytes <= max(rank.peak_bytes for rank in plain.ranks) / 2 + 1
    with pytest.raises(lowtide.BudgetError, match="on rank") as caught:
        pipelined(model, memory=1000, schedule="zbh1").prepare(*batch)
    least = caught.value.minimum_bytes
    step = assert_like_one_process(model, [batch, batch], memory=least, schedule="zbh1")
    assert step.plan.peak_bytes <= least


@on_ranks(2)
def test_nothing_of_a_micro_batch_outlives_its_last_job():
    peaks = []
    for count in (2, 8):
        step = pipelined(Language(), schedule="1f1b", micro_batches=count)
        batch = tokens(2 * count, 256)
        step(*batch)
        peaks.append(peak_bytes(lambda step=step, batch=batch: step(*batch)))
    assert peaks[1] < 1.3 * peaks[0]


def train_with_dropout(seed, **options):
    torch.manual_seed(0)
    model, batch = Language(dropout=0.3), tokens()
    step = pipelined(model, **options)
    torch.manual_seed(seed)
    losses = [step(*batch), step(*batch)]
    return {"losses": losses} | {name: p.grad for name, p in step.named_parameters()}


def test_draws_follow_from_the_seed_and_not_from_schedule_or_cuts():
    def outcome(ranks, seed, **options):
        shares = run_ranks(ranks, train_with_dropout, seed, **options)
        return {name: item for share in shares for name, item in share.items()}

    expected = outcome(2, 1, schedule="1f1b", cuts=["layers.1"])
    assert_close(outcome(3, 1, schedule="zbv"), expected, rtol=1e-4, atol=1e-5)
    assert len({*map(float, expected["losses"] + outcome(1, 2)["losses"])}) == 4


@on_ranks(2)
def test_a_model_that_couples_samples_needs_consent():
    model, x = Sandwich(lambda self, h: self.norm(h), norm=nn.BatchNorm1d(16)), features(10)
    with pytest.raises(lowtide.CaptureError, match=r"native_batch_norm at .*per_micro_batch=True"):
        pipelined(model)(x)
    reference, step = copy.deepcopy(model), pipelined(model, per_micro_batch=True)
    expected = sum(reference(part) * len(part) / 10 for part in x.split([3, 3, 2, 2]))
    expected.backward()
    assert_close(step(x), expected.detach())
    assert_gradients(step, reference, 1e-4)
    assert_close(dict(model.named_buffers()), dict(reference.named_buffers()))
    contrastive = Sandwich(lambda self, h: (h @ h.T).softmax(1) @ h)
    with pytest.raises(lowtide.CaptureError, match=r"aten\.mm at .* combines the samples"):
        pipelined(contrastive)(x)


class Scored(Language):
    def __init__(self, score):
        super().__init__(2)
        self.score = score

    def forward(self, ids, labels):
        unproven = self.logits(ids)[torch.arange(len(ids))]
        return self.score(self, unproven.mT, labels)


SCORES = [
    lambda _, x, labels: F.cross_entropy(x, labels, reduction="sum"),
    lambda _, x, labels: F.cross_entropy(x, labels, label_smoothing=0.1),
    lambda _, x, labels: (x[:, 0] * (labels >= 0)).sum() / (labels >= 0).sum(),
    lambda self, x, labels: 2 * F.cross_entropy(x, labels) + self.head.weight.square().mean(),
    lambda _, x, labels: x.square().mean(),
]


@pytest.mark.slow
@on_ranks(2)
def test_parts_that_run_on_their_own_are_weighted_as_their_loss_demands():
    for score in SCORES:
        assert_like_one_process(Scored(score), [tokens()], 1e-4, per_micro_batch=True)
    mixed = Scored(lambda _, x, labels: x.mean() + F.cross_entropy(x, labels))
    with pytest.warns(match="may not give the whole batch's loss"):
        pipelined(mixed, per_micro_batch=True)(*tokens())


class Recurrent(nn.Module):
    """The sequence comes first, and the positions are as many as the samples."""

    def __init__(self):
        super().__init__()
        self.places, self.cell, self.head = nn.Embedding(4, 16), nn.GRU(16, 16), mlp(1)

    def forward(self, x, positions):
        return energy(self.head(self.cell(x + self.places(positions))[0]))


@on_ranks(2)
def test_the_batch_s_axis_is_found_among_others_of_its_length():
    batch = [torch.randn(4, 8, 16)[:, ::2], torch.arange(4)[:, None].expand(4, 4)]
    assert assert_like_one_process(Recurrent(), [batch]).plan.micro_batches == 4
    model = Sandwich(
        lambda self, h: (h + self.places(self.at)).cumsum(1), places=nn.Embedding(4, 16)
    )

    def placed(x, positions):
        model.at = positions
        return model(x)

    for samples in (1, 4):
        batch = torch.randn(samples, 4, 16), torch.arange(4)
        assert_close(pipelined(placed)(*batch), placed(*batch).detach())


@on_ranks(2)
def test_tensors_left_on_the_model_become_the_whole_batch_s():
    def remember(self, h):
        self.last, self.level = h.detach(), 0.9 * self.level + h.detach().mean()
        return h

    model = Sandwich(remember, level=torch.ones(()))
    reference, step = copy.deepcopy(model), pipelined(model, memory="90%", schedule="fthenb")
    for run in (step.evaluate, step, step):
        assert_close(run(x := features(4096)), reference(x).detach())
        assert_close((model.last, model.level), (reference.last, reference.level))


@on_ranks(2)
def test_further_results_are_the_whole_batch_s():
    model, (ids, labels) = Language(), tokens()

    def loss(logits):
        value = F.cross_entropy(logits.mT, labels)
        return value, {"logits": logits, "right": (logits.argmax(2) == labels).sum()}

    assert_close(pipelined(model.logits, loss=loss)(ids), loss(model.logits(ids)))


@on_ranks(2)
def test_half_precision_and_autocast():
    assert_like_one_process(Language(2).bfloat16(), [tokens(), tokens()], tolerance=5e-2)
    with torch.autocast("cpu"):
        assert_like_one_process(Language(2), [tokens()], tolerance=5e-2)


@on_ranks(2)
def test_the_optimizer_and_clipping():
    model, batch = Language(), tokens()
    reference, inside = copy.deepcopy(model), copy.deepcopy(model)
    step = pipelined(model)
    step.loss_scale = 0.5
    step(*batch)
    (reference(*batch) / 2).backward()
    assert_close(step.clip_grad_norm_(0.1), nn.utils.clip_grad_norm_(reference.parameters(), 0.1))
    assert_gradients(step, reference)

    reference.zero_grad()
    optimizer = torch.optim.SGD(reference.parameters(), 0.01, momentum=0.9)
    step = pipelined(inside, optimizer=torch.optim.SGD(inside.parameters(), 0.01, momentum=0.9))
    for _ in range(2):
        step(*batch)
        reference(*batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    whole = step.state_dict()
    assert_close(whole, reference.state_dict() if dist.get_rank() == 0 else {})


@pytest.mark.slow
@on_ranks(4)
def test_two_replicas_of_two_stages():
    mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "pp"))
    for model in (Language(), *map(Scored, SCORES[:3])):
        reference = copy.deepcopy(model)
        step = pipelined(model, group=mesh, micro_batches=2, per_micro_batch=True)
        for sizes in ([5, 3], [6, 2]):
            batch = tokens(8)
            loss = step(*(each.split(sizes)[mesh.get_local_rank("dp")] for each in batch))
            (expected := reference(*batch)).backward()
            assert_close(loss, expected.detach())
            assert_gradients(step, reference, 1e-4)


@on_ranks(2)
def test_a_real_step_has_a_trace(tmp_path):
    step, path = pipelined(Language(), schedule="zbh1"), tmp_path / str(dist.get_rank())
    step(*tokens())
    step.save_trace(path)
    jobs = [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]
    assert {(job["tid"], job["cat"]) for job in jobs} == {(r, k) for r in (0, 1) for k in "FBWO"}


@pytest.mark.slow
def test_a_model_without_weights_is_simulated_on_64_ranks(tmp_path):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(64)))
    x, fast = torch.empty(128, 512, 1024), lowtide.Hardware(1e12, 1e15, 1e15, 0)
    options = {"ranks": 64, "loss": torch.mean, "pipeline": lowtide.Pipeline("1f1b", 128)}
    plan = lowtide.simulate(model, x, hardware=fast, **options)
    assert plan.idle_share == pytest.approx(63 / (128 + 63), abs=0.02)
    assert plan.seconds == pytest.approx((128 + 63) * 3 * 2 * 512 * 1024**2 / 1e12, rel=0.05)
    assert plan.ranks[1].peak_bytes > 5 * plan.ranks[-1].peak_bytes
    assert all(p.is_meta for p in model.parameters())
    plan.save_trace(tmp_path / "trace.json")
    assert len(json.loads((tmp_path / "trace.json").read_text())["traceEvents"]) == 64 * 257


def test_a_heavy_tied_head_does_not_leave_all_weights_on_one_rank():
    model = nn.Sequential(nn.Embedding(9000, 16), mlp(2), nn.Linear(16, 9000, bias=False))
    model[2].weight, ids = model[0].weight, torch.zeros(4, 64, dtype=torch.long)
    options = {"hardware": lowtide.Hardware(1e11, 1e10, 1e9), "pipeline": lowtide.Pipeline("1f1b")}
    plan = lowtide.simulate(model, ids, ranks=2, loss=energy, **options)
    assert plan.ranks[0].weight_bytes < sum(p.nbytes for p in model.parameters())


def test_cuts_let_the_weights_fit_their_devices():
    model = nn.Sequential(nn.Embedding(4000, 64), *(nn.Linear(64, 64) for _ in range(48)))

    def plan(size):
        pipeline = lowtide.Pipeline("1f1b", 4, device_memory=size)
        hardware, ids = lowtide.Hardware(1e11, 1e10, 1e9), torch.zeros(4, 32, dtype=torch.long)
        return lowtide.simulate(
            model, ids, ranks=2, hardware=hardware, pipeline=pipeline, loss=energy
        )

    assert plan("4.5MiB").ranks[0].weight_bytes < plan("1GiB").ranks[0].weight_bytes
    with pytest.raises(lowtide.ArgumentError, match="Use more ranks"):
        plan("3MiB")
