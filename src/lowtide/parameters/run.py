"""What a step needs to know of the other ranks, when they hold shards of its weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

from lowtide.ir.requests import Request
from lowtide.lower import Code


class Peers:
    """The ranks that take part in one call of a step. This class is for a step that has none."""

    hold_shards = False
    held_bytes = 0
    """What is allocated for them throughout the call."""
    opening_bytes = 0
    """What is allocated for them before the recording, at the most."""
    least_free: float = math.inf
    """The free memory of the rank that has least, while a budget is "auto"."""

    def before_collective(self, group: str | None) -> None:
        """Wait until the ranks of this process group, or all, are about to communicate too."""

    def await_collective(self) -> bool:
        """At the end of a recording: whether another's waits for a collective with this rank."""
        return False

    def reading(self, code: Code, inputs: Sequence[Tensor]) -> AbstractContextManager[None]:
        """A context for the run of a value read, which the others may know nothing of."""
        return nullcontext()

    def serve(self, request: Request, operands: Sequence[Tensor]) -> list[None] | None:
        """Answer a `Reduce`, a `Reduced` or an `Approach`."""
        raise NotImplementedError
