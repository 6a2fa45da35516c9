"""A lower bound on the cost of fitting a budget, whatever the order.

When a node first runs, all its ancestors have run and none of its descendants. Each buffer that a
descendant reads from an ancestor is then in memory, or is recomputed later. At any price p, the
min-cut is a lower bound on recomputation + p * bytes kept, and the bytes kept fit the budget.
"""

from __future__ import annotations

import math

import numpy as np
from scipy.sparse import csr_array

from lowtide.planner.graph import Graph
from lowtide.planner.mincut import Crossing, reachable
from lowtide.planner.schedule import Timeline
from lowtide.planner.seeds import turning_point

_PRICES = 10
_LARGEST = 20_000
"""On larger graphs the flows take too long, and the bound is zero."""


def least_extra_cost(graph: Graph, budget: float) -> float:
    """No schedule within `budget` costs less than the plain one plus this."""
    if graph.floor > budget:
        return math.inf
    memory = Timeline(graph, np.arange(len(graph))).memory
    if memory.max(initial=0) <= budget or len(graph) > _LARGEST:
        return 0.0
    edges = (np.ones(len(graph.read), dtype=bool), (graph.producer[graph.read], graph.reader))
    feeds = csr_array(edges, (len(graph), len(graph)))
    turn, highest = turning_point(graph), int(np.argmax(memory))
    near = {highest, *np.clip(turn + np.arange(-2, 3), 0, len(graph) - 1).tolist()}
    return max(_bound_at(graph, feeds, node, budget) for node in near)


def _bound_at(graph: Graph, feeds: csr_array, node: int, budget: float) -> float:
    own = graph.producer == node
    own[graph.read[graph.reader == node]] = True
    before, after = reachable(feeds.T.tocsr(), node), reachable(feeds, node)
    after[node] = False
    room = (
        budget
        - graph.node_bytes[node]
        - graph.size[graph.kept & before[graph.producer] & ~own].sum()
    )
    crossing = Crossing(graph, before, after, pinned=own)
    prices = list(crossing.prices(2))
    if not prices or crossing.waiting_bytes <= room:
        return 0.0

    def bound(log_price: float) -> float:
        return crossing.cut(price := math.exp(log_price))[1] - price * room

    # The bound is concave in the price, so a golden-section search finds its top.
    low, high, ratio = math.log(prices[0] / 4), math.log(prices[1] * 4), (math.sqrt(5) - 1) / 2
    inner = low + ratio * (high - low)
    best = bound(inner)
    for _ in range(_PRICES):
        other = low + high - inner
        if (value := bound(other)) > best:
            inner, other, best = other, inner, value
        low, high = (other, high) if other < inner else (low, other)
    return max(best, 0.0)
