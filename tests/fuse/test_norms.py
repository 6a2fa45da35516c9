"""Regions compute a norm's result from its input and statistics, with eager's results."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_like_eager, operators, whole_step
from torch import nn

import lowtide

CHANNELS, SIDE = 12, 6


class Normed(nn.Module):
    def __init__(self, norm, after=F.silu, before=lambda x: x):
        super().__init__()
        self.lower, self.norm = nn.Conv2d(3, CHANNELS, 1), norm()
        self.upper, self.before, self.after = nn.Linear(SIDE, 2), before, after
        for weight in self.norm.parameters():
            nn.init.uniform_(weight, -2, 2)

    def forward(self, x):
        return self.upper(self.after(self.norm(self.before(self.lower(x))))).square().mean()


def images(samples=4, height=5):
    return [torch.randn(samples, 3, height, SIDE) + 3]


def normed(norm, *args, after=F.silu, before=lambda x: x, **options):
    return partial(Normed, partial(norm, *args, **options), after, before)


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


SPELLED = {
    "batch": normed(nn.BatchNorm2d, CHANNELS, after=nn.SiLU(inplace=True)),
    "batch, bare": normed(nn.BatchNorm2d, CHANNELS, affine=False, track_running_stats=False),
    "batch, channels last": normed(nn.BatchNorm2d, CHANNELS, before=channels_last),
    "batch, of rows": normed(nn.BatchNorm1d, SIDE, before=lambda x: x.flatten(0, 2)),
    "instance": normed(nn.InstanceNorm2d, CHANNELS, affine=True),
    "group": normed(nn.GroupNorm, 3, CHANNELS),
    "group, bare": normed(nn.GroupNorm, 1, CHANNELS, affine=False),
    "group, of one channel": normed(nn.GroupNorm, CHANNELS, CHANNELS),
    "group, channels last": normed(nn.GroupNorm, 3, CHANNELS, before=channels_last),
    "group, of rows": normed(nn.GroupNorm, 2, SIDE, before=lambda x: x.flatten(0, 2)),
    "layer": normed(nn.LayerNorm, SIDE),
    "layer, of two axes": normed(nn.LayerNorm, (5, SIDE), bias=False),
    "layer, transposed": normed(nn.LayerNorm, SIDE, before=lambda x: x.transpose(0, 2)),
    "layer, read in parts": normed(nn.LayerNorm, SIDE, after=lambda y: y[:, :6] * y[:, 6:].tanh()),
}
OTHERS = {
    "with running statistics": normed(lambda: nn.BatchNorm2d(CHANNELS).eval()),
    "before a ReLU": normed(nn.BatchNorm2d, CHANNELS, after=nn.ReLU(inplace=True)),
    "before a ReLU6": normed(nn.BatchNorm2d, CHANNELS, after=F.relu6),
    "before a sum and a ReLU": normed(nn.BatchNorm2d, CHANNELS, after=lambda y: (y + 1).relu()),
    "of a part": normed(nn.LayerNorm, SIDE, before=lambda x: x[:, ::2]),
    "before a product": normed(nn.LayerNorm, SIDE, after=lambda y: y),
    "before an op that is not fused": normed(nn.GroupNorm, 3, CHANNELS, after=F.elu),
}


@pytest.mark.parametrize("name", SPELLED | OTHERS)
def test_results_are_eager_s(interpreted, name):
    build = (SPELLED | OTHERS)[name]
    assert_like_eager(build, images, [whole_step], fuse=True, memory="1GiB", steps=2)
    subtracts_a_mean = any("aten.sub.Tensor" in operators(region) for region in interpreted)
    assert subtracts_a_mean == (name in SPELLED)


@pytest.mark.slow
def test_compiled_kernels_serve_other_sizes():
    sizes = iter(2 * [(4, 5), (3, 7), (5, 9), (6, 11), (1, 1)])
    options = {"fuse": True, "memory": "1GiB", "steps": 5}
    assert_like_eager(SPELLED["group"], lambda: images(*next(sizes)), [whole_step], **options)


def test_the_result_is_not_kept_for_the_backward(interpreted):
    def plain_peak(fuse, depth):
        model = nn.Sequential(*(SPELLED["group"]() for _ in range(depth)))
        step = lowtide.train_step(lambda x: sum(each(x) for each in model), "1GiB", fuse=fuse)
        return step.prepare(*images(64)).plain_peak_bytes

    activation = 64 * CHANNELS * 5 * SIDE * 4
    kept = [(plain_peak(fuse, 5) - plain_peak(fuse, 4)) // activation for fuse in (False, True)]
    assert kept == [3, 2]
