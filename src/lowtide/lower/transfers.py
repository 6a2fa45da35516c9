"""Writes a schedule's transfers as calls of a `Mover`."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

from lowtide.ir import Value
from lowtide.ir.requests import Send
from lowtide.lower.storage import StepGraph, StorageGraph
from lowtide.planner import Schedule
from lowtide.planner.hazards import verify_transfers
from lowtide.planner.transfers import Kind, Phase, Transfer, events

if TYPE_CHECKING:
    from lowtide.lower.codegen import _Writer


class TransferWriter:
    """Emits the lines for each boundary. The code takes its mover as one more input."""

    def __init__(
        self, writer: _Writer, storage: StorageGraph, graph: StepGraph, schedule: Schedule
    ) -> None:
        self._writer, self._storage, self._graph = writer, storage, graph
        self._sources = list(storage.offloading.inputs)
        self._due: dict[tuple[int, bool], list[tuple[Phase, Transfer]]] = defaultdict(list)
        for at, phase, transfer in events(schedule.transfers):
            self._due[at, phase >= Phase.START_IN].append((phase, transfer))
        if graph.traffic:
            verify_transfers(graph, schedule.order, schedule.transfers)
        if schedule.transfers:
            writer.take_mover()
            for value in self._sources:
                writer.line(f"away_{writer.name(value)} = {writer.name(value)}")
            writer.free(self._sources)

    def outward(self, at: int) -> None:
        """Emit what gives up memory at a boundary."""
        writer = self._writer
        for phase, each in self._due.get((at, False), ()):
            if phase is Phase.RELEASE:
                writer.free([self._value(each)])
            elif each.kind is Kind.SEND:  # The host has started it, in serving the request.
                if phase is Phase.END_OUT:
                    request = self._storage.nodes[each.item].request
                    assert isinstance(request, Send)
                    writer.line(f"mover.wait({request!r})")
            elif phase is Phase.START_OUT:
                name = writer.name(value := self._value(each))
                writer.line(f"mover.spill({each.slot}, {name}, {each.route.name!r})")
                writer.free([value])
            else:
                writer.line(f"mover.wait({each.slot})")

    def inward(self, at: int) -> None:
        """Emit what takes memory at a boundary."""
        writer = self._writer
        for phase, each in self._due.get((at, True), ()):
            if phase is Phase.END_IN:
                writer.assign(self._value(each), f"mover.wait({each.slot})")
            elif each.kind is Kind.LOAD:
                writer.line(f"mover.load({each.slot}, away_{writer.name(self._value(each))})")
            else:
                writer.line(f"mover.reload({each.slot})")

    def _value(self, transfer: Transfer) -> Value:
        value = (self._sources if transfer.kind is Kind.LOAD else self._graph.buffers)[
            transfer.item
        ]
        assert value
        return value
