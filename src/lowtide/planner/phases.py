"""Plans each batch slice of a graph as a separate phase, and identical phases only once."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from lowtide.planner.graph import Graph, Node
from lowtide.planner.schedule import Schedule, Timeline, pareto

_MOST_STRAY_COST = 0.1
_MOST_POINTS = 96


def phase_ends(graph: Graph) -> list[int]:
    """The end of each slice's nodes; empty unless several slices run one after another."""
    last = {number: at + 1 for at, number in enumerate(graph.slice.tolist()) if number}
    ends = sorted(last.values())
    for start, end in zip([0, *ends], ends):
        slices, costs = graph.slice[start:end], graph.cost[start:end]
        if costs[(slices != 0) & (slices != slices[-1])].sum() > _MOST_STRAY_COST * costs.sum():
            return []
    return [*ends[:-1], len(graph)] if len(ends) > 1 else []


def frontier_by_phases(
    graph: Graph, ends: list[int], search: Callable[[Graph, float], list[Schedule]]
) -> list[Schedule]:
    """Combine the phases' frontiers. `search` takes a phase and its share of the effort."""
    life, starts = Timeline(graph, np.arange(len(graph))), [0, *ends[:-1]]
    phases = [subgraph(graph, life.last_use, start, end) for start, end in zip(starts, ends)]
    distinct = {phase.identity: phase for phase, _ in phases}
    fronts = {key: search(phase, 1 / len(distinct)) for key, phase in distinct.items()}
    peaks = [
        np.array([schedule.peak for schedule in fronts[phase.identity]]) + passing
        for phase, passing in phases
    ]
    targets = thinned(np.maximum(np.concatenate(peaks), max(peak[0] for peak in peaks)))

    def within(target: int) -> Schedule:
        parts = []
        for (phase, _), start, own in zip(phases, starts, peaks):
            order = fronts[phase.identity][np.searchsorted(own, target, "right") - 1].order
            parts.append(order[order > 0] + start - 1)
        return Schedule.of(graph, np.concatenate(parts))

    return pareto(map(within, targets))


def thinned(peaks: np.ndarray) -> np.ndarray:
    """The distinct `peaks` in rising order, or an even sample of them if there are many."""
    peaks = np.unique(peaks)
    return peaks[np.unique(np.linspace(0, len(peaks) - 1, _MOST_POINTS).astype(int))]


def subgraph(graph: Graph, last_use: np.ndarray, start: int, end: int) -> tuple[Graph, int]:
    """The range as a graph whose node 0 makes its inputs, and the other bytes live throughout."""
    edges = slice(graph.first_read[start], graph.first_read[end])
    first, last = graph.first_write[start], graph.first_write[end]
    incoming = list(dict.fromkeys(b for b in graph.read[edges].tolist() if b < first))
    buffers = np.array([*incoming, *range(first, last)], dtype=np.int64)
    number = np.zeros(len(graph.size), dtype=np.int64)
    number[buffers] = 1 + np.arange(len(buffers))  # Buffer 0 keeps the first node first.

    nodes = [Node(0.0, [0, *graph.size[incoming].tolist()], once=True)]
    for at in range(start, end):
        node = graph.node(at, number)
        nodes.append(node if node.reads else node._replace(reads=[0]))
    outliving = last_use >= end
    passing = graph.size[:first][outliving[:first] & (number[:first] == 0)].sum()
    return Graph(nodes, number[buffers[outliving[buffers]]].tolist()), int(passing)
