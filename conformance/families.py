"""The zoo and the random programs at sizes that often coincide, split and fused.

Each size gives eager's results, and each that a family serves has a full compilation's program.
"""

from __future__ import annotations

import random
from collections import Counter
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import torch

import lowtide
from conformance import Outcome, Verdict, device, fuse, programs, served, zoo
from conformance.interpreted import interpreted
from conformance.judge import judge
from lowtide.compiler.ranking import Ranking
from lowtide.compiler.scheduler import Scheduler
from lowtide.planner import Schedule
from lowtide.split import Split

SIZES = 12
_BATCHES, _LENGTHS = (4, 6, 8, 12), (6, 8, 12, 16)
_ROWS = (32, 36, 40, 48, 56, 60, 64, 72, 80, 84, 96, 108, 120, 128)
"""The models have 4 heads of 8, and a width of 32."""
_LEAST_COMPARED = 60

counts = Counter[str]()


def names() -> list[str]:
    return [*zoo.names(), *programs.names()]


def _of_the_zoo(name: str, make_step) -> list[object]:
    sizes = [(batch, length) for batch in _BATCHES for length in _LENGTHS]
    chosen = iter(random.Random(name).sample(sizes, SIZES))
    batch = lambda: zoo.batch_for(name, *next(chosen))  # noqa: E731
    return zoo.train(partial(zoo.build, name), batch, make_step, SIZES)


def _of_a_program(name: str, make_step) -> list[object]:
    torch.manual_seed(seed := int(name))
    step, seen = make_step(model := programs.RandomModel(seed).to(device())), []
    for rows in random.Random(seed).sample(_ROWS, SIZES):
        x, y = (torch.randn(rows, programs.WIDTH, dtype=torch.float64).to(device()) for _ in "xy")
        loss = step({"x": x, "y": y})
        seen.append([loss, [p.grad for p in model.parameters()], model.average.clone(), x])
        model.zero_grad()
        model.average.zero_()  # Fed back twelve times, it could grow without bound.
    return seen


def _by_backward(model):
    def step(batch):
        output = model(**batch)
        (loss := getattr(output, "loss", output)).backward()
        return loss.detach()

    return step


def _planned(model):
    step = lowtide.train_step(model, "min", fuse=True)
    return lambda batch: step(**batch)


def check(name: str) -> Outcome:
    """These models are too small for the search to split them, so the split is given."""
    zoo.hf.logging.set_verbosity_error()
    train, tolerance = (_of_a_program, 1e-9) if name.isdigit() else (_of_the_zoo, 1e-4)
    slices, tiles = random.Random(name).choice([(2, 0), (4, 0), (1, 2), (2, 4), (1, 12)])
    split = property(
        lambda self: Split(slices, (tiles and self._variants.largest_bytes // tiles) or None)
    )
    expected = train(name, _by_backward)
    with ExitStack() as stack:
        stack.enter_context(patch.object(Ranking, "lowest", split))
        stack.enter_context(patch.object(Scheduler, "frontier", _plain_order))
        if fuse() is not True:
            stack.enter_context(interpreted())
        own = stack.enter_context(served.compared())
        try:
            outcome = judge(partial(train, name, _planned), expected, tolerance)
        except served.Mismatch as mismatch:
            outcome = Outcome(Verdict.WRONG, str(mismatch))
    counts.update(own)
    return outcome


def _plain_order(scheduler, graph, effort):
    return [Schedule.plain(graph)]


def summary() -> tuple[str, bool]:
    text = ", ".join(f"{counts[kind]} {kind}" for kind in (served.SAME, served.OTHER, served.READ))
    return text, counts[served.SAME] >= _LEAST_COMPARED
