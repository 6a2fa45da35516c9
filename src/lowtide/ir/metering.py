"""Measures how much memory a call allocates, without disturbing the user's own profiler."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import TypeVar

import torch

from lowtide import _torch
from lowtide.ir.placement import current_stream

T = TypeVar("T")


def unprofiled(work: Callable[[], T], device: torch.device) -> T:
    """Do `work` where it may start a profiler, which would end one that the caller has running.

    That is this thread if possible: another has library workspaces and algorithms of its own.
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


def peak_of(run: Callable[[], object], device: torch.device) -> int:
    """The most that `run` holds at once on `device`. The thread must have no profiler."""
    return max(accumulate(_torch.allocations(run, device), initial=0))


def metered(run: Callable[[], T], device: torch.device) -> tuple[T, int]:
    """What `run` returns, and its peak. Under a profiler it runs twice, so it must be pure."""
    if _torch.is_profiled():
        peak = unprofiled(lambda: peak_of(run, device), device)
        return run(), peak
    results: list[T] = []
    peak = peak_of(lambda: results.append(run()), device)
    return results.pop(), peak
