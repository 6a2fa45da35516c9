"""What `memory=` can say, how it becomes bytes, and the error when a step exceeds them."""

from __future__ import annotations

import math
import numbers
import re
from dataclasses import dataclass
from typing import NamedTuple

import torch

from lowtide.backends import backend_for
from lowtide.errors import ArgumentError, BudgetError
from lowtide.support.sizes import format_size, parse_size

_FORMS = 'bytes, a size such as "1.5GiB", a share such as "50%", "min" or "auto"'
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
            raise ArgumentError(f"memory={memory!r} is not a valid budget. Use {_FORMS}.")
        if amount <= 0:
            raise ArgumentError(f"memory={memory!r} is not a valid budget: it must be positive.")
        return budget

    @property
    def is_lowest(self) -> bool:
        return self == Budget()

    def limit(self, device: torch.device) -> float:
        """The bytes that may be used now, even before the budget is resolved."""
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


class Limits(NamedTuple):
    """A budget, and what counts against it beside the step's programs."""

    budget: Budget
    held: int
    """What the host holds for the whole step: constants, copies and libraries' workspaces."""
    recording_peak: int
    """The peak while the model's Python ran, with the values that it read."""

    @property
    def room(self) -> int | None:
        """What is left for the programs. None asks for the lowest peak."""
        return None if self.budget.bytes is None else self.budget.bytes - self.held

    def measuring_room(self, device: torch.device) -> float:
        return self.budget.limit(device) - self.held

    def peak(self, programs: int) -> int:
        """The step's peak, given that of its programs."""
        return max(programs + self.held, self.recording_peak)

    def allow(self, programs: int) -> bool:
        return self.budget.bytes is None or self.peak(programs) <= self.budget.bytes


@dataclass
class DoesNotFit(Exception):
    """A failed search. It becomes a `BudgetError` once all fusions and ranks have been tried."""

    budget_bytes: int
    peak_bytes: int
    cause: str

    def error(self, where: str = "") -> BudgetError:
        return BudgetError(
            f"the step does not fit in {format_size(self.budget_bytes)}{where}. The lowest peak "
            f"found is {format_size(self.peak_bytes)}, so memory={self.peak_bytes} works.\n"
            f"{self.cause}",
            self.peak_bytes,
        )
