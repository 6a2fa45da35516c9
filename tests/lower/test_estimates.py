"""Estimates bound the workspace of an op that cannot be measured, and count its work."""

import random
from functools import partial

import pytest
import torch

import lowtide
from benchmarks.meter import peak_bytes
from lowtide.cost.estimate import estimate, multiplications

aten = torch.ops.aten


def assert_within_the_estimate(function, *tensors):
    cost = estimate(*lowtide.capture(function, *tensors).ops)
    assert peak_bytes(lambda: function(*tensors)) <= cost.workspace + sum(cost.result_bytes)


def assert_both_ways_within_the_estimate(x, weight, geometry):
    def forward(x, weight):
        return aten.convolution(x, weight, None, *geometry)

    def backward(grad, x, weight):
        return aten.convolution_backward(grad, x, weight, None, *geometry, [True, True, False])[:2]

    assert_within_the_estimate(forward, x, weight)
    assert_within_the_estimate(backward, forward(x, weight), x, weight)


@pytest.mark.parametrize("seed", range(20))
def test_convolutions_with_few_channels(seed):
    choose = random.Random(seed).choice
    sizes, taps = choose([[40000], [200] * 2, [34] * 3]), choose([1, 2, 3])
    rank, stride, groups = len(sizes), choose([1, 2, 4]), choose([1, 1, 2])
    is_transposed = stride < 4 and choose([False, True])
    channels, filters = choose([1, 2, 3, 17]), choose([1, 3, 17])
    x = torch.randn(choose([1, 2]), groups * channels, *sizes)
    widths = (groups * channels, filters) if is_transposed else (groups * filters, channels)
    weight = torch.randn(*widths, *[taps] * rank)
    geometry = [stride] * rank, [taps // 2] * rank, [1] * rank, is_transposed, [0] * rank, groups
    assert_both_ways_within_the_estimate(x, weight, geometry)


def test_a_narrow_strided_convolution_in_half_precision():
    x, weight = torch.randn(1, 32, 4000, 1).bfloat16(), torch.randn(32, 32, 8, 1).bfloat16()
    geometry = [8, 8], [0, 0], [1, 1], False, [0, 0], 1

    def backward(grad, x, weight):
        return aten.convolution_backward(grad, x, weight, None, *geometry, [False, True, False])[1]

    assert_within_the_estimate(backward, aten.convolution(x, weight, None, *geometry), x, weight)


@pytest.mark.parametrize(
    ("shape", "filters", "stride", "padding", "layout"),
    [
        ((1, 4, 2, 64, 64), (17, 4, 5, 5, 5), [1] * 3, [7] * 3, torch.contiguous_format),
        ((2, 8, 1, 160, 160), (17, 8, 3, 3, 3), [2] * 3, [1] * 3, torch.contiguous_format),
        ((1, 16, 64, 16, 16), (128, 16, 2, 2, 2), [2] * 3, [0] * 3, torch.channels_last_3d),
        ((1, 16, 1, 1000), (256, 16, 7, 3), [1, 2], [3, 1], torch.channels_last),
    ],
)
def test_convolutions_on_many_threads(shape, filters, stride, padding, layout, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(32)
    x, rank = torch.randn(shape).contiguous(memory_format=layout), len(stride)
    geometry = stride, padding, [1] * rank, False, [0] * rank, 1
    assert_both_ways_within_the_estimate(x, torch.randn(filters), geometry)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_product_counts_as_much_work_as_a_plain_one(bits):
    layers = pytest.importorskip("bitsandbytes").nn
    if bits == 4:
        layer = layers.Linear4bit(64, 128, False, torch.float32, quant_type="nf4").to("cpu")
    else:
        layer = layers.Linear8bitLt(64, 128, False, has_fp16_weights=False).to("cpu")
    layer(x := torch.randn(3, 5, 64, requires_grad=True))
    assert sum(map(multiplications, lowtide.capture(layer, x).ops)) == 3 * 5 * 64 * 128
