"""Clipping, accumulation and master weights inside the step, against a loop in eager."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from oracle import energy, features, mlp
from pipelined import Language, tokens
from torch import nn, optim
from torch.testing import assert_close

import lowtide
from benchmarks.meter import peak_bytes
from conformance.ranks import on_ranks
from lowtide.parameters.optimizer import masters, sizes


def assert_trains_like_eager(max_grad_norm, accumulated, **options):
    torch.manual_seed(0)
    reference = copy.deepcopy(model := Language(depth=2))
    ours, theirs = (optim.SGD(each.parameters(), 0.1, momentum=0.9) for each in (model, reference))
    step = lowtide.train_step(model, optimizer=ours, max_grad_norm=max_grad_norm, **options)
    for _ in range(3):
        *early, last = batches = [tokens() for _ in range(accumulated + 1)]
        with step.accumulate():
            for batch in early:
                step(*batch)
        step(*last)
        for batch in batches:
            reference(*batch).backward()
        if max_grad_norm:
            norm = nn.utils.clip_grad_norm_(reference.parameters(), max_grad_norm)
            assert norm > max_grad_norm
            assert_close(step.grad_norm, norm, rtol=1e-4, atol=0)
        theirs.step()
        theirs.zero_grad()
    assert all(p.grad is None for p in model.parameters())
    is_first = not dist.is_initialized() or dist.get_rank() == 0
    assert_close(
        step.state_dict(), reference.state_dict() if is_first else {}, rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize(("max_grad_norm", "accumulated"), [(0.1, 0), (None, 2), (0.1, 1)])
def test_clipping_and_accumulation(max_grad_norm, accumulated):
    assert_trains_like_eager(max_grad_norm, accumulated)


@on_ranks(2)
def test_clipping_and_accumulation_in_a_pipeline():
    for max_grad_norm in (0.1, None):
        pipeline = lowtide.Pipeline(micro_batches=2, timeout=60)
        assert_trains_like_eager(max_grad_norm, 1, pipeline=pipeline)


def half_model():
    torch.manual_seed(0)
    model = mlp(2).bfloat16()
    first = next(model.parameters())
    first.data = first.data.T.contiguous().T if first.dim() == 2 else first.data
    return model


@pytest.mark.parametrize(
    "make", [optim.AdamW, partial(optim.AdamW, fused=True), optim.NAdam, optim.Adafactor]
)
def test_master_weights_are_those_of_an_optimizer_on_float32_copies(monkeypatch, make):
    monkeypatch.setattr(sizes, "piece_bytes", lambda device: 400)
    model, reference = half_model(), half_model()
    copies = [p.detach().float().contiguous() for p in reference.parameters()]
    ours, theirs = make(model.parameters(), lr=1e-4), make(copies, lr=1e-4)
    step = lowtide.train_step(model, loss=energy, optimizer=ours, master_weights=True, exact=True)
    for turn in range(3):
        if turn == 2:  # A write from outside is kept.
            for tensor in (next(model.parameters()), next(reference.parameters()), copies[0]):
                tensor.data[0] = 0.5
        step(x := features().bfloat16())
        energy(reference(x)).backward()
        for wide, weight in zip(copies, reference.parameters()):
            wide.grad, weight.grad = weight.grad.float().contiguous(), None
        theirs.step()
        for wide, weight in zip(copies, reference.parameters()):
            weight.data.copy_(wide)
    assert_close(
        [ours.state[p][masters.KEY] for p in model.parameters()], copies, rtol=0, atol=1e-7
    )
    assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("master_weights", [False, True])
def test_a_clipped_fused_update_stays_within_the_plan(master_weights):
    model = nn.Linear(1024, 2048).bfloat16()
    optimizer = optim.AdamW(model.parameters(), fused=True)
    options = {"optimizer": optimizer, "max_grad_norm": 1, "master_weights": master_weights}
    step, x = lowtide.train_step(model, loss=energy, **options), features(2, 1024).bfloat16()
    step(x)
    assert peak_bytes(lambda: step(x)) <= step.plan.peak_bytes < 5 * model.weight.nbytes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_grad_norm": 1.0, "optimizer": None}, "needs optimizer="),
        ({"master_weights": True, "optimizer": None}, "needs optimizer="),
        ({"max_grad_norm": 0}, "positive number"),
        ({"max_grad_norm": "1"}, "positive number"),
        ({"max_grad_norm": float("nan")}, "positive number"),
        ({"master_weights": "yes"}, "True or False"),
        ({"device_memory": "much"}, "device_memory='much' is not a valid budget"),
        ({"device_memory": "min", "memory": "1GiB"}, "omit memory="),
    ],
)
def test_bad_options_are_named(options, message):
    model = mlp()
    with pytest.raises(lowtide.ArgumentError, match=message):
        lowtide.train_step(model, **{"optimizer": optim.SGD(model.parameters())} | options)
