"""An op that cannot be measured gets an estimate, which its kernel stays within."""

import random

import pytest
import torch

import lowtide
from benchmarks.meter import peak_bytes
from lowtide.cost.estimate import estimate

aten = torch.ops.aten


def assert_within_the_estimate(function, *tensors):
    cost = estimate(*lowtide.capture(function, *tensors).ops)
    assert peak_bytes(lambda: function(*tensors)) <= cost.workspace + sum(cost.result_bytes)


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

    def forward(x, weight):
        return aten.convolution(x, weight, None, *geometry)

    def backward(grad, x, weight):
        return aten.convolution_backward(grad, x, weight, None, *geometry, [True, True, False])[:2]

    assert_within_the_estimate(forward, x, weight)
    assert_within_the_estimate(backward, forward(x, weight), x, weight)


def test_a_narrow_strided_convolution_in_half_precision():
    x, weight = torch.randn(1, 32, 4000, 1).bfloat16(), torch.randn(32, 32, 8, 1).bfloat16()
    geometry = [8, 8], [0, 0], [1, 1], False, [0, 0], 1

    def backward(grad, x, weight):
        return aten.convolution_backward(grad, x, weight, None, *geometry, [False, True, False])[1]

    assert_within_the_estimate(backward, aten.convolution(x, weight, None, *geometry), x, weight)
