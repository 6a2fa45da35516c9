"""What `memory=` can say, and how it becomes bytes."""

from __future__ import annotations

import math
import numbers
import re
from pathlib import Path

import psutil
import torch

from lowtide.errors import ArgumentError
from lowtide.sizes import parse_size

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


class Budget:
    def __init__(self, memory: object) -> None:
        self.bytes: int | None = None
        """None for "min", and for a share or "auto" until the first step is planned."""
        self.share: float | None = None
        word = memory.strip().lower() if isinstance(memory, str) else None
        self.is_lowest, self.is_auto = word == "min", word == "auto"
        if self.is_lowest or self.is_auto:
            return
        if word and (percent := re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*%", word)):
            self.share = float(percent[1]) / 100
        elif word:
            self.bytes = parse_size(word)
        elif isinstance(memory, numbers.Real) and not isinstance(memory, bool):
            self.bytes = int(float(memory)) if float(memory).is_integer() else None
        amount = self.bytes if self.share is None else self.share
        if amount is None:
            raise ArgumentError(f"memory={memory!r} is no budget; give {_FORMS}")
        if amount <= 0:
            raise ArgumentError(f"memory={memory!r} is no budget; it must be positive")

    def limit(self, device: torch.device) -> float:
        """What may be used now, though the budget may not be in bytes yet."""
        if self.bytes is not None:
            return self.bytes
        return _HEADROOM * free_bytes(device) if self.is_auto else math.inf

    def resolved(self, free: int, plain_peak: int, trainable_bytes: int) -> int | None:
        """The bytes that a first step would turn this budget into."""
        if self.bytes is not None or self.is_lowest:
            return self.bytes
        if self.share is not None:
            return math.ceil(self.share * plain_peak)
        return max(int(_HEADROOM * free) - OPTIMIZER_COPIES * trainable_bytes, 1)


def free_bytes(device: torch.device) -> int:
    if device.type in ("cpu", "meta"):
        return min(psutil.virtual_memory().available, *_container_room())
    cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
    return torch.accelerator.get_memory_info(device)[0] + cached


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
