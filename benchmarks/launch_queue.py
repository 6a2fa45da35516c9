"""A model of a host that puts kernels into a GPU's queue, and of the GPU that runs them."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

DEPTH = 1024
"""A launch blocks while so many kernels are pending. CUDA does not document the number."""
_STEPS_TO_SETTLE = 10


class Phases(NamedTuple):
    """A figure for each phase of a Trainer's step: the host's seconds, or its waits."""

    load: float
    """Logging the last step, and fetching a batch."""
    prepare: float
    """Until the model's kernels begin. This is where lowtide records."""
    launch: float
    """Launching the forward and the backward."""
    update: float
    """The check for a NaN loss, clipping and the optimizer."""


class Kernels(NamedTuple):
    """The seconds of each kernel of a step, in order."""

    launch: Sequence[float]
    update: Sequence[float]

    @property
    def seconds(self) -> float:
        return sum(self.launch) + sum(self.update)


def step_seconds(
    host: Phases, waits: Phases, kernels: Kernels, logging_steps: int, depth: int = DEPTH
) -> float:
    """The mean time of a step from one log to the next. A log waits for the GPU.

    A phase that waits does so as it begins, and its launches are evenly spaced.
    """
    now, pending, ends = 0.0, deque([0.0], depth), [0.0]
    for _ in range(min(logging_steps, _STEPS_TO_SETTLE)):
        for seconds, has_waits, launched in zip(host, waits, ((), (), *kernels)):
            now = max(now, pending[-1]) if has_waits else now
            now += 0 if launched else seconds
            for kernel in launched:
                now = max(now + seconds / len(launched), pending[0] if len(pending) == depth else 0)
                pending.append(max(now, pending[-1]) + kernel)
        ends.append(max(now, pending[-1]))
    rest = max(logging_steps - _STEPS_TO_SETTLE, 0)
    return (ends[-1] + rest * (ends[-1] - ends[-2])) / logging_steps
