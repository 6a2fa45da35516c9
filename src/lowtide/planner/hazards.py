"""Proves that a schedule's transfers are safe, however long each of them takes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from lowtide.errors import IRError
from lowtide.planner.graph import Graph
from lowtide.planner.transfers import Boundaries, Kind, Phase, Transfer, events


def verify_transfers(graph: Graph, order: np.ndarray, transfers: Sequence[Transfer]) -> None:
    """Raise `IRError` if memory is used, reused or given up before its transfer has ended."""
    replay, due = _Replay(graph, Boundaries(graph, order)), defaultdict(list)
    for at, phase, transfer in events(transfers):
        due[at].append((phase, transfer))
    for at, node in enumerate([*order.tolist(), None]):
        for phase, transfer in due.pop(at, ()):
            replay.do(at, phase, transfer)
        replay.run(at, node)
    _require(not due, "a transfer lies outside the schedule", len(order))


def _require(holds: object, otherwise: str, at: int) -> None:
    if not holds:
        raise IRError(f"unsafe transfers at step {at}: {otherwise}. This is a bug in lowtide.")


class _Replay:
    """Follows what each slot and buffer holds, with every transfer as slow as it can be."""

    def __init__(self, graph: Graph, boundaries: Boundaries) -> None:
        assert graph.traffic
        self._graph, self._traffic, self._level = graph, graph.traffic, boundaries.level
        self._moving: dict[int, Transfer] = {}
        self._loaded: dict[int, int] = {}
        """For a source on the device, its slot."""
        self._spilled: dict[int, int] = {}
        """For a buffer that must not be touched, its slot."""
        self._first: dict[int, Transfer] = {}
        self._unsent: int | None = None

    def do(self, at: int, phase: Phase, transfer: Transfer) -> None:
        kind, item, slot = transfer.kind, transfer.item, transfer.slot
        first = self._first.setdefault(slot, transfer)
        _require(self._level[at] == self._level[first.start], "a slot crosses a loop's border", at)
        if phase in (Phase.START_IN, Phase.START_OUT):
            is_taken = slot in self._moving or slot in self._loaded.values()
            _require(not is_taken, "a slot is reused before its transfer has ended", at)
            self._moving[slot] = transfer
            self._start(at, transfer)
        elif phase is Phase.RELEASE:
            _require(self._loaded.pop(item, None) == slot, "a copy is given up too soon", at)
        else:
            _require(self._moving.pop(slot, None) == transfer, "a transfer ends unstarted", at)
            if kind is Kind.LOAD:
                _require(self._loaded.setdefault(item, slot) == slot, "a copy is replaced", at)
            elif kind is Kind.RELOAD:
                del self._spilled[item]

    def _start(self, at: int, transfer: Transfer) -> None:
        kind, item, slot = transfer.kind, transfer.item, transfer.slot
        if kind is Kind.SEND:
            _require(self._unsent == item, "a send does not follow its node", at)
            self._unsent = None
        elif kind is Kind.SPILL:
            _require(self._spilled.setdefault(item, slot) == slot, "a buffer is spilled twice", at)
        elif kind is Kind.RELOAD:
            _require(self._spilled.get(item) == slot, "a reload has no spill", at)

    def run(self, at: int, node: int | None) -> None:
        """Run a node, or with None end the schedule."""
        graph = self._graph
        _require(self._unsent is None, "a result is never sent", at)
        if node is None:
            _require(not (self._moving or self._spilled or self._loaded), "a transfer is open", at)
            return
        if node in self._traffic.pauses:
            _require(not (self._moving or self._loaded), "a transfer is open in a pause", at)
        sources = self._traffic.uses.get(node, ())
        _require(self._loaded.keys() >= set(sources), "an input is read before it arrives", at)
        touched = graph.read[graph.first_read[node] : graph.first_read[node + 1]].tolist()
        touched += range(graph.first_write[node], graph.first_write[node + 1])
        _require(
            self._spilled.keys().isdisjoint(touched), "a buffer is used while it is offloaded", at
        )
        if node in self._traffic.sends:
            self._unsent = node
