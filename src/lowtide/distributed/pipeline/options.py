"""The options of a pipelined step, and their validation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from typing import Any

from lowtide.errors import ArgumentError
from lowtide.schedules.orders import SCHEDULES
from lowtide.support.sizes import parse_size

_MICRO_BATCHES_PER_RANK = 4
_USUAL_CHUNKS = 2


@dataclass(frozen=True)
class Pipeline:
    """Options for running a step as a pipeline over several ranks."""

    schedule: str = "auto"
    """One of `SCHEDULES`, or "auto" for the fastest that fits."""
    micro_batches: int | None = None
    """By default four for each rank. Never more than the batch has samples."""
    chunks: int | None = None
    """The number of stages on each rank."""
    cuts: Sequence[str] | None = None
    """The modules with which the second and later stages begin."""
    group: Any = None
    """A process group, or a `DeviceMesh` with the pipeline along "pp" or its last dimension."""
    timeout: float | timedelta = 600.0
    """How long a rank waits for another, in seconds."""
    _: KW_ONLY
    per_micro_batch: bool = False
    """Run a model whose samples interact, as in batch norm, on each micro-batch separately."""
    device_memory: int | str | None = None
    """A rank's memory for weights, optimizer state and the step. By default, what is free."""

    def __post_init__(self) -> None:
        if self.schedule not in ("auto", *SCHEDULES):
            choices = ", ".join(["auto", *SCHEDULES])
            raise ArgumentError(f"there is no schedule {self.schedule!r}; choose from {choices}")
        for name in ("micro_batches", "chunks"):
            if (count := getattr(self, name)) is not None and (type(count) is not int or count < 1):
                raise ArgumentError(f"{name}={count!r} must be a positive whole number")
        if self.cuts is not None:
            names = (self.cuts,) if isinstance(self.cuts, str) else self.cuts
            if not isinstance(names, Sequence) or not all(isinstance(n, str) for n in names):
                raise ArgumentError(f"cuts={self.cuts!r} must be a list of module names")
            object.__setattr__(self, "cuts", tuple(names))
        if not isinstance(self.timeout, int | float | timedelta) or not 0 < self.seconds < math.inf:
            raise ArgumentError(f"timeout={self.timeout!r} must be a positive number of seconds")
        if not isinstance(self.per_micro_batch, bool):
            raise ArgumentError(f"per_micro_batch={self.per_micro_batch!r} must be True or False")
        if self.device_memory is not None and not self.device_bytes:
            raise ArgumentError(f"device_memory={self.device_memory!r} is not a size like '24GiB'")
        if self.schedule != "auto" and self.chunks:
            self._suited(self.chunks, f"chunks={self.chunks}")

    @property
    def seconds(self) -> float:
        timeout = self.timeout
        return timeout.total_seconds() if isinstance(timeout, timedelta) else timeout

    @property
    def device_bytes(self) -> int | None:
        return None if self.device_memory is None else parse_size(str(self.device_memory))

    def most_micro_batches(self, ranks: int) -> int:
        return self.micro_batches or _MICRO_BATCHES_PER_RANK * ranks

    def candidates(self, ranks: int) -> list[tuple[str, int]]:
        """The schedules to choose from, each with its chunks."""
        if self.cuts is None:
            return self._suited(self.chunks, f"chunks={self.chunks}")
        stages = len(self.cuts) + 1
        made = f"cuts= makes {stages} stages for {ranks} ranks"
        if stages % ranks or self.chunks not in (None, stages // ranks):
            raise ArgumentError(f"{made}; each rank needs {self.chunks or 'the same number'}")
        return self._suited(stages // ranks, made)

    def _suited(self, chunks: int | None, given: str) -> list[tuple[str, int]]:
        names = list(SCHEDULES) if self.schedule == "auto" else [self.schedule]
        pairs = [(name, SCHEDULES[name].chunks or chunks or _USUAL_CHUNKS) for name in names]
        if suited := [pair for pair in pairs if chunks in (None, pair[1])]:
            return suited
        raise ArgumentError(f"{given}, but {self.schedule} needs {pairs[0][1]} stage(s) per rank")
