"""Reports a GPU's memory use, and simulates CUDA's caching allocator."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch

from lowtide import _torch
from lowtide._torch.allocator import Segment
from lowtide.backends.base import Trace
from lowtide.support.sizes import format_size
from lowtide.target import LEAST_BLOCK, AllocatorRules

_MIB = 1 << 20


class Usage(NamedTuple):
    """A breakdown of an accelerator's memory, in bytes."""

    total: int
    allocated: int
    reserved: int
    gaps: int
    """Reserved bytes between live blocks, which the allocator cannot give back."""
    unreserved: int
    """Bytes that this process could still reserve."""
    others: int
    """Bytes taken by other processes and the CUDA context."""

    @staticmethod
    def of(device: torch.device) -> Usage:
        free, total = torch.accelerator.get_memory_info(device)
        stats = torch.accelerator.memory_stats(device)
        names = ("allocated", "reserved", "inactive_split")
        used, reserved, gaps = (stats.get(f"{name}_bytes.all.current", 0) for name in names)
        allowed = int(_torch.memory_fraction(device) * total) - reserved
        return Usage(total, used, reserved, gaps, min(free, allowed), total - free - reserved)

    @property
    def available(self) -> int:
        """The bytes that a step can count on, whatever the sizes of its tensors."""
        return max(self.unreserved + self.reserved - self.allocated - self.gaps, 0)

    def explained(self) -> str:
        cached = self.reserved - self.allocated
        advice = 'Lower memory=, or use memory="auto"'
        if AllocatorRules.current().has_gaps and cached > self.total / 50:
            advice += ", or set PYTORCH_ALLOC_CONF=expandable_segments:True to close the gaps"
        if self.others > self.total / 10:
            advice += ", or stop what else uses the device"
        return (
            f"Of the device's {format_size(self.total)}, tensors take "
            f"{format_size(self.allocated)}, PyTorch has reserved {format_size(self.reserved)} "
            f"with the gaps between them, and others take {format_size(self.others)}. {advice}."
        )


@dataclass(eq=False)
class _Block:
    size: int
    is_small: bool
    is_used: bool = False
    before: _Block | None = None
    after: _Block | None = None


def reserved_peak(trace: Trace, limit: float, segments: Iterable[Segment] = ()) -> float:
    """The most that a caching allocator with these `segments` reserves anew to serve `trace`.

    It releases unused segments only to stay under `limit`. If that is not enough, it is infinite.
    """
    allocator, live = _Simulation(AllocatorRules.current(), limit, segments), dict[int, _Block]()
    for number, size in trace:
        if number in live:
            allocator.free(live.pop(number))
        elif block := allocator.allocate(size):
            live[number] = block
        else:
            return math.inf
    return allocator.peak


class _Simulation:
    """A best-fit allocator with small and large pools. When full, it releases unused segments."""

    def __init__(self, settings: AllocatorRules, limit: float, segments: Iterable[Segment]) -> None:
        self._settings, self._limit = settings, limit
        self._pools: tuple[list[_Block], list[_Block]] = [], []
        self._reserved = self.peak = 0
        for is_small, sizes in segments:
            blocks = [_Block(size, is_small, is_used) for size, is_used in sizes]
            for first, second in pairwise(blocks):
                first.after, second.before = second, first
            self._pools[is_small].extend(block for block in blocks if not block.is_used)
        for pool in self._pools:
            pool.sort(key=_size)

    def allocate(self, size: int) -> _Block | None:
        settings, is_small = self._settings, size <= _MIB
        pool = self._pools[is_small]
        at = bisect.bisect_left(pool, size, key=_size)
        is_oversize = size >= settings.max_split
        too_large = size + settings.oversize_slack if is_oversize else settings.max_split
        block = (
            pool.pop(at) if at < len(pool) and pool[at].size < too_large else self._segment(size)
        )
        if block is None:
            return None
        rest = block.size - size
        if rest >= LEAST_BLOCK if is_small else rest > _MIB and not is_oversize:
            block.size, block.after = size, _Block(rest, is_small, False, block, block.after)
            if block.after.after:
                block.after.after.before = block.after
            bisect.insort(pool, block.after, key=_size)
        block.is_used = True
        return block

    def _segment(self, size: int) -> _Block | None:
        whole = -(-size // (2 * _MIB)) * 2 * _MIB
        whole = self._settings.large_segment if _MIB < size < 10 * _MIB else whole
        if self._reserved + whole > self._limit:
            for pool in self._pools:
                self._reserved -= sum(b.size for b in pool if not (b.before or b.after))
                pool[:] = [block for block in pool if block.before or block.after]
        if self._reserved + whole > self._limit:
            return None
        self._reserved += whole
        self.peak = max(self.peak, self._reserved)
        return _Block(whole, size <= _MIB)

    def free(self, block: _Block) -> None:
        pool, block.is_used = self._pools[block.is_small], False
        if (after := block.after) and not after.is_used:
            pool.remove(after)
            _join(block, after)
        if (before := block.before) and not before.is_used:
            pool.remove(before)
            _join(before, block)
            block = before
        bisect.insort(pool, block, key=_size)


def _size(block: _Block) -> int:
    return block.size


def _join(first: _Block, second: _Block) -> None:
    first.size, first.after = first.size + second.size, second.after
    if first.after:
        first.after.before = first
