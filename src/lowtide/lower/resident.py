"""Holds the process's resident memory near the budget.

glibc keeps the pages of freed tensors, and the gaps between live ones can double what a step takes.
Asking it to return them changes none of its settings.
"""

from __future__ import annotations

import ctypes
import math
import mmap
import sys

STRIDE = 8 << 20
"""A step looks at its resident memory each time that it has allocated so much."""
_SLACK = 16 << 20

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class Gaps:
    """One for each compiled step, which has `room` bytes."""

    def __init__(self, room: int) -> None:
        self._room, self._limit, self._foreseen = room, -math.inf, 0

    def begin(self) -> None:
        """What the process grew by between two steps is not theirs to return."""
        if _trim:
            self._limit += max(_resident() - self._foreseen, 0)

    def watch(self, live: int, coming: int) -> None:
        if not _trim:
            return
        if (resident := _resident()) + coming > self._limit:
            _trim(0)
            resident = _resident()
            self._limit = resident - live + self._room + _SLACK
        self._foreseen = resident + coming + STRIDE


def _resident() -> int:
    with open("/proc/self/statm", "rb", buffering=0) as file:
        return int(file.read(64).split()[1]) * mmap.PAGESIZE
