"""Slow and plain answers, to hold the planner against."""

import heapq
import math
from collections import defaultdict

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp


def replay(nodes, order, kept=()):
    """The peak and the cost of an order."""
    assert set(order) == set(range(len(nodes)))
    sizes = [size for node in nodes for size in node.sizes]
    first = np.cumsum([0, *(len(node.sizes) for node in nodes)])
    writes = [set(range(a, b)) for a, b in zip(first, first[1:].tolist())]
    needed_later, peak = set(kept), 0
    for index in reversed(order):
        node = nodes[index]
        alive = needed_later | writes[index] | set(node.reads)
        if node.overwrites not in needed_later and node.overwrites not in kept:
            alive.discard(node.overwrites)
        peak = max(peak, sum(sizes[buffer] for buffer in alive) + node.workspace)
        needed_later = needed_later - writes[index] | set(node.reads)
    assert not needed_later
    return peak, sum(nodes[index].cost for index in order)


def best_by_search(nodes, budget):
    """The least cost over all schedules: shortest paths over (in memory, run so far)."""
    queue, seen = [(0, 0, 0)], set()
    while queue:
        cost, held, done = heapq.heappop(queue)
        if done == 2 ** len(nodes) - 1:
            return cost
        if (held, done) in seen:
            continue
        seen.add((held, done))
        used = sum(node.sizes[0] for i, node in enumerate(nodes) if held >> i & 1)
        for i, node in enumerate(nodes):
            if held >> i & 1:
                heapq.heappush(queue, (cost, held ^ 1 << i, done))
            elif used + node.sizes[0] <= budget and all(held >> j & 1 for j in node.reads):
                heapq.heappush(queue, (cost + node.cost, held | 1 << i, done | 1 << i))
    return math.inf


def best_by_milp(nodes, budget):
    """The least cost when stage t first runs node t, after reruns in the graph's order."""
    count, column = len(nodes), defaultdict(lambda: len(column))
    rows = []  # Each is ({variable: factor}, upper bound).
    for t in range(count):
        rows.append(({("run", t, t): -1}, -1))
        for k in range(t + 1):
            # ("held", t, k, i): node i's result is in memory while stage t is at node k.
            rows.append(({("held", t, k, i): nodes[i].sizes[0] for i in range(t + 1)}, budget))
            rows += [({("run", t, k): 1, ("held", t, k, i): -1}, 0) for i in (k, *nodes[k].reads)]
            before = (t, k - 1) if k else (t - 1, t - 1)
            for i in range(t + 1):
                sources = {("held", *before, i): -1} if i <= before[0] else {}
                sources |= {("run", t, k): -1} if i == k else {}
                rows.append(({("held", t, k, i): 1, **sources}, 0))
    entries = [
        (r, column[name], factor) for r, (row, _) in enumerate(rows) for name, factor in row.items()
    ]
    matrix = np.zeros((len(rows), len(column)))
    for r, c, factor in entries:
        matrix[r, c] = factor
    runs = np.array([name[0] == "run" for name in column])
    costs = np.array([nodes[name[2]].cost for name in column]) * runs
    limits = LinearConstraint(matrix, ub=[bound for _, bound in rows])
    answer = milp(costs, constraints=limits, integrality=runs, bounds=Bounds(0, 1))
    return answer.fun if answer.success else math.inf
