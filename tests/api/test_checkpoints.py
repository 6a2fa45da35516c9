"""Saving and loading through a step without a pipeline."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from pipelined import Language, pipelined, tokens
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import lowtide
from conformance.ranks import on_ranks


def losses(folder, steps, dtype, make, resumes=False):
    torch.manual_seed(resumes)
    with torch.device("meta" if resumes else "cpu"):
        model = Language(depth=2, dropout=0.2).to(dtype)
    optimizer = make(model.parameters(), 1e-3)
    step = lowtide.train_step(model, optimizer=optimizer, max_grad_norm=1, master_weights=True)
    done = step.load(folder, optimizer, device="cpu")["done"] if resumes else 0
    found = [step(*tokens()) for _ in range(done, steps)]
    step.save(folder, optimizer, {"done": steps})
    assert model.head.weight is model.embed.weight
    return found[-2:], step.state_dict(), optimizer.state_dict()["state"]


@pytest.mark.parametrize("make", [partial(torch.optim.AdamW, fused=True), torch.optim.NAdam])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_resumes_to_the_bit(tmp_path, dtype, make):
    expected = losses(tmp_path / "straight", 4, dtype, make)
    losses(tmp_path / "resumed", 2, dtype, make)
    actual = losses(tmp_path / "resumed", 4, dtype, make, resumes=True)
    assert_close(actual, expected, rtol=0, atol=0)


def test_a_model_on_the_meta_device_is_filled_and_is_then_an_ordinary_one(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = hf.LlamaConfig(num_hidden_layers=1, vocab_size=50, tie_word_embeddings=True, **sizes)
    (reference := hf.LlamaForCausalLM(config)).save_pretrained(tmp_path, max_shard_size="5KB")
    with torch.device("meta"):
        model = hf.LlamaForCausalLM(config)
    step, batch = lowtide.train_step(model), dict(zip(("input_ids", "labels"), tokens()))
    with pytest.raises(lowtide.ArgumentError, match="no weights to save"):
        step.save(tmp_path / "out")
    with pytest.raises(lowtide.LowtideError, match=r"step\.load"):
        step(**batch)
    with pytest.raises(lowtide.ArgumentError, match="neither safetensors nor a checkpoint"):
        step.load(tmp_path / "out", device="cpu")
    with pytest.raises(lowtide.LowtideError, match=r"step\.load"):
        step(**batch)
    step.load(tmp_path, device="cpu")
    assert_close(step(**batch), expected := reference(**batch).loss.detach())
    model.save_pretrained(tmp_path / "out")
    assert_close(hf.LlamaForCausalLM.from_pretrained(tmp_path / "out")(**batch).loss, expected)


def test_a_function_is_known_by_the_modules_that_it_called(tmp_path):
    model = Language(depth=1)
    step, before = lowtide.train_step(lambda m, *batch: m(*batch)), model.embed.weight.clone()
    with pytest.raises(lowtide.ArgumentError, match=r"step\.prepare"):
        step.save(tmp_path)
    step.prepare(model, *tokens())
    step.save(tmp_path)
    model.embed.weight.data.zero_()
    step.load(tmp_path)
    assert_close(model.embed.weight, before)


@pytest.mark.slow
@on_ranks(2)
def test_ddp_accumulates_and_saves_what_a_pipeline_loads(tmp_path):
    torch.manual_seed(0)
    model, batches = Language(depth=2), [tokens() for _ in range(4)]
    expected = torch.autograd.grad(sum(model(*b) for b in batches) / 2, list(model.parameters()))
    step = lowtide.train_step(DistributedDataParallel(model))
    with step.accumulate():
        step(*batches[dist.get_rank()])
    step(*batches[2 + dist.get_rank()])
    assert_close(tuple(p.grad for p in model.parameters()), expected, rtol=1e-4, atol=1e-4)
    step.save(tmp_path)
    (other := pipelined(Language(depth=2))).prepare(*batches[0])
    other.load(tmp_path)
    assert_close(other.state_dict(), model.state_dict() if dist.get_rank() == 0 else {})
