"""A rank's search counts what the rank holds beside its stages."""

import pytest
import torch
from torch import nn

import lowtide
from conformance.ranks import on_ranks


def blocks(width, hidden):
    pairs = [(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)) for _ in range(2)]
    return nn.Sequential(*pairs[0], *pairs[1])


def test_splits_are_chosen_for_the_room_that_the_gradients_leave():
    def seconds(memory):
        with torch.device("meta"):
            model = blocks(1024, 4096)  # Each rank has 32 MiB of gradients.
        hardware, pipeline = lowtide.Hardware(1e13, 5e11, 1e11, 0), lowtide.Pipeline("1f1b", 2)
        options = {"ranks": 2, "hardware": hardware, "pipeline": pipeline, "loss": torch.mean}
        return lowtide.simulate(model, torch.empty(2, 512, 1024), memory=memory, **options).seconds

    assert seconds("52MiB") < 0.75 * seconds("min")


@pytest.mark.slow
@on_ranks(2)
def test_an_evaluation_does_not_decide_how_training_is_split():
    def splits(evaluates):
        pipeline, x = lowtide.Pipeline("1f1b", 2, cuts=["3"]), torch.ones(2, 512, 64)
        step = lowtide.train_step(blocks(64, 512), "min", loss=torch.mean, pipeline=pipeline)
        if evaluates:
            step.evaluate(x)
        return [rank.split for rank in step.prepare(x).ranks]

    assert splits(True) == splits(False) != [[], []]


@on_ranks(2)
def test_a_peak_in_the_optimizer_is_named():
    model, pipeline = blocks(256, 256), lowtide.Pipeline("1f1b", 2)
    options = {"loss": torch.mean, "optimizer": torch.optim.AdamW(model.parameters())}
    with pytest.raises(lowtide.BudgetError, match="the optimizer's workspace") as caught:
        lowtide.train_step(model, "600KiB", pipeline=pipeline, **options)(torch.ones(2, 256))
    memory = caught.value.minimum_bytes
    lowtide.train_step(model, memory, pipeline=pipeline, **options)(torch.ones(2, 256))
