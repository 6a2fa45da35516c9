import itertools
import random

import pytest
import torch
from oracle import FORMS, Sandwich, assert_like_eager, features, mlp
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


def masks_through_data(model, h):
    model.upper[0][1].weight.data *= torch.ones(32, 16).tril()
    return h


def replaces_data(model, h):
    weight = model.upper[0][1].weight
    weight.data = weight.data * 0.9
    return h


def counts(model, h):
    model.count = getattr(model, "count", 0) + 1
    return h / model.count


def rebinds_a_buffer(model, h):
    model.pair = model.pair[::-1]
    return h * model.pair[0]


def draws_in_python(model, h):
    return h * random.random()


def reseeds_without_drawing(model, h):
    torch.manual_seed(5)
    return h


def reseeds_its_own_generator(model, h):
    return h * torch.rand(16, generator=model.generator.manual_seed(3))


def hooks_a_weight(model, h):
    model.upper[0][1].weight.register_hook(lambda gradient: gradient / 2)
    return h


@pytest.mark.parametrize(
    "middle",
    [
        *(masks_through_data, replaces_data, counts, rebinds_a_buffer, draws_in_python),
        *(reseeds_without_drawing, reseeds_its_own_generator, hooks_a_weight),
    ],
)
def test_what_the_forward_does_beside_its_ops_happens_in_every_step(middle):
    def build():
        return Sandwich(middle, pair=[torch.rand(16), torch.rand(16)], generator=torch.Generator())

    assert_like_eager(build, steps=4, static=True)


def agree(scenario):
    """`scenario(wrap)` gives the same with replays as without lowtide."""
    results = []
    for wrap in (lambda model: model, lambda model: lowtide.compile(model, static=True)):
        torch.manual_seed(0)
        results.append(scenario(wrap))
    torch.testing.assert_close(*results)


def test_a_state_that_is_returned_and_kept_in_a_closure_advances():
    def scenario(wrap):
        model, state = mlp(), [torch.zeros(32, 16)]

        def forward(x):
            state[0] = model(x + state[0].detach())
            return state[0]

        run = wrap(forward)
        return [run(features()) for _ in range(4)]

    agree(scenario)


def test_a_tensor_in_a_closure_is_replaced_between_steps():
    def scenario(wrap):
        model, scale, seen = mlp(), [None], []
        run = wrap(lambda x: model(x) * scale[0])
        for _ in range(3):
            scale[0] = torch.rand(16)
            seen.append(run(features()))
        return seen

    agree(scenario)


@pytest.mark.parametrize("order", ["saa", "asa", "aasa", "ssas"])
@pytest.mark.parametrize("is_trained", [False, True])
def test_an_argument_is_at_times_a_tensor_that_the_model_holds(order, is_trained):
    def scenario(wrap):
        model, start = mlp(), features().requires_grad_(is_trained)
        run = wrap(lambda state: model(state) + start)
        given = [start if x == "s" else features().requires_grad_(is_trained) for x in order]
        results = [run(state) for state in given]
        sum(result.square().sum() for result in results).backward()
        return results, start.grad

    agree(scenario)


@pytest.mark.parametrize("change", ["register_hook", "requires_grad_"])
def test_the_forward_changes_each_argument(change):
    def scenario(wrap):
        model, is_hook = mlp(), change == "register_hook"

        def forward(x):
            getattr(x, change)(torch.neg if is_hook else True)
            return model(x)

        run, gradients = wrap(forward), []
        for _ in range(3):
            run(x := features().requires_grad_(is_hook)).sum().backward()
            gradients.append(x.grad)
        return gradients

    agree(scenario)


def test_arguments_come_to_overlap():
    def scenario(wrap):
        model, series = mlp(), features(12)
        run = wrap(lambda first, second: model(first.mul_(2)) * second)
        return [run(series[:4], series[i : i + 4]) for i in (4, 8, 2, 0, 4, 3)], series

    agree(scenario)


def test_batches_that_are_kept_cost_one_more_recording():
    model, batches = build(), [features() for _ in range(6)]
    step = lowtide.train_step(model, static=True)
    for x in batches:
        step(x)
    assert len(model.calls) == 2
