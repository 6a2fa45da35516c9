"""Measures how much memory a call allocates, without disturbing the user's own profiler."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import TypeVar

import torch

from lowtide import _torch

T = TypeVar("T")


def helper_thread() -> ThreadPoolExecutor:
    """A thread to measure on. A profiler started on the caller's would end the caller's own."""
    return ThreadPoolExecutor(1, thread_name_prefix="lowtide-measure")


def peak_of(run: Callable[[], object], device: torch.device) -> int:
    """The most that `run` holds at once on `device`. The thread must have no profiler."""
    return max(accumulate(_torch.allocations(run, device), initial=0))


def metered(run: Callable[[], T], device: torch.device) -> tuple[T, int]:
    """What `run` returns, and its peak. Under a profiler it runs twice, so it must be pure."""
    if _torch.is_profiled():
        with helper_thread() as helper:
            peak = helper.submit(peak_of, run, device).result()
        return run(), peak
    results: list[T] = []
    peak = peak_of(lambda: results.append(run()), device)
    return results.pop(), peak
