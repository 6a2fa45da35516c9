"""TRL's trainers log and learn the same with lowtide. `make test-newest` runs this."""

import os
import random
from functools import cache, wraps

import datasets
import peft
import pytest
import tokenizers
import torch
import transformers as hf
import trl
from accelerate.state import AcceleratorState
from torch.autograd.graph import saved_tensors_hooks
from torch.testing import assert_close
from trl.kernels import ChunkedLogProbFunction

import lowtide.hf.trl
from conformance.ranks import on_ranks
from lowtide.ir.metering import peak_of

pytestmark = pytest.mark.filterwarnings("ignore")
WORDS = ["<pad>", "<eos>", *map(str, range(2046))]
BUDGET = 1500 << 10
"""Less than one batch's logits."""


@pytest.fixture(autouse=True)
def fresh_accelerate(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def llama(folder, is_quantized=False):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    special = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    hf.set_seed(0)
    model = hf.LlamaForCausalLM(
        hf.LlamaConfig(vocab_size=len(WORDS), num_hidden_layers=1, **sizes, **special)
    )
    if torch.distributed.is_initialized():  # Only the first rank would save it.
        return model
    model.save_pretrained(folder)
    packing = {"quantization_config": hf.BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
    return hf.AutoModelForCausalLM.from_pretrained(folder, **packing if is_quantized else {})


def trainer(home, name, folder, base="lora", budget=BUDGET, **options):
    draw, model = random.Random(0), llama(folder, base == "4bit")
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "<pad>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    columns = {"SFT": ["completion"], "DPO": ["chosen", "rejected"], "GRPO": []}[name]
    rows = [
        {
            c: " " + " ".join(draw.choices(WORDS[2:], k=draw.randint(20, 36)))
            for c in ["prompt", *columns]
        }
        for _ in range(24)
    ]
    extras = {"memory": budget} if home is lowtide.hf else {}
    if name == "GRPO":
        options |= {"num_generations": 2, "max_completion_length": 12}
        extras["reward_funcs"] = lambda completions, **_: [float(len(each)) for each in completions]
    if base == "reference":
        extras["ref_model"] = llama(folder)
    else:
        model = peft.get_peft_model(
            model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
        )
    usual = {"max_steps": 2, "per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
    usual |= {"optim": "sgd", "learning_rate": 0.1, "logging_steps": 1, "save_strategy": "no"}
    usual |= {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True}
    args = getattr(trl, f"{name}Config")(folder, **usual | options)
    return getattr(home, f"{name}Trainer")(
        model=model,
        args=args,
        train_dataset=datasets.Dataset.from_list(rows),
        eval_dataset=datasets.Dataset.from_list(rows[:4]),
        processing_class=hf.PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"
        ),
        **extras,
    )


def outcome(subject):
    subject.train()
    subject.evaluate()
    skipped = ("time", "per_second", "flos")
    history = [
        {
            key: float(value)
            for key, value in row.items()
            if not any(word in key for word in skipped)
        }
        for row in subject.state.log_history
    ]
    return history, {name: p for name, p in subject.model.named_parameters() if p.requires_grad}


CASES = {
    "sft": ("SFT", {"gradient_accumulation_steps": 2}),
    "sft, packed": ("SFT", {"packing": True, "max_length": 128, "per_device_train_batch_size": 2}),
    "sft, 4-bit": ("SFT", {"base": "4bit"}),
    "dpo": ("DPO", {"gradient_accumulation_steps": 2}),
    "dpo, a reference model": ("DPO", {"base": "reference", "budget": 3 << 20}),
    "dpo, precomputed": ("DPO", {"precompute_ref_log_probs": True}),
    "grpo": ("GRPO", {"gradient_accumulation_steps": 2, "beta": 0.1, "num_iterations": 2}),
}


@pytest.mark.parametrize("case", CASES)
def test_logs_and_weights_are_trl_s(case, tmp_path, caplog):
    name, options = CASES[case]
    expected = outcome(trainer(trl, name, tmp_path / "plain", **options))
    AcceleratorState._reset_state(reset_partial_state=True)
    lean = trainer(lowtide.hf, name, tmp_path / "lean", **options)
    tolerance = 2e-2 if "4-bit" in case else 1e-4  # Its adapters are in bf16.
    assert_close(outcome(lean), expected, rtol=10 * tolerance, atol=tolerance)
    assert (
        lean.plan.peak_bytes <= options.get("budget", BUDGET)
        and "over the budget" not in caplog.text
    )


def test_an_output_layer_that_computes_something_new_is_left_to_trl(tmp_path, monkeypatch):
    @wraps(original := ChunkedLogProbFunction.forward)
    def doubled(*args, **kwargs):
        log_probs, *others = original(*args, **kwargs)
        return 2 * log_probs, *others

    monkeypatch.setattr(ChunkedLogProbFunction, "forward", staticmethod(doubled))
    monkeypatch.setattr(lowtide.hf.trl, "_agrees", cache(lowtide.hf.trl._agrees.__wrapped__))
    expected = outcome(trainer(trl, "SFT", tmp_path / "plain"))
    AcceleratorState._reset_state(reset_partial_state=True)
    lean = trainer(lowtide.hf, "SFT", tmp_path / "lean", budget="1GiB")
    assert_close(outcome(lean), expected, rtol=1e-3, atol=1e-4)
    assert "the output layer is not tiled, but left to TRL" in str(lean.plan)


def test_trl_s_hooks_for_offloading_activations_do_not_run(tmp_path):
    """Its own need a GPU."""
    lean = trainer(lowtide.hf, "SFT", tmp_path, max_steps=1)
    lean.args.activation_offloading = True
    lean.maybe_activation_offload_context = saved_tensors_hooks(pytest.fail, pytest.fail)
    assert lean.train().training_loss > 0


def test_evaluation_and_the_reference_pass_keep_the_budget(tmp_path):
    lean = trainer(lowtide.hf, "DPO", tmp_path)
    batch = next(iter(lean.get_eval_dataloader()))
    for run in (lean.evaluate, lambda: lean.compute_ref_log_probs(lean.model, batch)):
        run()
        assert peak_of(run, torch.device("cpu")) <= BUDGET + (20 << 10)  # The loader makes a batch.


@on_ranks(2)
def test_metrics_are_gathered_from_all_ranks(tmp_path):
    rank = str(torch.distributed.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    expected, actual = (
        outcome(trainer(home, "SFT", tmp_path / rank)) for home in (trl, lowtide.hf)
    )
    assert_close(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["SFTTrainer", "DPOTrainer", "GRPOTrainer"])
def test_the_released_classes_are_trl_s_and_lowtide_s(name):
    assert {getattr(trl, name), lowtide.hf.Trainer} <= set(getattr(lowtide.hf, name).__mro__)
