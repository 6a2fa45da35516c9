"""Peak memory and time, measured from outside the code under test."""

from __future__ import annotations

import gc
import os
import time
from collections.abc import Callable, Iterable
from itertools import accumulate
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

MIB = 2**20

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler logs each start and stop.


def peak_bytes(run: Callable[[], object]) -> int:
    """The most that PyTorch's CPU allocator held during `run`, beyond what it held before.

    Python threads that `run` starts are not seen; `resident_growth` covers those.
    """
    gc.collect()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    if not events:
        raise RuntimeError("no allocation was seen: a profiler started inside ends this one")
    events.sort(key=lambda event: event.start_ns())
    changes = (event.nbytes() for event in events)
    return max(accumulate(changes, lambda held, change: max(held + change, 0), initial=0))


def device_peaks(run: Callable[[], object]) -> tuple[int, int]:
    """The most bytes that CUDA's allocator handed out, and reserved, beyond those before."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    run()
    return (
        torch.cuda.max_memory_allocated() - allocated,
        torch.cuda.max_memory_reserved() - reserved,
    )


def resident_growth(run: Callable[[], object]) -> int:
    """How far the process's resident memory rose during `run`, as Linux saw it."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = _status("VmRSS")
    run()
    return _status("VmHWM") - before


def resident_peak() -> int:
    """The whole process's most resident memory since `resident_growth` last began."""
    return _status("VmHWM")


def _status(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(field + ":")[1].split()[0])


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def covered(spans: Iterable[tuple[int, int]]) -> int:
    """The length of the union of these spans of time."""
    total = reached = 0
    for start, end in sorted(spans):
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total
