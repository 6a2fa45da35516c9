"""What `memory=` can say, and how it becomes bytes."""

from __future__ import annotations

import math
import numbers
import re
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from lowtide.allocator import Usage
from lowtide.errors import ArgumentError
from lowtide.support.sizes import parse_size

_FORMS = 'bytes as an int, a size such as "1.5GiB", a share such as "50%", "min" or "auto"'
OPTIMIZER_COPIES = 2
"""Adam keeps two tensors for each parameter."""
_HEADROOM = 0.9
"""The share of free memory that "auto" takes: allocators hold more than they hand out."""
_CGROUP_FILES = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    (
        "/sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
)


@dataclass(frozen=True)
class Budget:
    """What `memory=` said. A share and "auto" have no bytes until a step resolves them."""

    bytes: int | None = None
    share: float | None = None
    is_auto: bool = False

    @staticmethod
    def parse(memory: object) -> Budget:
        word = memory.strip().lower() if isinstance(memory, str) else None
        if word in ("min", "auto"):
            return Budget(is_auto=word == "auto")
        budget = Budget()
        if word and (percent := re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*%", word)):
            budget = Budget(share=float(percent[1]) / 100)
        elif word:
            budget = Budget(parse_size(word))
        elif isinstance(memory, numbers.Real) and not isinstance(memory, bool):
            budget = Budget(int(float(memory)) if float(memory).is_integer() else None)
        amount = budget.bytes if budget.share is None else budget.share
        if amount is None:
            raise ArgumentError(f"memory={memory!r} is no budget; give {_FORMS}")
        if amount <= 0:
            raise ArgumentError(f"memory={memory!r} is no budget; it must be positive")
        return budget

    @property
    def is_lowest(self) -> bool:
        return self == Budget()

    def limit(self, device: torch.device) -> float:
        """What may be used now, though the budget may not be in bytes yet."""
        if self.bytes is not None:
            return self.bytes
        return _HEADROOM * free_bytes(device) if self.is_auto else math.inf

    def resolved(
        self, free: int, plain_peak: int, trainable_bytes: int, library_bytes: int
    ) -> Budget:
        """The budget in bytes that a first step turns this one into.

        `library_bytes` are part of the peak, and have been taken from what is `free` already.
        """
        if self.share is not None:
            return Budget(math.ceil(self.share * (plain_peak - library_bytes)) + library_bytes)
        if self.is_auto:
            room = int(_HEADROOM * free) - OPTIMIZER_COPIES * trainable_bytes
            return Budget(max(room, 1) + library_bytes)
        return self


def room_after_failure(device: torch.device) -> float:
    """What measuring may take once a step is certain not to fit, to name the true minimum."""
    return free_bytes(device) / 4


def free_bytes(device: torch.device) -> int:
    if device.type in ("cpu", "meta"):
        return min(psutil.virtual_memory().available, *_container_room())
    return Usage.of(device).available


def _container_room() -> list[int]:
    """What each control group around this process has left, page cache counted as free."""
    rooms = [2**63]
    try:
        groups = [line.split(":", 2)[2] for line in Path("/proc/self/cgroup").read_text().split()]
    except (OSError, IndexError):
        return rooms
    nested = {folder for group in groups for folder in (Path(group), *Path(group).parents)}
    for mount, limit, usage, cache in _CGROUP_FILES:
        for folder in (Path(mount + str(each)) for each in nested):
            try:
                stats = dict(
                    line.split() for line in (folder / "memory.stat").read_text().splitlines()
                )
                used = int((folder / usage).read_text()) - int(stats.get(cache, 0))
                rooms.append(int((folder / limit).read_text()) - used)
            except (OSError, ValueError):  # No such group, or "max".
                continue
    return rooms
