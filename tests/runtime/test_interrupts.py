"""Wherever Ctrl-C lands, PyTorch works as before, and the weights are all old or all new."""

import copy
import random
import signal
import sys
from contextlib import suppress
from itertools import count

import pytest
import torch
from oracle import FORMS, Sandwich, energy, features
from torch import nn

import lowtide
from lowtide import _torch


def interrupted(run, moment):
    """Ctrl-C comes at that call of a Python function, counted from 0. Returns their number."""
    calls = count()

    def profile(frame, event, arg):
        if event == "call" and next(calls) == moment:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    with suppress(KeyboardInterrupt):
        sys.setprofile(profile)
        try:
            run()
        finally:
            sys.setprofile(None)
    return next(calls)


def moments(run, most):
    total = interrupted(run, -1)
    return sorted(random.Random(0).sample(range(total), min(most, total)))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("form", FORMS)
def test_no_mode_or_patch_outlives_the_step(form):
    model, x = Sandwich(), features()
    step, expected = form(model, memory="1GiB", fuse=False), model(x).detach()
    handler, enter = signal.getsignal(signal.SIGINT), torch.autocast.__enter__
    step(x), step(x)
    for moment in moments(lambda: step(x), 150):
        interrupted(lambda: step(x), moment)
        assert not _torch.has_modes() and not _torch.innermost_saved_tensor_hooks(), moment
        assert torch.is_grad_enabled() and torch.autocast.__enter__ is enter, moment
        assert signal.getsignal(signal.SIGINT) is handler, moment
    assert step(x) == expected


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("has_masters", [False, True])
def test_all_weights_are_updated_with_their_state_or_none(has_masters):
    dtype = torch.bfloat16 if has_masters else torch.float32
    model, x = nn.Linear(1536, 1024, dtype=dtype), features(2, 1536).to(dtype)
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
    options = {"optimizer": optimizer, "master_weights": has_masters, "exact": True}
    step = lowtide.train_step(model, loss=energy, **options)
    step(x), step(x)

    def tensors():
        return [t.detach() for p in model.parameters() for t in (p, *optimizer.state[p].values())]

    old, chosen = copy.deepcopy(tensors()), moments(lambda: step(x), 40)
    new = copy.deepcopy(tensors())
    for moment in chosen:
        for tensor, start in zip(tensors(), old, strict=True):
            tensor.copy_(start)
        model.zero_grad()
        interrupted(lambda: step(x), moment)
        assert any(all(map(torch.equal, tensors(), each)) for each in (old, new)), moment


@pytest.mark.parametrize("has_written", [False, True])
def test_an_interrupt_that_the_optimizer_raises_waits_too_if_it_can(has_written, monkeypatch):
    model, x, calls = Sandwich(), features(), count()
    twin, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), 0.1)
    twin(x).backward(), torch.optim.SGD(twin.parameters(), 0.1).step()

    def raising(self, update=torch.optim.SGD.step):
        is_now = next(calls) == 3
        if has_written or not is_now:
            update(self)
        if is_now:
            raise KeyboardInterrupt

    monkeypatch.setattr(torch.optim.SGD, "step", raising)
    step = lowtide.train_step(model, optimizer=optimizer)
    with pytest.raises(KeyboardInterrupt):
        step(x)
    if has_written:
        with pytest.raises(lowtide.LowtideError, match="failed halfway"):
            step(x)
    else:
        torch.testing.assert_close(model.state_dict(), twin.state_dict())
