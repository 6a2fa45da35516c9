"""Measures how much memory a call allocates, without disturbing the user's own profiler."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import accumulate
from typing import TypeVar

import torch

from lowtide import _torch
from lowtide.ir.placement import current_stream

T = TypeVar("T")


def unprofiled(work: Callable[[], T], device: torch.device) -> T:
    """Run `work` on a thread without a profiler, since starting a second one would end the first.

    The current thread is preferred: another has its own library workspaces and algorithm choices.
    """
    if not _torch.is_profiled():
        return work()
    stream = current_stream(device)

    def as_the_caller() -> T:
        if stream:
            torch.accelerator.set_stream(stream)  # This also sets the device.
        return work()

    with ThreadPoolExecutor(1, thread_name_prefix="lowtide-measure") as helper:
        return helper.submit(as_the_caller).result()


@cache
def can_meter(device: torch.device) -> bool:
    """Whether the device's allocator reports to the profiler. `cudaMallocAsync` does not."""
    with _torch.plain_dispatch():
        allocate = partial(torch.empty, 1, dtype=torch.uint8, device=device)
        return unprofiled(lambda: peak_of(allocate, device), device) > 0


def peak_of(run: Callable[[], object], device: torch.device) -> int:
    """The peak bytes that `run` allocates on `device`. The thread must have no profiler."""
    return max(accumulate(_torch.allocations(run, device), initial=0))


def metered(run: Callable[[], T], device: torch.device) -> tuple[T, int]:
    """The result and peak bytes of `run`, which must be pure: under a profiler it runs twice."""
    if _torch.is_profiled():
        peak = unprofiled(lambda: peak_of(run, device), device)
        return run(), peak
    results: list[T] = []
    peak = peak_of(lambda: results.append(run()), device)
    return results.pop(), peak
