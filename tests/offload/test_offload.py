"""Training from a disk gives eager's results."""

import copy
import random
import time
from functools import partial

import pytest
import torch
import transformers
from offloaded import (
    KIB,
    WIDTH,
    assert_close,
    batch,
    built,
    contents,
    eager_history,
    fused_adamw,
    history,
    planned,
    stack,
)
from oracle import energy
from safetensors.torch import save_file
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel

import lowtide
from conformance.ranks import run_ranks
from lowtide.offload import store_of
from lowtide.offload.files import DirectFile, ScratchFile

BUDGET = 1500 * KIB


@pytest.fixture
def disk(tmp_path):
    return lowtide.Offload(disk=tmp_path / "scratch")


@pytest.fixture
def slow_disk(monkeypatch):
    """Each transfer starts after a random delay."""
    delays = random.Random(0)

    def delayed(method):
        return lambda *args: (time.sleep(delays.random() ** 8 * 4e-3), method(*args))

    monkeypatch.setattr(DirectFile, "read", delayed(DirectFile.read))
    monkeypatch.setattr(ScratchFile, "write", delayed(ScratchFile.write))


def away(model):
    return [p for p in model.parameters() if store_of(p)]


@pytest.mark.parametrize(
    ("make", "clip", "parts"),
    [
        (fused_adamw, 0.1, 2),
        (partial(optim.SGD, lr=0.1, momentum=0.9), None, 1),
        (optim.Adafactor, 0.1, 1),
    ],
)
def test_results_are_eager_s_however_slow_the_disk(disk, slow_disk, make, clip, parts):
    budget = 3 * BUDGET // 2 if make is optim.Adafactor else BUDGET
    model, optimizer, step = planned(disk, budget, make=make, max_grad_norm=clip, exact=True)
    expected = eager_history(make=make, clip=clip, parts=parts, steps=2)
    assert_close(history(model, optimizer, step, parts=parts, steps=2), expected, 1e-7)
    assert away(model) and step.plan.device_peak_bytes <= budget
    assert all(part in str(step.plan) for part in ("disk weights", "buffers for transfers"))
    assert not list(disk.disk.iterdir())


def test_split_steps_of_changing_size_and_gradients_that_the_user_keeps(disk):
    model, _, step = planned(disk, 2 * BUDGET, partial(stack, 3), optimizer=None)
    reference, kept, expected = copy.deepcopy(model), [], []
    for number, rows in enumerate([1024, 1024, 896, 768]):
        step(batch(number, rows=rows))
        energy(reference(batch(number, rows=rows))).backward()
        if number:
            kept.append([p.grad for p in model.parameters()])
            expected.append([p.grad for p in reference.parameters()])
            model.zero_grad(), reference.zero_grad()
    assert away(model)
    assert_close(kept, expected)


def test_with_room_for_everything_nothing_moves(disk):
    model, _, step = planned(disk, "1GiB", partial(stack, 2))
    step(batch(0))
    assert not away(model) and not step.plan._details.code.moves
    model, _, tight = planned(disk, step.plan.device_peak_bytes + 64 * KIB, partial(stack, 2))
    tight(batch(0))
    assert not away(model) and not tight.plan._details.code.moves


def test_the_error_names_a_budget_that_works(disk):
    with pytest.raises(lowtide.BudgetError, match=r"device_memory=\d+ works") as caught:
        planned(disk, 100 * KIB, partial(stack, 2), exact=True)[2](batch(0))
    step = planned(disk, caught.value.minimum_bytes, partial(stack, 2), exact=True)[2]
    assert step.prepare(batch(0)).device_peak_bytes <= caught.value.minimum_bytes
    with pytest.raises(lowtide.BudgetError, match="offloads only to disk="):
        planned(lowtide.Offload("1GiB"), 100 * KIB, partial(stack, 1), exact=True)[2](batch(0))


class Awkward(nn.Module):
    """It reads a value, writes a weight, has a sparse gradient, a hook, an alias and a tie."""

    def __init__(self):
        super().__init__()
        self.body, self.table = stack(5), nn.Embedding(64, WIDTH, sparse=True)
        self.body[1][1].weight = self.body[0][1].weight
        self.body[2][1].weight.register_hook(lambda gradient: 2 * gradient)
        self.register_buffer("alias", self.body[2][4].weight.detach()[0, :WIDTH])
        self.register_buffer("running", torch.ones(WIDTH, WIDTH))
        self.unused = nn.Parameter(torch.ones(WIDTH, WIDTH))

    def forward(self, x):
        self.running.mul_(0.5)
        h = self.body(x + self.table(torch.arange(len(x)) % 64) + self.alias) @ self.running
        return h / max(h.abs().max().item(), 1)


def test_an_awkward_model(disk):
    make = partial(optim.SGD, lr=0.1)
    model, optimizer, step = planned(disk, 2100 * KIB, Awkward, make, exact=True)
    assert_close(history(model, optimizer, step), eager_history(Awkward, make))
    assert away(model) and not store_of(model.table.weight)


def test_master_weights_and_state_that_the_user_loads(disk):
    build, x = lambda: stack(3).bfloat16(), batch(0).bfloat16()
    options = {"build": build, "make": optim.AdamW, "master_weights": True, "exact": True}
    outcomes = []
    for offload, budget in ((disk, BUDGET), (None, None)):
        model, optimizer, step = planned(offload, budget, **options)
        step(x)
        for state in optimizer.state.values():
            state.update(copy.deepcopy(state))
        step(x)
        assert all(store_of(optimizer.state[p]["master_weight"]) for p in away(model))
        outcomes.append((contents(model, optimizer), bool(away(model))))
    assert outcomes[0][1]
    assert_close(outcomes[0][0], outcomes[1][0], 0)


def from_meta(disk, build=stack, make=fused_adamw):
    with torch.device("meta"):
        model = build()
    optimizer = make([p for p in model.parameters() if p.requires_grad])
    options = {"loss": energy, "optimizer": optimizer, "fuse": False, "exact": True}
    return (
        model,
        optimizer,
        lowtide.train_step(model, device_memory=BUDGET, offload=disk, **options),
    )


@pytest.mark.parametrize("make", [fused_adamw, optim.Adagrad])
def test_a_checkpoint_resumes_to_the_same_losses(disk, tmp_path, make):
    build = partial(stack, 3)
    save_file(built(build, make, "cpu")[0].state_dict(), tmp_path / "model.safetensors")
    model, optimizer, step = from_meta(disk, build, make)
    with pytest.raises(lowtide.ArgumentError, match=r"step\.load"):
        step(batch(0))
    step.load(tmp_path)
    losses = [step(batch(0))]
    step.save(tmp_path / "checkpoint", optimizer)
    model, optimizer, step = from_meta(disk, build, make)
    step.load(tmp_path / "checkpoint", optimizer)
    losses += [step(batch(0)), step(batch(0))]
    plain = planned(None, None, build, make, exact=True)[2]
    assert away(model) and losses == [plain(batch(0)) for _ in losses]


def partly_frozen():
    model = stack(8)
    model[1:].requires_grad_(False)
    return model


def test_frozen_weights_are_read_from_their_own_file_which_is_never_written(disk, tmp_path):
    reference, eager = built(partly_frozen, fused_adamw, "cpu")
    save_file(reference.state_dict(), path := tmp_path / "model.safetensors")
    model, _, step = from_meta(disk, partly_frozen)
    step.load(path)
    saved, weight = path.read_bytes(), model[-1][1].weight
    assert store_of(weight).is_borrowed(weight)
    for number in range(3):
        loss = energy(reference(batch(number)))
        loss.backward(), eager.step(), eager.zero_grad()
        assert step(batch(number)) == loss
        for each in (model, reference):
            each[-1][1].weight.data[3].add_(1)  # As in merging an adapter.
    assert path.read_bytes() == saved and not store_of(weight).is_borrowed(weight)
    with open(path, "r+b") as file:
        file.write(saved)
    with pytest.raises(lowtide.OffloadError, match="was overwritten"):
        step(batch(0))


class Doubling:
    """A Trainer's override that changes the gradients before they are clipped."""

    def training_step(self, model, *args):
        loss = super().training_step(model, *args)
        for parameter in model.parameters():
            parameter.grad.mul_(2)
        return loss


@pytest.mark.parametrize(("mixins", "parts"), [((), 2), ((Doubling,), 1)])
def test_trainer_clips_accumulates_and_evaluates(disk, tmp_path, mixins, parts):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=4, vocab_size=256, use_cache=False
    )
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(256, (8, 16))]
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": parts}
    settings |= {"max_grad_norm": 0.1, "logging_steps": 1, "report_to": [], "use_cpu": True}
    arguments = partial(transformers.TrainingArguments, tmp_path, max_steps=2, **settings)
    ours, outcomes = {"device_memory": BUDGET, "offload": disk, "exact": True}, []
    for base, options in ((transformers.Trainer, {}), (lowtide.hf.Trainer, ours)):
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(config)
        kind = type("Trainer", (*mixins, base), {})
        trainer = kind(model, arguments(), train_dataset=rows, **options)
        trainer.train()
        norms = [row["grad_norm"] for row in trainer.state.log_history[:2]]
        outcomes.append((dict(model.state_dict()), norms, trainer.evaluate(rows)["eval_loss"]))
    assert all(store_of(trainer.optimizer.state[p]["exp_avg"]) for p in away(model)) and away(model)
    assert_close(*outcomes)


def test_a_view_that_a_moved_weight_has_left_behind_is_refused(disk):
    model, _, step = planned(disk, BUDGET, partial(stack, 3), loss=lambda y: energy(y @ views[0].T))
    model.register_buffer("table", torch.ones_like(model[2][1].weight).repeat(16, 1))
    views = [model.table[:8]]
    with pytest.raises(lowtide.ArgumentError, match="Take the view in the forward"):
        step(batch(0)), step(batch(0))


def under_ddp(folder):
    (model, _), (reference, _) = (built(partly_frozen, fused_adamw, "cpu") for _ in range(2))
    options = {"offload": lowtide.Offload(disk=folder), "loss": energy, "exact": True}
    step = lowtide.train_step(DistributedDataParallel(model), device_memory=2500 * KIB, **options)
    step(batch(torch.distributed.get_rank()))
    sum(energy(reference(batch(rank))) / 2 for rank in range(2)).backward()
    assert_close(*([p.grad for p in each[0].parameters()] for each in (model, reference)))
    return away(model) and not any(p.requires_grad for p in away(model))


@pytest.mark.slow
def test_under_ddp_only_frozen_weights_move(tmp_path):
    assert run_ranks(2, under_ddp, str(tmp_path)) == [True] * 2
