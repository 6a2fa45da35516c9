"""The ways in which a stage can run, and the choice among them for all stages of a rank."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lowtide.compiler.build import Variant
from lowtide.lower import StepGraph
from lowtide.planner.schedule import Timeline

RUNNING, PAUSED, USES = 0, 3, 5
"""A way's bytes are the peak of each of its three jobs, and what it holds after the first two."""
_DEFERRED_SHARES = (1.0, 0.5, 0.25, 0.0)
_URGENCY = np.array([1, 1, 0.85])
"""No other rank waits for the weights' gradients."""


class Way(NamedTuple):
    variant: Variant
    graph: StepGraph
    order: np.ndarray
    seconds: np.ndarray
    """Of each job."""
    nbytes: np.ndarray

    @property
    def cost(self) -> float:
        return float(self.seconds @ _URGENCY)


def requests(variant: Variant) -> list[int]:
    """The nodes of `Import`, `Export`, `Pause`, `Export` and `Pause`."""
    return [node for node, op in enumerate(variant.storage.nodes) if op.operator.effect]


def ways(
    variant: Variant, graph: StepGraph, orders: Iterable[np.ndarray], defers: bool
) -> Iterator[Way]:
    """If it `defers`, also with the last of the work that no other stage needs in the third job."""
    start, _, pause, export, last_pause = requests(variant)
    is_urgent = np.zeros(len(graph), dtype=bool)
    is_urgent[[export, last_pause]] = True
    for reader, buffer in zip(graph.reader[::-1].tolist(), graph.read[::-1].tolist()):
        is_urgent[graph.producer[buffer]] |= is_urgent[reader]

    def made(node: int) -> int:
        return graph.size[graph.first_write[node] : graph.first_write[node + 1]].sum()

    for order in {order.tobytes(): order for order in orders}.values():
        first, second = (np.flatnonzero(order == node)[0] for node in (pause, last_pause))
        idle = first + np.flatnonzero(~is_urgent[order[first:second]])
        for count in {
            round(share * len(idle)) for share in _DEFERRED_SHARES if defers or not share
        }:
            late = idle[len(idle) - count :]
            moved = np.insert(np.delete(order, late), second + 1 - count, order[late])
            memory, borders = Timeline(graph, moved).memory, [0, first, second - count]
            memory[: np.flatnonzero(order == start)[0]] += made(start)
            held = [memory[first] - made(pause), memory[borders[-1]]]
            nbytes = np.array([*np.maximum.reduceat(memory, borders), *held])
            yield Way(variant, graph, moved, np.add.reduceat(graph.cost[moved], borders), nbytes)


class Ledger(NamedTuple):
    """What a rank holds at each moment of a step, whichever ways its programs take."""

    fixed: np.ndarray
    counts: np.ndarray
    """[moment, program, use]: how many runs of the program are in that use."""
    runs: Sequence[int]
    """Of each program."""

    def memory(self, chosen: Sequence[Way]) -> np.ndarray:
        return self.fixed + np.einsum("mpu,pu->m", self.counts, [way.nbytes for way in chosen])

    def peak(self, chosen: Sequence[Way]) -> int:
        return int(self.memory(chosen).max())

    def choose(self, offers: Sequence[Sequence[Way]], room: float) -> list[Way]:
        """The fastest ways found within `room`; if there are none, those with the lowest peak."""
        sizes = [
            self.counts[:, i] @ np.array([way.nbytes for way in own]).T
            for i, own in enumerate(offers)
        ]
        costs = [np.array([way.cost for way in own]) * runs for own, runs in zip(offers, self.runs)]

        def with_each(picks: list[int], i: int) -> np.ndarray:
            """[moment, way]: the memory if program `i` changes its way."""
            others = sum(sizes[j][:, pick] for j, pick in enumerate(picks) if j != i)
            return (self.fixed + others)[:, None] + sizes[i]

        def peak(picks: list[int]) -> int:
            return int(with_each(picks, 0)[:, picks[0]].max())

        picks = [int(np.argmin(each)) for each in costs]
        while peak(picks) > room:  # Give up the least time for each byte over.
            moves = []
            for i, pick in enumerate(picks):
                over = np.maximum(with_each(picks, i) - max(room, 0), 0).sum(0)
                merits = (over[pick] - over) / np.maximum(costs[i] - costs[i][pick], 1e-9)
                moves.append((merits.max(), i, int(merits.argmax())))
            merit, i, pick = max(moves)
            if merit <= 0:
                break
            picks[i] = pick
        if peak(picks) > room:  # This must not depend on the room, or its peak might not work.
            picks = [int(np.argmin(each.max(0))) for each in sizes]
            for i in [*range(len(picks))] * 2:
                picks[i] = int(np.argmin(with_each(picks, i).max(0)))
        limit = max(room, peak(picks))
        for i in range(len(picks)):
            fits = with_each(picks, i).max(0) <= limit
            picks[i] = int(np.argmin(np.where(fits, costs[i], np.inf)))
        return [own[pick] for own, pick in zip(offers, picks)]
