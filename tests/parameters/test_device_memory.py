"""`device_memory=` bounds all that training allocates, from the model's construction on."""

from functools import partial

import pytest
import torch
from oracle import energy, features, mlp
from torch import optim

import lowtide
from benchmarks.meter import peak_bytes
from lowtide.parameters.optimizer.probe import StateSizes

WIDTH, ROWS = 128, 1024


def logged(output):
    loss = energy(output)
    assert loss.item() >= 0
    return loss


def train(device_memory, make=optim.AdamW, dtype=torch.float32, accumulates=False, **options):
    torch.manual_seed(0)
    model = mlp(3, WIDTH).to(dtype)
    options = {"loss": energy, "optimizer": make(model.parameters()), "fuse": False} | options
    step, x = (
        lowtide.train_step(model, device_memory=device_memory, **options),
        features(ROWS, WIDTH),
    )
    x, plans = x.to(dtype), []
    for _ in range(2):
        if accumulates:
            with step.accumulate():
                step(x)
            plans.append(step.plan)
        step(x)
        plans.append(step.plan)
    return max(plans, key=lambda plan: plan.device_peak_bytes)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"make": partial(optim.AdamW, fused=True), "max_grad_norm": 1, "accumulates": True},
        {"dtype": torch.bfloat16, "master_weights": True},
        {"loss": logged},
    ],
)
def test_all_of_training_fits(options):
    plan = train("70%", **options)
    budget, plans = plan._budgets.device.bytes, []
    train(budget, **options)  # Measuring a small kernel may exceed a budget.
    peak = peak_bytes(lambda: plans.append(train(budget, **options)))
    assert 0.75 * budget < peak <= plans[0].device_peak_bytes <= budget
    assert plan.peak_bytes < plan.plain_peak_bytes
    assert "weights and buffers" in str(plan) and "optimizer state" in str(plan)


@pytest.mark.parametrize("memory", ["auto", "min"])
def test_the_error_names_a_budget_that_works(memory):
    with pytest.raises(lowtide.BudgetError, match=r"device_memory=\d+ works: weights") as caught:
        train("100KiB", memory=memory)
    least = caught.value.minimum_bytes
    assert train(least, memory=memory).device_peak_bytes <= least


def test_both_budgets_hold():
    assert train("1GiB", memory="3MiB").peak_bytes <= 3 << 20
    with pytest.raises(lowtide.BudgetError, match=r"so memory=\d+ works"):
        train("1GiB", memory="1KiB")


def test_a_function_s_modules_count_and_a_data_set_does_not():
    model, data = mlp(2, WIDTH), features(ROWS, WIDTH)
    step = lowtide.train_step(lambda x: energy(model(x)), device_memory="auto")
    plan, weights = step.prepare(data[:4]), sum(p.nbytes for p in model.parameters())
    assert plan.device_peak_bytes - plan.peak_bytes == 3 * weights + data[:4].nbytes  # As for Adam.
    assert lowtide.train_step(model, loss=energy).prepare(data[:4]).device_peak_bytes is None


@pytest.mark.parametrize(
    "make", [optim.SGD, partial(optim.Adam, amsgrad=True), optim.Adafactor, optim.Rprop]
)
@pytest.mark.parametrize("shape", [(), (10,), (6, 9), (4, 3, 2, 5)])
def test_state_is_predicted_to_the_byte(make, shape):
    optimizer = make([parameter := torch.ones(shape, requires_grad=True)])
    predicted = sum(StateSizes().of(optimizer, optimizer.param_groups[0], parameter, torch.float32))
    parameter.grad = torch.ones(shape)
    optimizer.step()
    assert predicted == sum(each.nbytes for each in optimizer.state[parameter].values())
