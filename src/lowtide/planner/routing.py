"""Plans the transfers for a schedule: what is spilled, what stays, and when each copy starts.

The schedule has chosen what to recompute, with each input that lives elsewhere counted only while
a node reads it. If it is still too large, buffers are spilled between their uses. The bytes that
are spare then keep inputs from one use to the next, and let transfers overlap with computing.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from lowtide.planner.graph import Graph, Integers
from lowtide.planner.schedule import Schedule, Timeline
from lowtide.planner.traffic import Route
from lowtide.planner.transfers import (
    Boundaries,
    Kind,
    Transfer,
    moved_bytes,
    simulated_seconds,
    size_of,
)

_FILLED = 7 / 8
"""The share of the room that is filled before transfers get the rest, to overlap in."""
_HORIZONS = (1, 3, 9)
"""In each round, a transfer may reach so many times its duration, so that none takes all."""
_FAR_HORIZONS = (27, 81)
"""Transfers between ranks reach further, which takes up the differences in the ranks' pace."""
_SAMPLES = 6
_LEAST_SPILL = 16 << 10


def fastest_within(graph: Graph, front: Sequence[Schedule], room: float) -> Schedule:
    """Of a frontier, the fastest schedule within `room`, or else the lowest, with its transfers."""
    if graph.traffic:
        is_ample = front[-1].peak <= room and len(front[-1].order) == len(graph)
        chosen = set(np.linspace(0, len(front) - 1, _SAMPLES).astype(int).tolist())
        peaks = [schedule.peak for schedule in front]
        chosen |= {int(np.searchsorted(peaks, room * _FILLED**n, "right")) - 1 for n in range(3)}
        chosen = {len(front) - 1} if is_ample and not graph.traffic.sources else chosen - {-1}
        front = [routed(graph, front[at].order, room) for at in sorted(chosen)]
    return min(front, key=lambda schedule: (max(schedule.peak, room), schedule.cost))


def routed(graph: Graph, order: np.ndarray, room: float, empties_pause: bool = False) -> Schedule:
    """`order` with transfers that keep it within `room`, or as close to that as they can.

    With `empties_pause`, all is spilled that waits through the first pause.
    """
    router = _Router(graph, order, room)
    router.spill(empties_pause)
    router.load()
    router.overlap()
    transfers = tuple(router.transfers)
    seconds = simulated_seconds(graph, order, transfers)
    return Schedule(order, int(router.memory.max()), seconds, transfers)


class _Router:
    """Adds transfers to an order, and keeps the bytes in use at each step up to date."""

    def __init__(self, graph: Graph, order: np.ndarray, room: float) -> None:
        assert graph.traffic
        self._graph, self._traffic, self._order, self._room = graph, graph.traffic, order, room
        self._life, boundaries = Timeline(graph, order), Boundaries(graph, order)
        self._clock, self._rounds, self._paused = (
            boundaries.clock,
            boundaries.rounds,
            boundaries.paused,
        )
        self._level, self._stretch = boundaries.level, boundaries.stretch
        self._loops = sorted(boundaries.loops, key=lambda loop: loop[1] - loop[0])
        self.memory = self._life.memory.copy()
        self.transfers: list[Transfer] = []

    def _add(self, kind: Kind, item: int, route: Route, at: int, until: int = 0) -> None:
        slot = len(self.transfers) - (kind is Kind.RELOAD)
        self.transfers.append(Transfer(kind, item, route, at, at, slot, until))

    def spill(self, empties_pause: bool) -> None:
        """At the highest step, spill the buffer that waits longest, until all steps are low."""
        memory, left = self.memory, {route: route.room for route in self._traffic.spill_routes}
        if left and (empties_pause or memory.max() > self._room):
            buffer, out, back = self._waits()
            size, best = self._graph.size[buffer], next(iter(left))
            gain = (self._clock[back] - self._clock[out]) * size / best.seconds(size)
            is_open, is_stuck = np.ones(len(buffer), bool), np.zeros(len(memory), bool)
            while not is_stuck.all():
                step = int(np.argmax(np.where(is_stuck, -1, memory)))
                if empties_pause:
                    step = int(self._paused[0])
                elif memory[step] <= _FILLED * self._room:
                    break
                is_open &= size <= max(room - route.padding for route, room in left.items())
                if not len(around := np.flatnonzero(is_open & (out <= step) & (step < back))):
                    if empties_pause:
                        break
                    is_stuck[step], self._room = True, max(self._room, memory[step])
                    continue
                at = around[np.argmax(gain[around])]
                route = next(route for route in left if size[at] + route.padding <= left[route])
                is_open[at], left[route] = False, left[route] - size[at] - route.padding
                memory[out[at] : back[at]] -= size[at]
                memory[back[at] :] += route.padding
                self._add(Kind.SPILL, int(buffer[at]), route, int(out[at]))
                self._add(Kind.RELOAD, int(buffer[at]), route, int(back[at]))
        self._room = max(self._room, memory.max())

    def _waits(self) -> tuple[Integers, Integers, Integers]:
        """Each buffer's stretches without a use, as boundaries in the loop that made it."""
        life, graph, count = self._life, self._graph, len(self._level)
        uses = np.unique(
            np.concatenate([np.arange(len(life.born)), life.read_copy]) * count
            + np.concatenate([life.born, life.read_at])
        )
        copy, step = np.divmod(uses, count)
        is_wait = copy[:-1] == copy[1:]
        copy, out, back = copy[1:][is_wait], step[:-1][is_wait] + 1, step[1:][is_wait]
        places = np.sort(self._level * count + np.arange(count))
        own = self._level[life.born[copy] + 1] * count
        out = places[np.minimum(np.searchsorted(places, own + out), count - 1)] - own
        back = places[np.searchsorted(places, own + back, "right") - 1] - own
        buffer = life.buffer[copy]
        is_free = self._traffic.can_spill[buffer] & ~graph.kept[buffer]
        chosen = is_free & (graph.size[buffer] >= _LEAST_SPILL) & (out < back)
        return buffer[chosen], out[chosen], back[chosen]

    def load(self) -> None:
        """Keep inputs through loops and between uses where they fit, and load them elsewhere."""
        traffic, stays = self._traffic, defaultdict[int, list[tuple[int, int]]](list)
        for step, node in enumerate(self._order.tolist()):
            for source in traffic.uses.get(node, ()):
                stays[source].append((step, step + 1))
            if node in traffic.sends:
                self._add(Kind.SEND, node, traffic.sends[node].route, step + 1)
        for first, last in self._loops:
            for source in stays:
                self._hold(source, stays[source], first, last)
        pairs = [(a[1], b[0], source) for source, own in stays.items() for a, b in pairwise(own)]
        for first, last, source in sorted(
            pairs, key=lambda p: self._clock[p[1]] - self._clock[p[0]]
        ):
            if self._stretch[first] == self._stretch[last]:
                self._hold(source, stays[source], first - 1, last + 1)
        for source, own in stays.items():
            for first, last in own:
                self._add(Kind.LOAD, source, traffic.sources[source].route, first, last)

    def _hold(self, source: int, stays: list[tuple[int, int]], first: int, last: int) -> None:
        """Join the `stays` that reach between two boundaries, if there is room all the way."""
        if not (joined := [stay for stay in stays if stay[0] < last and first < stay[1]]):
            return
        memory = self.memory[first:last]
        extra = np.full(len(memory), self._traffic.sources[source].nbytes)
        for start, end in joined:
            extra[max(start - first, 0) : end - first] = 0
        if (memory + extra).max() <= max(_FILLED * self._room, memory.max()):
            memory += extra
            at = stays.index(joined[0])
            stays[at : at + len(joined)] = [(min(first, joined[0][0]), max(last, joined[-1][1]))]

    def overlap(self) -> None:
        """Start loads earlier and wait for stores later, as far as spare bytes reach."""
        transfers = self.transfers
        sizes = [size_of(self._graph, transfer) for transfer in transfers]
        seconds = [
            transfer.route.seconds(moved_bytes(self._graph, transfer)) for transfer in transfers
        ]
        usual = sum(seconds) / max(len(seconds), 1)  # A short one may queue behind others.
        in_turn = sorted(range(len(transfers)), key=lambda at: transfers[at].start)
        shared = [at for at in in_turn if transfers[at].route.is_collective]
        for horizon in (*_HORIZONS, *_FAR_HORIZONS):
            for at in in_turn if horizon in _HORIZONS else shared:
                reach = horizon * max(seconds[at], usual) * self._rounds[transfers[at].start]
                extend = self._start_earlier if transfers[at].is_inward else self._end_later
                transfers[at] = extend(transfers[at], sizes[at], reach)

    def _start_earlier(self, each: Transfer, size: int, reach: float) -> Transfer:
        first = int(np.searchsorted(self._clock, self._clock[each.end] - reach, "right")) - 1
        if each.kind is Kind.RELOAD:
            first, size = max(first, self.transfers[each.slot].end), size + each.route.padding
        # A whole loop may lie within reach, and then the start comes before it.
        own = np.flatnonzero(self._stretch[: each.start + 1] == self._stretch[each.start])
        first = int(own[max(int(np.searchsorted(own, first, "right")) - 1, 0)])
        full = np.flatnonzero(self.memory[first : each.start] + size > self._room)
        start = int(own[np.searchsorted(own, first + full[-1] + 1)]) if len(full) else first
        self.memory[start : each.start] += size
        return each._replace(start=start)

    def _end_later(self, each: Transfer, size: int, reach: float) -> Transfer:
        last = int(np.searchsorted(self._clock, self._clock[each.start] + reach))
        if each.kind is Kind.SPILL:
            last = min(last, self.transfers[each.slot + 1].start)
        own = each.end + np.flatnonzero(self._stretch[each.end :] == self._stretch[each.end])
        last = int(own[min(int(np.searchsorted(own, last)), len(own) - 1)])
        full = np.flatnonzero(self.memory[each.end : last] + size > self._room)
        end = int(own[np.searchsorted(own, each.end + full[0], "right") - 1]) if len(full) else last
        self.memory[each.end : end] += size
        return each._replace(end=end)
