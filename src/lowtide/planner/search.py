"""The frontier of peak against cost.

It is searched whole, without regard to any one budget. So a larger budget never gets a slower
schedule, and the lowest peak on it is a budget that works.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from lowtide.planner.anneal import Settings, anneal
from lowtide.planner.graph import Graph
from lowtide.planner.schedule import Schedule, pareto
from lowtide.planner.seeds import seeds


def frontier(graph: Graph, moves: int, slowdown: float = math.inf) -> list[Schedule]:
    """From the lowest peak up. Local search makes about `moves` moves, and stops at `slowdown`."""
    plain = Schedule.plain(graph)
    if plain.peak <= graph.floor:
        return [plain]
    front = pareto([plain, *seeds(graph)])
    budgets = list(_ladder(plain.peak, graph.floor)) if moves else []
    typical_cost = max(float(graph.cost.mean()), 1e-12)
    typical_size = max(float(graph.size.mean()), 1.0)
    price = typical_cost / typical_size
    failures = 0
    for rung, (above, budget) in enumerate(zip([plain.peak, *budgets], budgets)):
        higher = [each for each in front if each.peak > budget]
        fitting = [each for each in front if each.peak <= budget]
        start = fitting[-1] if fitting and rung % 2 else higher[0] if higher else fitting[-1]
        settings = Settings(budget, moves // len(budgets), 0.05 * typical_cost, price, typical_size)
        between = np.linspace(budget, above, 4, endpoint=False).astype(np.int64).tolist()
        found, price = anneal(graph, start, settings, between, rung)
        front = pareto(front + found)
        failures = failures + 1 if front[0].peak > budget else 0
        if failures == 3 or (front[0].cost > slowdown * plain.cost and front[0].peak >= above):
            break
    return front


def _ladder(top: int, floor: int) -> Iterator[int]:
    share = 100.0
    while (
        budget := math.ceil(
            top * (share := share - (2 if share > 50 else 1 if share > 25 else share / 25)) / 100
        )
    ) > floor:
        yield budget
        if budget == 1:
            return
    yield floor
