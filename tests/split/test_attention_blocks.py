"""Attention in blocks gives the results of whole attention, with no square mask."""

import re

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from attending import (
    MASKS,
    SIZE,
    STYLES,
    Attending,
    assert_like_whole_attention,
    in_small_blocks,
    spelled_out,
    with_sinks,
)
from oracle import assert_like_eager, kernels

import lowtide
from lowtide.compiler.ranking import Ranking
from lowtide.ir.attention import fused
from lowtide.ir.attention.ops import attend
from lowtide.split import Split
from lowtide.split.analysis import Cut, op_cuts
from lowtide.split.attention.blocks import attention_in_blocks


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n % 3 > 0)) for n in range(2 * len(MASKS))]
)
def test_random_masks(seed, monkeypatch):
    assert_like_whole_attention(seed, monkeypatch)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_dtypes(dtype, monkeypatch):
    assert_like_whole_attention(5, monkeypatch, dtype)


@pytest.mark.parametrize("style", range(1, len(STYLES)))
@pytest.mark.parametrize("turn", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
def test_biases_sinks_and_attention_that_is_spelled_out(style, turn, monkeypatch):
    """Mask 8 hides all keys from some queries, for which a finite bias then hides none."""
    assert_like_whole_attention(16 * style + 8 + turn * style, monkeypatch, style=style)


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n % 4 < 3)) for n in range(16)]
)
def test_activations_on_the_disk(seed, monkeypatch, tmp_path):
    dtype, style = [torch.float32, torch.bfloat16][seed % 5 == 1], seed % 2 * (seed % 7)
    assert_like_whole_attention(seed, monkeypatch, dtype, style, lowtide.Offload(disk=tmp_path))


def test_packed_documents_make_no_square_and_skip_what_is_hidden(monkeypatch):
    in_small_blocks(monkeypatch, Split(1, 1 << 20))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 16, "num_hidden_layers": 2}
    config = hf.LlamaConfig(**sizes, num_attention_heads=2, num_key_value_heads=1, use_cache=False)
    model, ids = hf.LlamaForCausalLM(config), torch.randint(16, (1, 200))
    batch = {"input_ids": ids, "labels": ids, "position_ids": torch.arange(20).repeat(10)[None]}
    step, scores, backward = lowtide.train_step(model, "min", fuse=False), [], fused.backward
    plan = step.prepare(**batch)

    def counting(grad, query, key, *others):
        scores.append(query.shape[2] * key.shape[2])
        return backward(grad, query, key, *others)

    monkeypatch.setattr(fused, "backward", counting)
    torch.testing.assert_close(step(**batch), model(**batch).loss)
    assert 0 < sum(scores) / 2 < 200 * 200 / 6
    tables = set(re.findall(r"(\w+) = .*mask_table\(", plan.code))  # A rerun keeps the name.
    assert len(tables) == 1 and not kernels(plan)["aten.bitwise_and.Tensor"]


@pytest.mark.parametrize(("copies", "most_queries"), [(1, 256), (32, 768)])
def test_a_blocks_mask_is_small_where_the_keys_are(copies, most_queries, monkeypatch):
    weight, x = torch.randn(16, 16, requires_grad=True), torch.randn(1, copies, 1024, 16)

    def model(x, places):
        mask = places[:, None] + places != 1023
        return F.scaled_dot_product_attention(*[x @ weight] * 3, mask).square().mean()

    queries, backward = [], fused.backward
    monkeypatch.setattr(Ranking, "lowest", Split(1, 1 << 30))
    step, args = lowtide.train_step(model, "min", fuse=False), (x, torch.arange(1024))
    step.prepare(*args)
    monkeypatch.setattr(fused, "backward", lambda *a: queries.append(a[1].shape[2]) or backward(*a))
    step(*args)
    torch.testing.assert_close(weight.grad, torch.autograd.grad(model(*args), weight)[0])
    assert max(queries) == most_queries


def test_queries_are_cut_only_into_runs():
    """A region along the places of a video's frames would take some queries of each frame."""
    program = lowtide.capture(Attending(MASKS[1], 1, True), torch.randn(1, 1024, SIZE), None)
    op = next(op for op in attention_in_blocks(program, ()).ops if op.operator is attend)
    assert op_cuts(op, 0, Cut(2, 1, 256)) and not op_cuts(op, 0, Cut(2, 4, 256))


def test_repeated_keys_may_come_in_any_layout(monkeypatch):
    def build():
        model = Attending(MASKS[1], 2, True)
        model.key.register_forward_hook(lambda _, __, keys: keys.mT.contiguous().mT)
        return model

    in_small_blocks(monkeypatch, Split(1, 1 << 20))
    assert_like_eager(build, lambda: (torch.randn(1, 40, SIZE), None), steps=1, fuse=False)


@pytest.mark.parametrize(
    ("dtype", "style", "tolerance"),
    [
        (
            torch.float16,
            lambda q, k, v, mask, _: (q @ k.mT * 0).softmax(-1) @ (v + 9000) / 9000,
            1e-2,
        ),
        (torch.float32, spelled_out(lambda s, mask, q: s.double() - 1e9 * ~mask), 1e-5),
        (
            torch.float32,
            lambda q, k, v, mask, s: with_sinks(q, k, v, mask, s * 0 - 3.4028e38),
            1e-5,
        ),
    ],
    ids=["sums beyond float16", "scores in float64", "a sink that absorbs"],
)
def test_extreme_numbers(dtype, style, tolerance, monkeypatch):
    in_small_blocks(monkeypatch, Split(1, 3000))
    batch = torch.randn(1, 40, SIZE).to(dtype), torch.arange(40)[None] // 8

    def build():
        return Attending(MASKS[8], 4, False, style).to(dtype)

    assert_like_eager(build, lambda: batch, steps=1, tolerance=tolerance, fuse=False)
