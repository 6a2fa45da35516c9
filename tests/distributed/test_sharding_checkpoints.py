"""Checkpoints of a sharded model open on any number of ranks."""

import json

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers as hf
from sharded import WORDS, adam, made, sharded, shards_of
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import Shard
from torch.testing import assert_close

import lowtide
from conformance.ranks import on_ranks, run_ranks


def share_of_batch(turn):
    ids = torch.randint(WORDS, (6, 8), generator=torch.Generator().manual_seed(turn))
    return ids.chunk(dist.get_world_size())[dist.get_rank()] if dist.is_initialized() else ids


def train(turns, source=None, target=None, dim=0):
    def place(parameter):
        return Shard(dim if parameter.dim() > 1 else 0)

    model = made(
        wrap=lambda m: sharded(m, shard_placement_fn=place) if dist.is_initialized() else m
    )
    step = lowtide.train_step(model, optimizer=(optimizer := adam(model)))
    assert not source or step.load(source, optimizer) == {"turn": turns[0]}
    for turn in turns:
        step(share_of_batch(turn))
    if target:
        step.save(target, optimizer, {"turn": turns[-1] + 1})
    return step.state_dict()


def test_two_ranks_save_and_three_or_one_resume(tmp_path):
    two, one = tmp_path / "two", tmp_path / "one"
    expected = train([0, 1, 2])
    run_ranks(2, train, [0, 1], target=two)
    train([0, 1], target=one)
    shards = [json.loads((each / "lowtide.json").read_text())["shards"] for each in (one, two)]
    assert [*map(bool, shards)] == [False, True]
    assert_close(train([2], two), expected, rtol=1e-4, atol=1e-5)
    for source, dim in ((two, 0), (two, 1), (one, 0)):
        first, *others = run_ranks(3, train, [2], source, dim=dim)
        assert_close(first, expected, rtol=1e-4, atol=1e-5)
        assert others == [{}, {}]


@pytest.mark.slow
@on_ranks(2)
def test_a_wrapper_that_renames_entries(tmp_path):
    def wrap(model):
        model.blocks[0] = checkpoint_wrapper(model.blocks[0])
        return sharded(model)

    step = lowtide.train_step(model := made(wrap=wrap), optimizer=adam(model))
    step(share_of_batch(0))
    step.save(tmp_path)
    lowtide.train_step(fresh := made(wrap=wrap)).load(tmp_path)
    assert_close(shards_of(fresh), shards_of(model))


@on_ranks(2)
def test_a_model_on_the_meta_device_loads_its_shards_and_saves_them(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = hf.LlamaConfig(num_hidden_layers=1, vocab_size=WORDS, **sizes)
    reference, file = hf.LlamaForCausalLM(config), tmp_path / f"{dist.get_rank()}.safetensors"
    safetensors.torch.save_model(reference, str(file))
    ids = share_of_batch(0)
    for source in (file, tmp_path / "saved"):
        with torch.device("meta"):
            model = hf.LlamaForCausalLM(config)
        step = lowtide.train_step(sharded(model, model.model.layers))
        with pytest.raises(lowtide.ArgumentError, match=r"step\.load"):
            step(ids, labels=ids)
        with pytest.raises(lowtide.ArgumentError, match="neither safetensors nor a checkpoint"):
            step.load(tmp_path / "missing")
        step.load(source)
        assert_close(step(ids, labels=ids), expected := reference(ids, labels=ids).loss)
        assert_close(model(ids, labels=ids).loss, expected)
        step.save(tmp_path / "saved")
