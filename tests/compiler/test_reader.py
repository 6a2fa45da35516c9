"""A read lets go of its tensors as it returns, without waiting for the garbage collector."""

import gc
import weakref

import pytest
import torch
from oracle import energy, features, mlp

import lowtide
from lowtide.runtime.reading import Reading


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("spare", [0, 1 << 30])
def test_a_read_keeps_no_tensor_whether_it_fits_or_not(monkeypatch, no_collector, spare):
    evaluate, outcomes = Reading.__call__, []

    def on_copies_first(self, program, held, asked):
        state = {v: t.clone() if torch.is_tensor(t) else t for v, t in program.state.items()}
        alive = [weakref.ref(t) for t in state.values() if torch.is_tensor(t)]
        twin = type(program)(program.inputs, program.ops, program.outputs, state=state)
        fits = evaluate(self, twin, held, spare) is not None
        del twin, state
        outcomes.append((fits, sum(each() is not None for each in alive)))
        return evaluate(self, program, held, asked)

    def loss(output):
        assert energy(output).item() >= 0
        return energy(output)

    monkeypatch.setattr(Reading, "__call__", on_copies_first)
    step = lowtide.train_step(mlp(), "8MiB", loss=loss)
    for rows in (32, 48, 64):
        step(features(rows))
    assert set(outcomes) == {(not spare, 0)}
