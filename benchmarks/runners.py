"""Runs each contestant in a process of its own that keeps its heap.

By default glibc returns large blocks to the system, and an eager step on the CPU then spends up to
40% of its time in page faults. A GPU's allocator keeps its blocks, so a gain of that kind would
say nothing about one.
"""

import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks.meter import peak_bytes, seconds

_KEEP_THE_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
_step: Callable[[], object]


def restart_keeping_the_heap() -> None:
    """glibc reads its settings only when a process starts. Child processes inherit them."""
    if not _KEEP_THE_HEAP.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, {**os.environ, **_KEEP_THE_HEAP})


class Runner:
    """A process that holds the step that `build` makes, and runs it on request."""

    def __init__(self, build: Callable[[], Callable[[], object]]) -> None:
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._process.submit(_build, build).result()

    def measure(self, meter: Callable[[Any], Any]) -> Any:
        """`meter(step)`, in the runner's process."""
        return self._process.submit(_measure, meter).result()

    def seconds(self) -> float:
        return self.measure(seconds)

    def peak_bytes(self) -> int:
        return self.measure(peak_bytes)

    def close(self) -> None:
        self._process.shutdown()


def _build(build: Callable[[], Callable[[], object]]) -> None:
    global _step
    _step = build()


def _measure(meter: Callable[[Callable[[], object]], float]) -> float:
    return meter(_step)
