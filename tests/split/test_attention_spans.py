"""The CPU's attention leaves out dead queries and hidden keys, and gives eager's results."""

import random

import pytest
import torch
import torch.nn.functional as F
from oracle import kernels
from padding import IGNORED, Model, assert_like_eager, batch, with_a_third_real
from torch.testing import assert_close

from benchmarks.meter import peak_bytes
from conformance.skipping import at_any_size
from lowtide.compiler.ranking import Ranking
from lowtide.ir import TensorType, Value
from lowtide.ir.attention.fused import BACKWARD_FOR_THE_CPU, FOR_THE_CPU
from lowtide.split import WHOLE, Split
from lowtide.split.skipping import spans


def random_flags(*shape):
    """True from a start to an end, which differ between rows, but for a few holes."""
    places, ends = torch.arange(shape[-1]), torch.randint(shape[-1] + 2, (2, *shape[:-1], 1))
    return (places >= ends.amin(0) - 1) & (places < ends.amax(0)) & (torch.rand(shape) < 0.9)


def run_within_its_workspace(target, whole, *operands, flags, is_causal, **options):
    """The results in spans, and those of the whole kernel."""
    results = []
    most = peak_bytes(lambda: results.append(whole.kernel(*operands, 0.0, is_causal, **options)))
    args = dict(zip(target.slots, operands), is_causal=is_causal, flags=flags, **options)
    args["types"] = [*map(TensorType.of, results[0])]
    values = {slot: Value(TensorType.of(args[slot])) for slot in ("query", "key")}
    peak = peak_bytes(lambda: results.append(target.kernel(**args)))
    assert peak <= most + target.more_workspace(args | values)
    return reversed(results)


@pytest.mark.parametrize("seed", range(60))
def test_random_flags_masks_and_layouts(seed, monkeypatch):
    torch.manual_seed(seed)
    choose = random.Random(seed).choice
    monkeypatch.setattr(spans, "_MOST_SCORES", choose([0.85, 9]))
    samples, queries, keys, groups = (choose(n) for n in ([2, 5], [1, 9, 40], [1, 9, 40], [1, 4]))

    def operand(heads, length):
        tokens_first = torch.randn(samples, length, heads, 8, dtype=torch.float64).transpose(1, 2)
        return choose([tokens_first, tokens_first.contiguous()])

    given = operand(4, queries), operand(groups, keys), operand(groups, keys)
    flags = random_flags(samples, choose([1, 4]), queries).expand(-1, 4, -1)
    shape = [choose([1, n]) for n in (samples, 4, queries)] + [choose([1, keys, keys])]
    bias = torch.randn(shape, dtype=torch.float64).masked_fill(~random_flags(*shape), -torch.inf)
    options = {"flags": flags, "is_causal": choose([False, True]), "scale": choose([None, 0.2])}
    options["attn_mask"] = choose([None, bias, bias, bias[0, 0]])
    ours, whole = run_within_its_workspace(spans.attend_in_spans, FOR_THE_CPU, *given, **options)
    assert_close(ours[0][flags], whole[0][flags])
    assert ours[0].isfinite().all()

    grad = operand(4, queries) * flags[..., None]
    backward = spans.attend_backward_in_spans, BACKWARD_FOR_THE_CPU, grad, *given
    _, expected = run_within_its_workspace(*backward, *whole, **options)
    for gradients in run_within_its_workspace(*backward, *ours, **options):
        assert_close(gradients, expected)


@pytest.mark.parametrize("attention", ["flags", "bias", "causal"])
@pytest.mark.parametrize("split", [WHOLE, Split(2)], ids=["whole", "slices"])
def test_no_call_takes_padding(attention, split, monkeypatch):
    taken, of_keys = set(), spans.Span.of_keys
    monkeypatch.setattr(spans.Span, "of_keys", lambda s, t: taken.add(s.scores) or of_keys(s, t))
    monkeypatch.setattr(Ranking, "lowest", split)
    with at_any_size():
        plan = assert_like_eager(Model(attention).double(), [with_a_third_real()], "min")
    assert taken == {4 * 4} and not any("flash_attention" in name for name in kernels(plan))


def test_the_same_attention_may_have_a_reader_of_all_rows():
    class Twice(Model):
        def forward(self, ids, labels, real):
            heads = self.inner[0](self.words(ids)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
            given = *heads.unbind(), real[:, None, None]
            first, second = (F.scaled_dot_product_attention(*given) for _ in range(2))
            logits = self.head(first.transpose(1, 2).flatten(2))
            return self.loss(logits, labels, real) + second.square().sum()

    with at_any_size():
        assert_like_eager(Twice().double(), [with_a_third_real(), batch(padding="left")])


def test_a_batch_without_labels():
    ids, labels, real = batch()
    with at_any_size():
        assert_like_eager(Model().double(), [(ids, labels.fill_(IGNORED), real)])
