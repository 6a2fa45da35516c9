"""`make gpu-check` runs these."""

import pytest
import torch
from oracle import Sandwich, assert_like_eager, energy, features, mlp
from pipelined import Language, tokens

import lowtide
from benchmarks.meter import MIB, device_peaks

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("fuse", [False, True])
def test_results_and_draws_are_eager_s(fuse):
    assert_like_eager(
        lambda: Language(2, 64, dropout=0.2).cuda(),
        lambda: [each.cuda() for each in tokens(8, 512)],
        tolerance=1e-4,
        fuse=fuse,
    )


def test_autocast():
    assert_like_eager(
        lambda: Sandwich().cuda(),
        lambda: [features().cuda()],
        tolerance=1e-2,
        context=lambda: torch.autocast("cuda", torch.bfloat16),
    )


@pytest.mark.parametrize("fuse", [False, True])
def test_allocated_and_reserved_bytes_keep_to_their_bounds(fuse):
    model, x, budget = mlp(8, 1024).cuda(), features(16384, 1024).cuda(), 700 * MIB
    step = lowtide.train_step(model, budget, loss=energy, fuse=fuse)
    allocated, reserved = device_peaks(lambda: [(step(x), model.zero_grad()) for _ in range(3)])
    assert allocated <= budget < step.plan.plain_peak_bytes
    assert reserved <= 1.5 * budget + 256 * MIB


def test_auto_is_what_the_device_has_free():
    step = lowtide.train_step(Sandwich().cuda())
    budget, (free, _) = step.prepare(features().cuda()).budget_bytes, torch.cuda.mem_get_info()
    assert 0.8 * free < budget < free + torch.cuda.memory_reserved()
