"""A fused step computes a cross-entropy from its logits, with eager's results and errors."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_like_eager, energy, whole_step
from torch import nn

import lowtide

CLASSES = 512


class Classifier(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.head, self.loss = nn.Linear(8, CLASSES), loss

    def forward(self, x, labels):
        return self.loss(self.head(x).flatten(0, 1), labels)


def batch(rows=64):
    labels = torch.randint(2, 200, (2 * rows,))
    labels[::3] = 7
    return torch.randn(2, rows, 8), labels


def read_twice(logits, labels):
    log_probs = logits.log_softmax(1)
    return F.nll_loss(log_probs, labels) + energy(log_probs)


def without_class_0(logits, labels):
    return F.cross_entropy(logits.masked_fill(torch.arange(CLASSES) == 0, -torch.inf), labels)


FROM_LOGITS = {
    "mean": F.cross_entropy,
    "ignoring a class": partial(F.cross_entropy, ignore_index=7),
    "ignoring -100": lambda z, y: F.cross_entropy(z, y.masked_fill(y == 7, -100)),
    "ignoring all": lambda z, y: F.cross_entropy(z, 0 * y - 100, reduction="sum"),
    "by rows": lambda z, y: energy(F.cross_entropy(z, y, ignore_index=7, reduction="none") / 6),
    "far from zero": lambda z, y: F.cross_entropy(z.mul(64).round().detach() + 3e4 + 0 * z, y),
    "with a masked class": without_class_0,
    "in float64": lambda z, y: F.cross_entropy(z.double(), y),
    "beside another reader": lambda z, y: F.cross_entropy(z, y) + energy(z),
}
OTHERS = {
    "weighted": partial(F.cross_entropy, weight=torch.linspace(1, 2, CLASSES)),
    "smoothed": partial(F.cross_entropy, label_smoothing=0.1),
    "with bytes for labels": lambda z, y: F.cross_entropy(z, y.byte()),
    "read twice": read_twice,
    "along columns": lambda z, y: F.nll_loss(z.log_softmax(0), y),
}


@pytest.mark.parametrize("name", FROM_LOGITS | OTHERS)
def test_results_are_eager_s(interpreted, name):
    build = partial(Classifier, (FROM_LOGITS | OTHERS)[name])
    for memory in ("min", "1GiB"):
        assert_like_eager(build, batch, [whole_step], fuse=True, memory=memory, steps=2)
    code = lowtide.train_step(build(), "1GiB", fuse=True).prepare(*batch()).code
    assert ("log_softmax" not in code) == (name in FROM_LOGITS)


def test_a_label_past_the_classes_is_eager_s_error(interpreted):
    x, labels = batch()
    labels[5] = CLASSES
    with pytest.raises(IndexError, match=f"Target {CLASSES} is out of bounds"):
        lowtide.train_step(Classifier(F.cross_entropy), fuse=True)(x, labels)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="half precision is not fused on the CPU")
def test_half_precision_logits_are_never_stored_in_float32():
    def build():
        return Classifier(lambda z, y: F.cross_entropy(z.float(), y)).bfloat16()

    def half_batch():
        x, labels = batch()
        return x.bfloat16(), labels

    assert_like_eager(build, half_batch, [whole_step], 2e-3, fuse=True, memory="1GiB", steps=1)
    plan = lowtide.train_step(build(), "1GiB", fuse=True).prepare(*half_batch())
    largest = max(value.type.nbytes for value in plan._details.graph.buffers if value)
    assert largest == 128 * CLASSES * 2
