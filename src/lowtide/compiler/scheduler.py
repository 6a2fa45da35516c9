"""Picks the schedule for a graph, and searches only if no known one will do."""

from __future__ import annotations

import base64
import zlib
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
from torch import Tensor

from lowtide.backends import backend_for
from lowtide.cost import op_costs
from lowtide.fuse import build_kernels
from lowtide.ir import Value
from lowtide.lower import StepGraph, StorageGraph
from lowtide.planner import Graph, Schedule
from lowtide.planner.schedule import pareto
from lowtide.planner.search import NO_SEARCH, QUICK, frontier
from lowtide.support import disk
from lowtide.support.caching import BoundedCache

LOWEST_SLOWDOWN = 3.0
"""The most time that "min" may take, as a multiple of the time with nothing recomputed."""
_MOST_ORDERS = 48

_frontiers: BoundedCache[list[Schedule]] = BoundedCache(16)


def costed(
    storage: StorageGraph, tensors: Mapping[Value, Tensor], room: float, hurry: bool
) -> StepGraph:
    """The planner's graph, with costs measured within `room`. `tensors` are the inputs."""
    build_kernels(storage.nodes)
    target = backend_for(storage.device).target()
    resident = partial(storage.resident_operands, tensors=tensors)
    return storage.graph(op_costs(storage.nodes, target, backend_for, room, resident, hurry))


def searched_frontier(graph: Graph) -> list[Schedule]:
    def search() -> list[tuple[str, int, float]]:
        found = frontier(graph, QUICK, LOWEST_SLOWDOWN)
        return [(_as_text(order), peak, cost) for order, peak, cost in found]

    if known := _frontiers.get(graph.identity):
        return known
    rows = disk.remembered("frontier", graph.identity, search)
    return _frontiers.put(graph.identity, [Schedule(_as_order(text), *r) for text, *r in rows])


def _as_text(order: np.ndarray) -> str:
    """Most steps go on to the next node, so their differences pack well."""
    steps = np.diff(order, prepend=0).astype("<i4")
    return base64.b64encode(zlib.compress(steps.tobytes(), 1)).decode()


def _as_order(text: str) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), "<i4").cumsum(dtype=np.int32)


class Scheduler:
    """Remembers orders by a graph's structure, which new sizes and scalars leave alone."""

    def __init__(self) -> None:
        self._orders: BoundedCache[list[np.ndarray]] = BoundedCache(16)

    def within(self, graph: Graph, room: float, plain: Schedule, hurry: bool) -> Schedule:
        """The fastest schedule that fits `room`; if none does, the one with the lowest peak."""
        if plain.peak <= room:
            return plain
        for front in self._frontiers(graph, plain, hurry):
            if fitting := [schedule for schedule in front if schedule.peak <= room]:
                return fitting[-1]
        return front[0]

    def lowest(self, graph: Graph, plain: Schedule, slowdown: float, hurry: bool) -> Schedule:
        front = next(self._frontiers(graph, plain, hurry))
        return next(each for each in front if each.cost <= max(slowdown, 1) * plain.cost)

    def _frontiers(self, graph: Graph, plain: Schedule, hurry: bool) -> Iterator[list[Schedule]]:
        """Ever better frontiers, at an ever higher price."""
        orders = self._orders.get(graph.structure)
        front = [plain]
        if orders and hurry:
            yield (front := pareto([plain, *(Schedule.of(graph, order) for order in orders)]))
        if hurry:
            yield (front := self._remember(graph, front + frontier(graph, NO_SEARCH)))
        yield self._remember(graph, front + searched_frontier(graph))

    def _remember(self, graph: Graph, schedules: list[Schedule]) -> list[Schedule]:
        front = pareto(schedules)
        stride = -(-len(front) // _MOST_ORDERS)
        self._orders.put(graph.structure, [schedule.order for schedule in front[::stride]])
        return front
