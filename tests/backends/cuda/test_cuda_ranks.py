"""Trainer, DDP and pipelines on CUDA. Each rank has a device of its own."""

import copy
import itertools
import os
import sys
import time

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from oracle import Sandwich, features
from pipelined import Language, assert_gradients, pipelined, tokens
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import lowtide
from benchmarks.meter import device_peaks
from conformance.ranks import on_ranks, run_ranks

two_devices = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two devices")


def trained(kind, folder, precision):
    hf.set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=1, vocab_size=64, **sizes))
    args = hf.TrainingArguments(
        folder,
        max_steps=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=1.0,
        save_strategy="no",
        dataloader_pin_memory=False,
        disable_tqdm=True,
        **{precision: True},
    )
    args._n_gpu, args._setup_devices = 1, args.distributed_state.device  # As on a later rank.
    torch.cuda.set_device(args.device)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (8, 12))]
    kind(model, args, train_dataset=rows).train()
    assert str(model.device) == os.environ["ACCELERATE_TORCH_DEVICE"]
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


def both_trainers(folder, precision, device):
    dist.destroy_process_group()
    os.environ["ACCELERATE_TORCH_DEVICE"] = device
    return [trained(kind, folder, precision) for kind in (hf.Trainer, lowtide.hf.Trainer)]


@pytest.mark.parametrize(("precision", "index"), [("bf16", 0), ("fp16", -1)])
def test_trainer(tmp_path, precision, index):
    device = f"cuda:{index % torch.cuda.device_count()}"
    ((expected, actual),) = run_ranks(1, both_trainers, str(tmp_path), precision, device)
    assert_close(actual, expected, rtol=0.02, atol=3e-3)


@two_devices
@on_ranks(2)
def test_ddp():
    group = dist.new_group(backend="nccl" if torch.version.cuda else "mock_nccl")
    model, batches = Sandwich().cuda(), features(64).cuda().chunk(2)
    expected = torch.autograd.grad(sum(map(model, batches)) / 2, list(model.parameters()))
    for wrap in (lowtide.train_step, None):
        twin = copy.deepcopy(model)
        inner = twin if wrap else lowtide.compile(twin, "min")
        replica = DistributedDataParallel(inner, [torch.cuda.current_device()], process_group=group)
        x = batches[dist.get_rank()]
        wrap(replica, "min")(x) if wrap else replica(x).backward()
        assert_close([p.grad for p in twin.parameters()], list(expected))


@two_devices
@pytest.mark.parametrize("schedule", ["1f1b", "zbv"])
@on_ranks(2)
def test_a_pipeline_trains_saves_and_loads(schedule, tmp_path):
    model, batch = Language().cuda(), [each.cuda() for each in tokens()]
    reference, losses = copy.deepcopy(model), []
    step = pipelined(model, schedule=schedule)
    assert device_peaks(lambda: losses.append(step(*batch)))[0] <= step.plan.peak_bytes
    (expected := reference(*batch)).backward()
    assert_close(losses[0], expected.detach())
    assert_gradients(step, reference)
    assert not torch.cuda.memory_reserved(1 - torch.cuda.current_device())

    step.save(tmp_path)
    resumed = pipelined(Language().cuda(), schedule=schedule)
    resumed.prepare(*batch)
    resumed.load(tmp_path)
    assert_close(resumed.evaluate(*batch), expected.detach())


@two_devices
@on_ranks(2)
def test_a_rank_that_fails_wakes_one_that_waits_on_nccl():
    from lowtide.distributed.pipeline.runtime import Runtime

    step, batch = pipelined(Language().cuda(), timeout=200), [each.cuda() for each in tokens()]
    step(*batch)
    start = time.monotonic()
    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == 0:
            patch.setattr(Runtime, "_run", lambda self, job: 1 / 0)
        with pytest.raises(lowtide.PipelineError, match=r"rank 0 failed.*ZeroDivisionError"):
            step(*batch)
    assert time.monotonic() - start < 100, "it waited for the timeout"


def logged_and_waited(folder):
    """Each trainer's log, and its waits in the ten steps between two logs. One loss is NaN."""
    dist.destroy_process_group()
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cuda:0"
    mock, found = sys.modules["conformance.mockcuda"], []

    class Counting(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            waits[state.global_step] = mock.waits()

    def collate(rows):
        length = next(lengths)
        ids = torch.stack([row["input_ids"][:length] for row in rows])
        mask = (torch.arange(length) < torch.tensor([[length], [5]])).long()
        labels = ids.masked_fill((mask == 0) | (length == 17), -100)
        return {"input_ids": ids, "attention_mask": mask, "labels": labels}

    for kind in (hf.Trainer, lowtide.hf.Trainer):
        hf.set_seed(0)
        waits, lengths = {}, itertools.cycle([30, 29, 28, 27, *range(26, 6, -1)])
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
        model = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=1, vocab_size=64, **sizes))
        options = {"save_strategy": "no", "dataloader_pin_memory": False, "disable_tqdm": True}
        args = hf.TrainingArguments(
            folder, max_steps=22, per_device_train_batch_size=2, logging_steps=11, **options
        )
        args._n_gpu, args._setup_devices = 1, args.distributed_state.device
        rows = [{"input_ids": row} for row in torch.randint(64, (64, 30))]
        trainer = kind(model, args, collate, rows, callbacks=[Counting()])
        trainer.train()
        found.append(
            ([row["loss"] for row in trainer.state.log_history[:2]], waits[22] - waits[12])
        )
    return found


def test_trainer_waits_for_nothing_between_two_logs(tmp_path, mock):
    (((expected, eager_waits), (actual, waits)),) = run_ranks(1, logged_and_waited, str(tmp_path))
    assert_close(actual, expected, rtol=1e-3, atol=0)
    assert eager_waits >= 10 and waits == 0
