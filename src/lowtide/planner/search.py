"""Searches for the Pareto frontier of peak memory against cost.

The search is independent of the budget, so a larger budget never gets a slower schedule, and the
lowest peak found is a budget that works.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from concurrent.futures import Executor, ThreadPoolExecutor

import numpy as np

from lowtide.planner.anneal import Settings, anneal
from lowtide.planner.graph import Graph
from lowtide.planner.loops import Contraction
from lowtide.planner.phases import frontier_by_phases, phase_ends
from lowtide.planner.schedule import Schedule, pareto
from lowtide.planner.seeds import seeds

NO_SEARCH, QUICK, THOROUGH = 0, 1, 12
"""Search efforts: roughly the seconds that local search takes on a thousand nodes."""

_WORK_PER_EFFORT = 6_000_000
_WORK_PER_NODE = 20_000
_TEMPERS = ((0.4, 20.0), (0.03, 3.0))
"""(heat, slack) of each parallel search, in units of the mean node cost and buffer size."""
_PATIENCE = 3


def frontier(graph: Graph, effort: float, slowdown: float = math.inf) -> list[Schedule]:
    """The frontier, lowest peak first. The search stops at `slowdown` times the plain cost."""
    plain = Schedule.plain(graph)
    if plain.peak <= graph.floor:
        return [plain]

    def search(part: Graph, share: float) -> list[Schedule]:
        return frontier(part, effort * share, slowdown)

    if graph.span.any():
        loops = Contraction(graph, search)
        return pareto([plain, *loops.frontier(search(loops.outer, loops.share))])
    if ends := phase_ends(graph):
        return pareto([plain, *frontier_by_phases(graph, ends, search)])
    front = pareto([plain, *seeds(graph)])
    if not effort:
        return front
    work = int(effort * min(_WORK_PER_EFFORT, _WORK_PER_NODE * len(graph)))
    with ThreadPoolExecutor(len(_TEMPERS), thread_name_prefix="lowtide-plan") as pool:
        return _Sweeps(graph, front, pool).run(plain, work, slowdown)


def holding_little(graph: Graph, turn: int) -> Iterable[Schedule]:
    """Schedules that hold less than the plain order at the node `turn`, which is in no loop."""
    if not graph.span.any():
        return seeds(graph, turn)
    loops = Contraction(graph, lambda body, share: frontier(body, NO_SEARCH))
    return (loops.expanded(seed, seed.peak) for seed in seeds(loops.outer, loops.node_of[turn]))


class _Sweeps:
    """Anneals at a series of falling budgets, then at the same ones in rising order."""

    def __init__(self, graph: Graph, front: list[Schedule], pool: Executor) -> None:
        self._graph, self._front, self._pool = graph, front, pool
        self._cost = max(float(graph.cost.mean()), 1e-12)
        self._size = max(float(graph.size.mean()), 1.0)
        self._price = self._cost / self._size
        self._seed = 0

    def run(self, plain: Schedule, work: int, slowdown: float) -> list[Schedule]:
        # Each budget has a fixed cost of a few passes over the graph, so large graphs skip some.
        stride = 1 + 2000 * len(self._graph) // work
        budgets = _ladder(plain.peak, self._graph.floor, stride)
        rungs = list(zip(budgets[1:], budgets))
        each, visited, misses = work // (2 * len(rungs)), [], 0
        for budget, above in rungs:
            self._visit(budget, above, each)
            visited.append((budget, above))
            lowest = self._front[0]
            misses = misses + 1 if lowest.peak > budget else 0
            if misses == _PATIENCE or (
                lowest.cost > slowdown * plain.cost and lowest.peak >= above
            ):
                break
        for budget, above in reversed(visited):
            self._visit(budget, above, work // len(visited) - each)
        return self._front

    def _visit(self, budget: int, above: int, work: int) -> None:
        fitting = [schedule for schedule in self._front if schedule.peak <= budget]
        if len(fitting) == len(self._front):
            return
        over = self._front[len(fitting)]
        starts = [fitting[-1] if fitting else over, over]
        self._seed += 1
        between = np.linspace(budget, above, 4, endpoint=False).astype(np.int64).tolist()
        searches = [
            self._pool.submit(
                anneal,
                self._graph,
                starts[(self._seed + i) % 2],
                Settings(budget, work, heat * self._cost, self._price, slack * self._size),
                between,
                len(_TEMPERS) * self._seed + i,
            )
            for i, (heat, slack) in enumerate(_TEMPERS)
        ]
        for search in searches:
            found, self._price = search.result()
            self._front = pareto(self._front + found)


def _ladder(top: int, floor: int, stride: int) -> list[int]:
    """Budgets from `top` down to `floor`, in steps that shrink with the budget."""
    lowest = max(100 * floor / top, 0.1)
    shares = [*range(100, 50, -2), *range(50, 25, -1), *(25 * 0.96**i for i in range(140))]
    budgets = [math.ceil(top * share / 100) for share in shares[::stride] if share > lowest]
    return list(dict.fromkeys([*budgets, floor]))
