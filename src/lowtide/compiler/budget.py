"""What `memory=` can say, and how it becomes bytes."""

from __future__ import annotations

import math
import numbers
import re
from dataclasses import dataclass

import torch

from lowtide.backends import backend_for
from lowtide.errors import ArgumentError
from lowtide.support.sizes import parse_size

_FORMS = 'bytes as an int, a size such as "1.5GiB", a share such as "50%", "min" or "auto"'
OPTIMIZER_COPIES = 2
"""Adam keeps two tensors for each parameter."""
_HEADROOM = 0.9
"""The share of free memory that "auto" takes: allocators hold more than they hand out."""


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
        return _HEADROOM * backend_for(device).free_bytes() if self.is_auto else math.inf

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
    return backend_for(device).free_bytes() / 4
