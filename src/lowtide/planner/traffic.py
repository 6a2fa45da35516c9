"""What a graph must move between the device and slower memory, and what it may."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Route(NamedTuple):
    """The way to one kind of slower memory. Each direction carries one transfer at a time."""

    name: str
    latency: float
    per_byte: float
    compute_per_byte: float = 0.0
    """The seconds of computing that each byte displaces."""
    padding: int = 0
    """The bytes that a copy takes beyond its contents, at either end."""
    room: float = 0
    """The bytes that spills may take there."""
    slowness: int = 1
    """How many times longer bytes were measured to take. Estimates leave it out."""
    is_collective: bool = False
    """Whether it leads to the other ranks' shards. Both directions then wait in one line."""

    def seconds(self, nbytes: Any) -> Any:
        return self.latency + nbytes * self.per_byte * self.slowness


class RemoteBuffer(NamedTuple):
    """Something that lives in slower memory."""

    nbytes: int
    """The most that a copy takes on the device."""
    route: Route


class Traffic(NamedTuple):
    """What must move for a graph to run, and what may. Nodes' workspaces include their `uses`."""

    sources: Sequence[RemoteBuffer]
    """The inputs that are not on the device."""
    uses: Mapping[int, Sequence[int]]
    """For a node, the sources that it reads."""
    sends: Mapping[int, RemoteBuffer]
    """For a node, what leaves the device once it has run. That may be in a source's copy."""
    spill_routes: Sequence[Route]
    """Where buffers may wait between two uses, from the best place."""
    can_spill: NDArray[np.bool_]
    rounds: Sequence[int]
    """How often the loops around each node run it."""
    pauses: Sequence[int] = ()
    """The nodes at which no transfer may be under way, and no source on the device."""

    def used_bytes(self) -> NDArray[np.int64]:
        used = np.zeros(len(self.rounds), np.int64)
        for node, sources in self.uses.items():
            used[node] = sum(self.sources[source].nbytes for source in sources)
        return used
