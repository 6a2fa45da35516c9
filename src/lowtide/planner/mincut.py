"""Chooses by a min-cut which buffers to keep across one point of the step, and which to recompute.

At a price of p seconds a byte, the cut minimises recomputation time + p * bytes kept. Sweeping p
traces the best trade-off between the two.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from lowtide.planner.graph import Graph

Mask = NDArray[np.bool_]

_SOURCE, _SINK = 0, 1
_UNCUTTABLE = 2**30
"""SciPy's flows are 32-bit."""


class Crossing:
    """The min-cut problem at a point where the nodes in `before` have run and `after` have not."""

    def __init__(self, graph: Graph, before: Mask, after: Mask, pinned: Mask | None = None) -> None:
        """Buffers in `pinned` are always kept, and their bytes are not counted."""
        self._graph = graph
        free = graph.kept | (graph.size == 0) & graph.once[graph.producer]
        self._open = before[graph.producer] & ~(free if pinned is None else free | pinned)
        edges = self._open[graph.read]
        self._needed = np.unique(graph.read[edges & after[graph.reader]])
        self._edges = np.flatnonzero(edges & before[graph.reader])
        self._nodes = np.flatnonzero(before)
        self.waiting_bytes = int(graph.size[self._needed].sum())
        """The bytes kept if nothing is recomputed."""

    def cut(self, price: float) -> tuple[Mask, float]:
        """The nodes to recompute, and the minimum of their cost + `price` * bytes kept."""
        graph, needed, buffers = self._graph, self._needed, np.flatnonzero(self._open)
        keep_all = price * self.waiting_bytes
        rerun_all = (
            float(graph.cost[self._nodes].sum()) if not graph.once[self._nodes].any() else np.inf
        )
        if min(keep_all, rerun_all) <= 0:
            return self.everything() & (keep_all > 0), 0.0
        # Vertices: need(buffer) and redo(node). Rounding down keeps the value a lower bound.
        need, redo, scale = 2, 2 + len(graph.size), _UNCUTTABLE / 2 / min(keep_all, rerun_all)
        rerun_cost = np.where(graph.once, np.inf, graph.cost)
        arcs: list[tuple[Any, Any, Any]] = [
            (_SOURCE, need + needed, np.inf),
            (need + buffers, redo + graph.producer[buffers], price * graph.size[buffers]),
            (redo + self._nodes, _SINK, rerun_cost[self._nodes]),
            (redo + graph.reader[self._edges], need + graph.read[self._edges], np.inf),
        ]
        tails, heads, weights = map(
            np.concatenate, zip(*(np.broadcast_arrays(*arc) for arc in arcs))
        )
        capacity = np.minimum(weights * scale, _UNCUTTABLE - 1).astype(np.int32)
        count = redo + len(graph)
        network = csr_array(
            (capacity, (tails.astype(np.int32), heads.astype(np.int32))), (count, count)
        )
        flow = maximum_flow(network, _SOURCE, _SINK)
        return reachable(network > flow.flow)[redo:], flow.flow_value / scale

    def everything(self) -> Mask:
        """The nodes to recompute at an infinite price, which keeps as little as possible."""
        graph = self._graph
        edges = self._edges[~graph.once[graph.reader[self._edges]]]
        heads = 2 + graph.producer[np.concatenate([self._needed, graph.read[edges]])]
        tails = np.concatenate([np.full(len(self._needed), _SOURCE), 2 + graph.reader[edges]])
        count = 2 + len(graph)
        network = csr_array((np.ones(len(tails), dtype=bool), (tails, heads)), (count, count))
        return reachable(network)[2:] & ~graph.once

    def prices(self, count: int) -> Iterator[float]:
        """`count` prices, from where the first recomputation could pay off to where all do."""
        graph, buffers = self._graph, np.flatnonzero(self._open & (self._graph.size > 0))
        ratios = graph.cost[graph.producer[buffers]] / graph.size[buffers]
        usable = (ratios > 0) & ~graph.once[graph.producer[buffers]]
        if usable.any():
            by_ratio = np.argsort(ratios[usable])
            share = np.cumsum(graph.size[buffers][usable][by_ratio])
            low, high = ratios[usable][by_ratio][
                np.searchsorted(share, share[-1] * np.array([0.01, 0.99]))
            ]
            yield from np.geomspace(low, 16 * high, count)


def reachable(network: csr_array, start: int = _SOURCE) -> Mask:
    reached = np.zeros(network.shape[0], dtype=bool)
    reached[breadth_first_order(network, start, return_predecessors=False)] = True
    return reached
