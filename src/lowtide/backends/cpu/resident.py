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
    """One for each compiled step, which has `room` bytes on top of the rest of the process."""

    def __init__(self, room: int) -> None:
        self._room = room + _SLACK
        self._rest = self._most_rest = self._foreseen = -math.inf

    def begin(self) -> None:
        """Pages that other work takes between two steps are not worth returning."""
        if _trim and self._foreseen > 0:
            self._most_rest = max(self._most_rest, self._rest + _resident() - self._foreseen)

    def watch(self, live: int, coming: int) -> None:
        if not _trim:
            return
        if (resident := _resident()) + coming > max(self._rest, self._most_rest) + self._room:
            _trim(0)
            resident = _resident()
            self._rest = resident - live
        self._foreseen = resident + coming + STRIDE


def _resident() -> int:
    with open("/proc/self/statm", "rb", buffering=0) as file:
        return int(file.read(64).split()[1]) * mmap.PAGESIZE
