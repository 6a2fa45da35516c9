"""A weight or a gradient that the device has no room for goes through it in blocks."""

import random
from functools import partial

import pytest
import torch
import transformers as hf
from modes import assert_trains_like_eager, batch, offload
from torch import nn
from torch.testing import assert_close

import lowtide
from conformance import device
from conformance.ranks import on_ranks
from lowtide.ir import TensorType
from lowtide.offload import blocks
from lowtide.offload.options import open_stores

WORDS, WIDTH = 8192, 128
TABLE_BYTES = 4 * WORDS * WIDTH


class Llama(nn.Module):
    """Its tied table is half of its weights."""

    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_attention_heads": 4}
        config = hf.LlamaConfig(
            vocab_size=WORDS,
            num_hidden_layers=4,
            tie_word_embeddings=True,
            use_cache=False,
            **sizes,
        )
        self.model = hf.LlamaForCausalLM(config)

    def forward(self, ids, labels):
        return self.model(input_ids=ids, labels=labels).loss


def assert_trains_below_its_table(folder, **options):
    budget = TABLE_BYTES * 15 // 16
    step = assert_trains_like_eager(
        build=Llama,
        batch=partial(batch, rows=32, length=32, words=WORDS),
        device_memory=budget,
        offload=offload(folder),
        **options,
    )
    assert step.plan.device_peak_bytes <= budget
    return step


@pytest.mark.slow
def test_a_llama_trains_in_slices_on_less_than_its_table(tmp_path):
    assert "slices" in str(assert_trains_below_its_table(tmp_path, steps=5, clip=1.0).plan)


@pytest.mark.slow
@on_ranks(2)
def test_so_does_one_on_two_sharded_ranks(tmp_path):
    assert "slices" in str(assert_trains_below_its_table(tmp_path, steps=5, is_sharded=True).plan)


class Tied(nn.Module):
    """A table with a padding row, read on either side of a product, and with a bias."""

    def __init__(self, words, width):
        super().__init__()
        self.table, self.bias = nn.Embedding(words, width, 3), nn.Parameter(torch.randn(words))
        self.middle = nn.Linear(width, width)
        nn.init.normal_(self.table.weight, std=0.1)

    def forward(self, ids, labels):
        h = self.middle(self.table(ids)).tanh().flatten(0, 1)
        logits = nn.functional.linear(h, self.table.weight, self.bias)
        extra = (self.table.weight @ h.mean(0, keepdim=True).t()).square().mean()
        return nn.functional.cross_entropy(logits, labels.flatten()) + extra


@pytest.mark.parametrize("seed", range(4))
def test_any_sizes_and_entry_points(seed, tmp_path):
    draw = random.Random(seed)
    words, width = draw.randint(3000, 3500), draw.choice([250, 256, 301])
    step = assert_trains_like_eager(
        ("step", "compile")[seed % 2],
        parts=draw.choice([1, 2]),
        clip=None if seed % 2 else 0.1,
        build=partial(Tied, words, width),
        batch=partial(batch, rows=2, length=8, words=words),
        device_memory=4 * words * width,
        offload=offload(tmp_path),
    )
    assert "streamed_product" in step.plan.code and "streamed_sink_rows" in step.plan.code


@pytest.mark.parametrize("seed", range(3))
def test_a_block_that_is_written_leaves_its_neighbours(seed, tmp_path):
    draw, here, options = (
        random.Random(seed),
        torch.empty(0, device=device()).device,
        offload(tmp_path),
    )
    (store,) = open_stores(here, options.host_bytes(), options.scratch_file())
    expected = torch.randn(draw.randint(50, 99), draw.randint(1, 3000), device=here)
    tensor = store.holding(expected, TensorType.of(expected))
    for start, (block,) in blocks.blocks([tensor], draw.randint(1, 9), writes=True):
        block.add_(start)
        expected[start : start + len(block)] += start
    assert_close(blocks.read(tensor), expected, rtol=0, atol=0)


@pytest.mark.skipif(device() != "cpu", reason="on CUDA it ends the process, as in eager")
def test_a_bad_index_is_an_error(tmp_path):
    model, (ids, labels) = Tied(3000, 256).to(device()), batch(0, 0, 2, 8)
    step = lowtide.train_step(model, device_memory="2900KiB", offload=offload(tmp_path))
    step(ids, labels)
    with pytest.raises(IndexError):
        step(ids + 3000, labels)
