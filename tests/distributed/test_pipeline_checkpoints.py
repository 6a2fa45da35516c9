import json
import pickle

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from pipelined import Language, assert_gradients, pipelined, tokens
from torch.testing import assert_close

import lowtide
from conformance.ranks import on_ranks, run_ranks
from lowtide.parameters.checkpoints import stores


def llama_config():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    return hf.LlamaConfig(num_hidden_layers=4, vocab_size=50, tie_word_embeddings=True, **sizes)


@on_ranks(2)
def test_each_rank_loads_only_its_own_weights(tmp_path):
    reference, folder = hf.LlamaForCausalLM(llama_config()), tmp_path / str(dist.get_rank())
    dist.is_initialized, was = lambda: False, dist.is_initialized  # Each saves a copy of its own.
    reference.save_pretrained(folder, max_shard_size="20KB")
    dist.is_initialized = was
    with torch.device("meta"):
        model = hf.LlamaForCausalLM(llama_config())
    batch, step = dict(zip(("input_ids", "labels"), tokens())), pipelined(model)
    step.prepare(**batch)
    with pytest.raises(lowtide.ArgumentError, match=r"step\.load"):
        step(**batch)
    step.load(folder)
    (expected := reference(**batch).loss).backward()
    assert_close(step(**batch), expected.detach())
    assert_gradients(step, reference)
    present = {name for name, p in model.named_parameters() if type(p) is torch.nn.Parameter}
    assert present == dict(step.named_parameters()).keys() != dict(model.named_parameters()).keys()


def train(folder, steps, resume=False, dropout=0.2):
    with torch.device("meta" if resume else "cpu"):
        model = Language(dropout=dropout)
    step = pipelined(model)
    step.prepare(*tokens())
    optimizer = torch.optim.AdamW(step.parameters(), 1e-2, eps=1e-4)
    done = step.load(folder, optimizer)["done"] if resume else 0
    for _ in range(done, steps):
        step(*tokens())
        optimizer.step()
        optimizer.zero_grad()
    step.save(folder, optimizer, {"done": steps})
    return step.state_dict()


def test_training_resumes_on_another_number_of_ranks(tmp_path):
    expected, _ = run_ranks(2, train, tmp_path / "straight", 4)
    run_ranks(2, train, tmp_path / "resumed", 2)
    actual, *others = run_ranks(3, train, tmp_path / "resumed", 4, resume=True)
    assert_close(actual, expected, rtol=1e-3, atol=1e-4)
    assert others == [{}, {}]
    Language().load_state_dict(actual)
    assert len(list((tmp_path / "resumed").glob("save-*"))) == 1


class Counting(Language):
    count = 3

    def get_extra_state(self):
        return {"count": self.count}

    def set_extra_state(self, state):
        self.count = state["count"]


@on_ranks(2)
def test_a_failed_save_leaves_the_last_one_and_bad_files_are_named(tmp_path):
    model = Counting()
    step = pipelined(model)
    step.prepare(*tokens())
    step.save(tmp_path, extra={2: "first"})
    before = step.state_dict()
    with torch.no_grad():
        for parameter in step.parameters():
            parameter.add_(1)
    write = stores.write
    stores.write = lambda *args: (write(*args), 1 / dist.get_rank())
    with pytest.raises(lowtide.PipelineError, match="rank 0 failed while saving"):
        step.save(tmp_path, extra="second")
    model.count = 7
    assert step.load(tmp_path) == {2: "first"} and model.count == 3
    assert_close(step.state_dict(), before)

    def fails(subject, path, message):
        with pytest.raises(lowtide.ArgumentError, match=message):
            subject.load(path)

    fails(step, tmp_path / "nowhere", "neither safetensors nor a checkpoint")
    (wider := pipelined(Language(width=32))).prepare(*tokens())
    fails(wider, tmp_path, r"embed\.weight has the shape \[50, 32\]")
    manifest = json.loads((tmp_path / "lowtide.json").read_text())
    dist.barrier()
    (tmp_path / manifest["folder"] / "rank-0/.metadata").write_bytes(pickle.dumps(print))
    (tmp_path / "lowtide.json").write_text(json.dumps(manifest | {"files": [], "version": 2}))
    dist.barrier()
    fails(step, tmp_path, r"refers to builtins\.print")
    (tmp_path / "lowtide.json").write_text(json.dumps(manifest | {"version": 99}))
    dist.barrier()
    fails(step, tmp_path, "has version 99")


@on_ranks(2)
def test_a_profiler_that_records_shapes(tmp_path):
    def loss(logits):
        return logits.square().mean(), logits.mean()

    model, (ids, _) = Language(), tokens()
    with torch.profiler.profile(record_shapes=True):
        assert_close(pipelined(model.logits, loss=loss)(ids), loss(model.logits(ids)))
        train(tmp_path, 1)
        with pytest.raises(lowtide.ArgumentError, match="Start profiling after"):
            train(tmp_path, 1, resume=True)
