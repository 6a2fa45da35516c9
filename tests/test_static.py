import itertools

import pytest
import torch
from oracle import FORMS, Sandwich, assert_like_eager, features
from torch import nn

import lowtide


def build():
    def middle(model, h):
        model.calls.append(1)
        return model.noise(h) * torch.tensor(2.0).add_(1)

    return Sandwich(middle, calls=[], noise=nn.Sequential(nn.BatchNorm1d(16), nn.Dropout()))


def test_results_are_eagers_as_shapes_come_and_go():
    rows = itertools.cycle([32, 8, 32, 8, 20])
    assert_like_eager(build, lambda: (features(next(rows)),), steps=5, static=True)


@pytest.mark.parametrize("form", FORMS)
def test_python_runs_once_for_each_shape(form):
    model = build()
    step = form(model, static=True)
    for rows in (32, 8, 32, 8, 32):
        step(features(rows))
    assert len(model.calls) == 2


def test_a_value_that_python_read_is_checked():
    class Model(Sandwich):
        def forward(self, x, mask):
            return super().forward(x if mask.all() else x[mask])

    kept = itertools.cycle([32, 5, 32, 9, 5, 9])
    assert_like_eager(
        Model, lambda: (features(), torch.arange(32) < next(kept)), steps=6, static=True
    )


def test_a_step_that_cannot_be_replayed_says_so_once(caplog):
    model = Sandwich(lambda m, h: setattr(m, "hidden", h) or h)
    step = lowtide.train_step(model, static=True)
    for x in (features(), features()):
        step(x)
        torch.testing.assert_close(model.hidden, model.lower(x))
    assert [r.message.count("leaves a tensor behind") for r in caplog.records] == [1]
