"""A convolution of a doubled image runs on the image itself, with eager's results."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from oracle import FORMS, assert_like_eager, energy, whole_step
from torch import nn

import lowtide
from lowtide.autodiff.templates import registered_rules
from lowtide.compiler import build
from lowtide.ir import operator

WIDTH = 16
double = partial(F.interpolate, scale_factor=2)


class Decoder(nn.Module):
    """Convolves what `join` makes of a small image and one of twice its size."""

    def __init__(self, join, parts=1, **geometry):
        super().__init__()
        self.fine, self.coarse = nn.Conv2d(3, WIDTH, 1), nn.Conv2d(3, WIDTH, 3, 2, 1)
        geometry = {"kernel_size": 3, "padding": 1} | geometry
        self.join, self.last = join, nn.Conv2d(parts * WIDTH, 8, **geometry)

    def forward(self, x):
        return energy(self.last(self.join(self.coarse(x), self.fine(x))).float())


def images(height=64, width=48):
    return [torch.randn(4, 3, height, width)]


def doubled(**geometry):
    return partial(Decoder, lambda small, _: double(small), **geometry)


def hooked(small, large):
    image = double(small)
    image.register_hook(lambda grad: grad.clamp(-1e-6, 1e-6))
    return image


def without_gradients(small, large):
    with torch.no_grad():
        fixed = double(small)
    return torch.cat([large, fixed], 1)


FOLDED = {
    "plain": doubled(),
    "without a bias": doubled(bias=False, padding="same"),
    "to a size": partial(Decoder, lambda s, large: F.interpolate(s, large.shape[2:])),
    "nearest-exact": partial(Decoder, lambda s, _: double(s, mode="nearest-exact")),
    "through casts": partial(Decoder, lambda s, _: double(s.double()).clone().float()),
    "after a skip": partial(Decoder, lambda s, large: torch.cat([large, double(s)], 1), 2),
    "around a skip": partial(
        Decoder, lambda s, large: torch.cat([double(s), large, double(s.sin())], -3), 3
    ),
    "channels last": lambda: doubled()().to(memory_format=torch.channels_last),
}
OTHERS = {
    "bilinear": partial(Decoder, lambda s, _: double(s, mode="bilinear")),
    "tripled": partial(Decoder, lambda s, _: F.interpolate(s, scale_factor=3)),
    "nearly doubled": partial(Decoder, lambda s, _: F.interpolate(s, scale_factor=2.02)),
    "along one axis": partial(Decoder, lambda s, _: F.interpolate(s, scale_factor=(2, 1))),
    "joined along rows": partial(Decoder, lambda s, large: torch.cat([large, double(s)], 2)),
    "read twice": partial(Decoder, lambda s, _: torch.cat([double(s)] * 2, 1), 2),
    "hooked": partial(Decoder, hooked),
    "without gradients": partial(Decoder, without_gradients, 2),
    "5x5": doubled(kernel_size=5),
    "unpadded": doubled(padding=0),
    "strided": doubled(stride=2),
    "dilated": doubled(dilation=2),
    "in groups": doubled(groups=2),
    "reflected": doubled(padding_mode="reflect"),
}


@pytest.fixture(autouse=True)
def without_regions(monkeypatch):
    monkeypatch.setattr(build._Passes, "fuse_regions", lambda self, program: program)


def is_folded(model):
    return "upsample" not in lowtide.train_step(model, "1GiB", fuse=True).prepare(*images()).code


@pytest.mark.parametrize("name", FOLDED | OTHERS)
def test_results_are_eager_s(name):
    model = (FOLDED | OTHERS)[name]
    assert_like_eager(model, images, [whole_step], fuse=True, memory="1GiB", steps=1)
    assert is_folded(model()) == (name in FOLDED)


def test_at_the_lowest_peak():
    assert_like_eager(FOLDED["after a skip"], images, FORMS, fuse=True, steps=1)


def test_under_autocast():
    options = {"context": partial(torch.autocast, "cpu"), "fuse": True, "steps": 1}
    assert_like_eager(FOLDED["after a skip"], images, [whole_step], 3e-3, **options)


def test_a_size_that_is_no_doubling_follows_some_that_are():
    sizes = itertools.cycle([(64, 48), (80, 60), (72, 52), (68, 56), (67, 56), (68, 55)])
    options = {"fuse": True, "memory": "1GiB", "steps": 6}
    assert_like_eager(FOLDED["to a size"], lambda: images(*next(sizes)), [whole_step], **options)


def test_a_registered_rule_is_not_bypassed(monkeypatch):
    def rule(grad, *_):
        return F.max_pool2d(grad, 2)

    monkeypatch.setitem(registered_rules, operator("aten.upsample_nearest2d"), rule)
    assert not is_folded(FOLDED["plain"]())
