"""Transfers: copies between the device and slower memory, which run beside a schedule's nodes.

A transfer starts and ends at *boundaries*: boundary i lies just before step i of the order. The
device's bytes stay booked until it has ended.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from enum import Enum, IntEnum, auto
from typing import NamedTuple

import numpy as np

from lowtide.planner.graph import Graph, Integers
from lowtide.planner.traffic import Route


class Kind(Enum):
    """What a transfer moves. Its `item` is a source, a node, and for the last two a buffer."""

    LOAD = auto()
    SEND = auto()
    SPILL = auto()
    RELOAD = auto()


class Transfer(NamedTuple):
    """One copy, which starts at one boundary and is waited for at another."""

    kind: Kind
    item: int
    route: Route
    start: int
    end: int
    slot: int
    """Its name at run time. A reload has that of its spill."""
    until: int = 0
    """Where a load's copy is given up."""

    @property
    def is_inward(self) -> bool:
        return self.kind in (Kind.LOAD, Kind.RELOAD)


class Phase(IntEnum):
    """What happens at a boundary, in order: memory is given up before more is taken."""

    START_OUT = auto()
    END_OUT = auto()
    RELEASE = auto()
    START_IN = auto()
    END_IN = auto()


def events(transfers: Sequence[Transfer]) -> list[tuple[int, Phase, Transfer]]:
    """All that `transfers` do, with the boundaries, in order. What is due first starts first."""
    found = []
    for transfer in sorted(transfers, key=lambda transfer: transfer.end):
        if transfer.is_inward:
            found += [
                (transfer.start, Phase.START_IN, transfer),
                (transfer.end, Phase.END_IN, transfer),
            ]
        else:
            found += [
                (transfer.start, Phase.START_OUT, transfer),
                (transfer.end, Phase.END_OUT, transfer),
            ]
        if transfer.kind is Kind.LOAD:
            found.append((transfer.until, Phase.RELEASE, transfer))
    return sorted(found, key=lambda event: event[:2])


def size_of(graph: Graph, transfer: Transfer) -> int:
    assert graph.traffic
    if transfer.kind is Kind.LOAD:
        return graph.traffic.sources[transfer.item].nbytes
    if transfer.kind is Kind.SEND:
        return graph.traffic.sends[transfer.item].nbytes
    return int(graph.size[transfer.item])


def moved_bytes(graph: Graph, transfer: Transfer) -> int:
    is_padded = transfer.kind in (Kind.LOAD, Kind.SEND)
    return size_of(graph, transfer) - is_padded * transfer.route.padding


def added_bytes(graph: Graph, order: np.ndarray, transfers: Sequence[Transfer]) -> Integers:
    """What `transfers` add to the bytes in use at each step. Spills make that negative."""
    if not (transfers and graph.traffic):
        return np.zeros(len(order), np.int64)
    change = np.zeros(len(order) + 1, np.int64)
    for transfer in transfers:
        size = size_of(graph, transfer)
        if transfer.kind is Kind.SPILL:
            change[transfer.end] -= size
        elif transfer.kind is Kind.RELOAD:  # Ops that work in place may hand the padding on.
            change[transfer.start] += size + transfer.route.padding
        else:
            change[transfer.start] += size
            change[max(transfer.end, transfer.until)] -= size
    return np.cumsum(change[:-1]) - graph.traffic.used_bytes()[order]


def spilled_bytes(graph: Graph, transfers: Sequence[Transfer]) -> dict[Route, int]:
    """The room that the spills take at the end of each route."""
    taken: dict[Route, int] = defaultdict(int)
    for transfer in transfers:
        if transfer.kind is Kind.SPILL:
            taken[transfer.route] += size_of(graph, transfer) + transfer.route.padding
    return dict(taken)


class Boundaries:
    """For each boundary of an order: the time, and the run of a loop that it lies in."""

    def __init__(self, graph: Graph, order: np.ndarray) -> None:
        assert graph.traffic
        self.clock = np.concatenate([[0], np.cumsum(graph.cost[order])])
        """The seconds of computing so far. A step in a loop counts with all its rounds."""
        self.level = np.zeros(len(order) + 1, np.int64)
        """The first boundary of the innermost loop around each, or zero."""
        self.rounds = np.ones(len(order) + 1, np.int64)
        self.loops: list[tuple[int, int]] = []
        """The boundaries before and after each run of a loop."""
        for begin in np.flatnonzero(graph.span[order]).tolist():
            end = begin + int(np.argmax(order[begin:] == order[begin] + graph.span[order[begin]]))
            self.level[begin + 1 : end + 1] = begin + 1
            self.rounds[begin + 1 : end + 1] = graph.traffic.rounds[order[begin + 1]]
            self.loops.append((begin, end + 1))
        self.paused = np.flatnonzero(np.isin(order, graph.traffic.pauses))
        """The steps that are pauses."""
        passed = np.searchsorted(self.paused, np.arange(len(order) + 1))
        self.stretch = np.where(self.level, self.level, -passed)
        """Equal for the boundaries that no pause and no border of a loop lies between."""


def simulated_seconds(graph: Graph, order: np.ndarray, transfers: Sequence[Transfer]) -> float:
    """The time of `order`, with the waits for transfers that computing does not hide."""
    boundaries, delay = Boundaries(graph, order), 0.0
    clock, rounds = boundaries.clock.tolist(), boundaries.rounds.tolist()
    idle_from: dict[tuple[str, bool], float] = defaultdict(float)
    done: dict[int, float] = {}
    for at, phase, transfer in events(transfers):
        if phase in (Phase.START_IN, Phase.START_OUT):
            size = moved_bytes(graph, transfer)
            lane = (transfer.route.name, transfer.is_inward or transfer.route.is_collective)
            begun = max(clock[at] + delay, idle_from[lane])
            done[transfer.slot] = idle_from[lane] = begun + rounds[at] * transfer.route.seconds(
                size
            )
            delay += rounds[at] * size * transfer.route.compute_per_byte
        elif phase is not Phase.RELEASE:
            delay = max(delay, done[transfer.slot] - clock[at])
    return clock[-1] + delay
