"""The memory of a step on the CPU that offloads: huge pages, outside the heap, used over and over.

The heap would grow to several times what is in use, or spend a fifth of the step on fresh pages if
it were trimmed. A disk also copies to and from huge pages several times faster.
"""

from __future__ import annotations

import bisect
import threading
import weakref
from collections import deque

import torch
from torch import Tensor

from lowtide.ir import TensorType
from lowtide.offload.pages import HUGE_PAGE, address_of, drop_pages, new_pages
from lowtide.offload.store import in_pages, typed

LEAST_BYTES = 256 << 10
"""Smaller results stay in the heap."""
_SEGMENT_BYTES = 1 << 30


class _Segment:
    """A range of addresses, with its holes in order. Pages that were never used take no memory."""

    def __init__(self, size: int) -> None:
        self.memory, self._holes = new_pages(size), [(0, size)]

    def take(self, size: int) -> int | None:
        """The start of the smallest hole that fits, which keeps the last one, unused, for last."""
        fitting = [(end - start, at) for at, (start, end) in enumerate(self._holes)]
        if not (fitting := [pair for pair in fitting if pair[0] >= size]):
            return None
        start, end = self._holes[at := min(fitting)[1]]
        self._holes[at : at + 1] = [(start + size, end)] if start + size < end else []
        return start

    def give_back(self, start: int, end: int) -> None:
        holes = self._holes
        first = last = bisect.bisect(holes, (start, end))
        if first and holes[first - 1][1] == start:
            first, start = first - 1, holes[first - 1][0]
        if last < len(holes) and holes[last][0] == end:
            last, end = last + 1, holes[last][1]
        holes[first:last] = [(start, end)]

    def trim(self) -> None:
        for start, end in self._holes:
            start, end = start + -start % HUGE_PAGE, end - end % HUGE_PAGE
            if start < end:
                drop_pages(address_of(self.memory) + start, end - start)


class Arena:
    """Hands out whole pages, which come back when the last tensor on them is gone."""

    def __init__(self) -> None:
        self._segments: list[_Segment] = []
        self._freed: deque[tuple[_Segment, int, int]] = deque()
        self._lock = threading.Lock()

    def empty(self, kind: TensorType) -> Tensor:
        return typed(self.pages(kind.nbytes).untyped_storage()[: kind.nbytes], kind)

    def pages(self, nbytes: int) -> Tensor:
        size = in_pages(nbytes)
        with self._lock:
            self._collect()
            for segment in self._segments:
                if (start := segment.take(size)) is not None:
                    break
            else:
                self._segments.append(segment := _Segment(max(size, _SEGMENT_BYTES)))
                start = segment.take(size) or 0
        memory = segment.memory[start : start + size]
        weakref.finalize(memory, self._freed.append, (segment, start, start + size)).atexit = False
        return torch.frombuffer(memory, dtype=torch.uint8)

    def trim(self) -> None:
        """Give the system back the huge pages that are not in use."""
        with self._lock:
            self._collect()
            for segment in self._segments:
                segment.trim()

    def _collect(self) -> None:
        while self._freed:
            segment, start, end = self._freed.popleft()
            segment.give_back(start, end)


arena = Arena()
