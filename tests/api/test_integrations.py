"""Trainer, Accelerate, Lightning and DDP give what they give without lowtide."""

import copy
import os

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from accelerate.state import AcceleratorState
from oracle import Sandwich, energy, features, mlp
from sharded import sharded
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import lowtide
from conformance.ranks import on_ranks
from examples import loops
from lowtide.ir.metering import peak_of

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def fresh_accelerate(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def padded(rows):
    ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": ids != 0, "labels": ids.masked_fill(ids == 0, -100)}


def trainer(kind, folder, bf16=False, wrap=lambda model: model, **options):
    hf.set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    base = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=1, vocab_size=2048, **sizes))
    lora = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, init_lora_weights=False)
    rows = [{"input_ids": torch.randint(1, 2048, (n,)), "unused": n} for n in range(20, 68, 2)]
    args = hf.TrainingArguments(
        folder,
        max_steps=4,
        per_device_train_batch_size=3,
        gradient_accumulation_steps=2,
        max_grad_norm=0.1,
        optim="sgd",
        learning_rate=1.0,
        bf16=bf16,
        use_cpu=True,
        logging_steps=1,
        save_steps=2,
        eval_strategy="steps",
        eval_steps=4,
        disable_tqdm=True,
    )
    model = wrap(peft.get_peft_model(base, lora))
    return kind(model, args, padded, rows, rows[:4], **options)


def outcome(subject, **options):
    subject.train(**options)
    keys = ("loss", "grad_norm", "eval_loss")
    history = [{k: float(row[k]) for k in keys if k in row} for row in subject.state.log_history]
    return history, peft.get_peft_model_state_dict(subject.model)


@pytest.mark.parametrize(
    ("bf16", "tolerance"), [(False, 1e-5), pytest.param(True, 3e-3, marks=pytest.mark.slow)]
)
def test_trainer_trains_evaluates_saves_and_resumes(tmp_path, bf16, tolerance):
    plain, lean = tmp_path / "plain", tmp_path / "lean"
    expected = outcome(trainer(hf.Trainer, plain, bf16))
    subject = trainer(lowtide.hf.Trainer, lean, bf16, memory="1.5MiB")
    dtypes = set()
    subject.model.lm_head.register_forward_hook(lambda _, args, out: dtypes.add(out.dtype))
    assert_close(outcome(subject), expected, rtol=10 * tolerance, atol=tolerance)
    assert "eval_loss" in expected[0][-2]
    assert dtypes == {torch.bfloat16 if bf16 else torch.float32}
    assert subject.plan.peak_bytes < 3 * 40 * 2048 * 4 * 2  # Under two copies of the logits.
    files = [sorted(str(f.relative_to(top)) for f in top.rglob("*")) for top in (plain, lean)]
    assert files[0] == files[1]
    resumed = trainer(lowtide.hf.Trainer, lean, bf16, memory="1.5MiB")
    actual = outcome(resumed, resume_from_checkpoint=str(lean / "checkpoint-2"))
    assert_close(actual, expected, rtol=10 * tolerance, atol=tolerance)


def test_an_override_of_training_step_sees_the_gradients(tmp_path):
    class Halving(hf.Trainer):
        def training_step(self, model, *args):
            loss = super().training_step(model, *args)
            next(p for p in model.parameters() if p.requires_grad).grad /= 2
            return loss

    class Lean(Halving, lowtide.hf.Trainer):
        lowtide_options = {"memory": "1GiB", "device_memory": "2GiB"}  # noqa: RUF012

    subject = trainer(Lean, tmp_path)
    assert_close(outcome(subject), outcome(trainer(Halving, tmp_path)), rtol=1e-4, atol=1e-5)
    assert subject.plan.budget_bytes == 2**30
    resident = subject.plan._budgets.resident
    assert resident.weights >= sum(p.nbytes for p in subject.model.parameters())
    assert resident.gradients and not resident.state + resident.future_state  # Plain SGD.
    with pytest.raises(lowtide.ArgumentError, match="Halving overrides training_step"):
        trainer(type("Wrong", (lowtide.hf.Trainer, Halving), {}), tmp_path)


@pytest.mark.slow
@on_ranks(2)
def test_trainer_on_two_ranks(tmp_path):
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    subject = trainer(lowtide.hf.Trainer, tmp_path / "lean")
    actual = outcome(subject)
    assert isinstance(subject.model_wrapped, DistributedDataParallel)
    assert_close(actual, outcome(trainer(hf.Trainer, tmp_path / "plain")), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("offloads", [False, True])
@on_ranks(2)
def test_trainer_trains_saves_and_resumes_a_sharded_model(tmp_path, offloads):
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    options = {"wrap": sharded, "memory": "2MiB"}
    if offloads:
        options |= {
            "device_memory": "min",
            "memory": "auto",
            "offload": lowtide.Offload(disk=tmp_path),
        }
    history, weights = outcome(trainer(hf.Trainer, tmp_path / "plain"))
    for earlier in (None, str(tmp_path / "lean/checkpoint-2")):
        subject = trainer(lowtide.hf.Trainer, tmp_path / "lean", **options)
        ours, trained = outcome(subject, resume_from_checkpoint=earlier)
        assert_close(ours[:-1], history[:-1], rtol=1e-4, atol=1e-5)
        assert_close(trained, weights, rtol=1e-4, atol=1e-5)
    saved = [peft.load_peft_weights(str(tmp_path / f"{k}/checkpoint-4")) for k in ("plain", "lean")]
    assert_close(*saved, rtol=1e-4, atol=1e-5)
    if offloads:
        subject = trainer(lowtide.hf.Trainer, tmp_path / "best", wrap=sharded)
        subject.args.save_only_model = subject.args.load_best_model_at_end = True
        subject.args.metric_for_best_model, subject.args.greater_is_better = "loss", False
        assert_close(outcome(subject)[1], weights, rtol=1e-4, atol=1e-5)
    with pytest.raises(lowtide.ArgumentError, match="trained but not sharded"):
        trainer(lowtide.hf.Trainer, tmp_path, wrap=lambda model: sharded(model.lm_head) and model)


def trained_in_eager(model, batches, accumulate=1, bf16=False):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for number, batch in enumerate(batches, 1):
        with torch.autocast("cpu", enabled=bf16):
            loss = model(*batch)
        (loss / accumulate).backward()
        if number % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize("loop", [loops.plain, loops.accelerate, loops.lightning])
def test_the_examples(loop):
    model, batches = loops.Regression(), loops.make_batches()
    expected = trained_in_eager(copy.deepcopy(model), batches)
    loop(model, batches)
    assert_close(model.state_dict(), expected)


def test_accelerate_s_autocast_holds():
    model, batches, dtypes = loops.Regression(), loops.make_batches(1), []
    expected = trained_in_eager(copy.deepcopy(model), batches, bf16=True)
    model.layers.register_forward_hook(lambda _, args, out: dtypes.append(out.dtype))
    loops.accelerate(model, batches, mixed_precision="bf16", cpu=True)
    assert_close(model.state_dict(), expected, rtol=1e-3, atol=1e-4)
    assert dtypes == [torch.bfloat16]


@pytest.mark.slow
@on_ranks(2)
def test_the_ddp_example():
    model, batches = loops.Regression(), loops.make_batches(8)
    expected = trained_in_eager(copy.deepcopy(model), batches, accumulate=4)
    loops.ddp(model, batches[dist.get_rank() :: 2])
    assert_close(model.state_dict(), expected)


@on_ranks(2)
def test_ddp_reduces_during_the_backward_and_not_under_no_sync():
    for is_drop_in in (False, True):
        model, seen = mlp(6, 512), []
        wrapped = lowtide.compile(model) if is_drop_in else model
        wrapper = DistributedDataParallel(wrapped, bucket_cap_mb=2)
        step = lowtide.train_step(wrapper, loss=energy)
        if is_drop_in:
            step = lambda x, wrapper=wrapper: energy(wrapper(x)).backward()  # noqa: E731

        def reduce(state, bucket):
            state[1].append(state[0][0][1].weight.grad is None)
            return (
                dist.all_reduce(bucket.buffer(), async_op=True)
                .get_future()
                .then(lambda f: f.value()[0])
            )

        wrapper.register_comm_hook((model, seen), reduce)
        with wrapper.no_sync():
            step(features(8, 512))
        assert not seen
        for _ in range(2):
            model.zero_grad()
            step(features(8, 512))
        assert any(seen)


@on_ranks(2)
def test_wrappers_that_cannot_work_are_refused_by_name():
    with pytest.raises(lowtide.CaptureError, match="DistributedDataParallel inside"):
        lowtide.compile(DistributedDataParallel(Sandwich()))(features())


def test_a_subclass_prepares_each_batch_once(tmp_path):
    class Shifting(hf.Trainer):
        def _prepare_inputs(self, inputs):
            inputs = super()._prepare_inputs(inputs)
            return inputs | {"labels": inputs["labels"].roll(1, 1)}

    class Lean(Shifting, lowtide.hf.Trainer):
        pass

    expected = outcome(trainer(Shifting, tmp_path / "plain"))
    assert_close(outcome(trainer(Lean, tmp_path / "lean")), expected, rtol=1e-4, atol=1e-5)


def test_evaluation_keeps_the_budget_or_is_refused(tmp_path):
    plain = trainer(hf.Trainer, tmp_path)
    lean = trainer(lowtide.hf.Trainer, tmp_path, memory="300KiB")  # The logits take 830 KiB.
    assert_close(lean.evaluate()["eval_loss"], plain.evaluate()["eval_loss"], rtol=1e-5, atol=0)
    assert peak_of(lean.evaluate, torch.device("cpu")) < 310 << 10
    rows = plain.eval_dataset
    with pytest.raises(lowtide.BudgetError) as refused:
        lean.predict(rows)
    for memory in (refused.value.minimum_bytes, "10%"):
        lean = trainer(lowtide.hf.Trainer, tmp_path, memory=memory)
        assert_close(lean.predict(rows).predictions, plain.predict(rows).predictions)
