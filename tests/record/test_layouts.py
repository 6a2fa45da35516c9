"""Recorded strides and views are the kernels' own."""

import pytest
import torch
import torch.nn.functional as F
from oracle import Sandwich, assert_like_eager, features
from torch import nn

import lowtide


def channels_last(h):
    return h.view(2, 4, 8, 8).permute(0, 3, 1, 2)


KERNELS = {
    "batch norm": lambda m, h: m.norm(h.view(4, 16, 8).transpose(1, 2)),
    "batch norm with gaps": lambda m, h: m.norm(h.view(4, 8, 16)[:, :, ::2].transpose(1, 2)),
    "instance norm": lambda m, h: F.instance_norm(h.view(1, 32, 16).transpose(1, 2)),
    "log sigmoid": lambda m, h: F.logsigmoid(h.t()),
    "channel shuffle": lambda m, h: F.channel_shuffle(channels_last(h), 2),
    "binary cross entropy": lambda m, h: F.binary_cross_entropy(
        h.t().sigmoid(), torch.ones(16, 32), reduction="none"
    ),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_dropout_mask_follows_the_kernel_s_strides(name):
    def middle(model, h):
        return F.dropout(KERNELS[name](model, h)).reshape(-1, 16)

    assert_like_eager(lambda: Sandwich(middle, norm=nn.BatchNorm1d(8)), exact=True)


def base_transposed(h):
    rows = h[:2]
    h.t_()
    return rows.sin().sum() + h.cos()


def base_transposed_then_written(h):
    rows = h[3]
    h.transpose_(0, 1)[1:5].mul_(2)
    return rows.sin() + h


def view_unsqueezed_then_written(h):
    rows = h[:4].unsqueeze_(0)
    rows[..., 1::2].mul_(2)
    return rows.sum() + h


def base_that_gains_a_history(h):
    table = torch.zeros(8, 16)
    row = table[7]
    table.t_()[:, 6:] = h[:, :2]
    return h * row


def through_the_dispatcher(h):
    rows = h[:2]
    torch.ops.aten.t_(h)
    return rows.sin().sum() + h.cos()


@pytest.mark.parametrize(
    "change",
    [
        base_transposed,
        base_transposed_then_written,
        view_unsqueezed_then_written,
        base_that_gains_a_history,
        through_the_dispatcher,
    ],
)
def test_views_keep_their_gradients_when_a_shape_changes_in_place(change):
    assert_like_eager(lambda: Sandwich(lambda m, h: change(h)), lambda: (features(16),))


def test_views_that_changed_their_shapes_in_place_can_be_returned():
    layer, x = nn.Linear(16, 16), features(4)

    def forward(x):
        rows = layer(x)[:2].unsqueeze_(0)
        return rows[..., 1::2].mul_(2), rows

    def results(function):
        odd, rows = function(x)
        return odd, rows, torch.autograd.grad(odd.sum() + rows.square().sum(), layer.weight)

    torch.testing.assert_close(results(lowtide.compile(forward)), results(forward))
