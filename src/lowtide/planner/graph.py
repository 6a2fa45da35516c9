"""The planner's view of a program: sizes, costs, edges and flags."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from lowtide.planner.traffic import Traffic

Integers = NDArray[np.int64]


class Node(NamedTuple):
    """One op of a graph. Buffers are numbered in the order in which nodes define them."""

    cost: float
    sizes: Sequence[int]
    """The bytes of each buffer that the node makes."""
    reads: Sequence[int] = ()
    workspace: int = 0
    once: bool = False
    overwrites: int | None = None
    """A buffer in `reads` whose memory is reused for a result, if this is its last read."""
    slice: int = 0
    """The number of the slice of the batch that the node works on, if any."""
    after: Sequence[int] = ()
    """Nodes whose every run must precede this node. It runs once, as do all that depend on it."""
    span: int = 0
    """If the node begins a loop, how many nodes after it belong to the loop, its end included.

    They run together. The end reads the first node's buffers, and makes its own of their memory.
    """


class Graph:
    """A dataflow graph as arrays, its nodes in a valid order. `kept` buffers are never freed."""

    traffic: Traffic | None = None

    def __init__(self, nodes: Sequence[Node], kept: Collection[int] = ()) -> None:
        reads = [list(dict.fromkeys(node.reads)) for node in nodes]
        self.cost = np.array([node.cost for node in nodes], dtype=np.float64)
        self.workspace = _integers([node.workspace for node in nodes])
        self.size = _integers([size for node in nodes for size in node.sizes])
        self.first_write = np.cumsum(_integers([0, *(len(node.sizes) for node in nodes)]))
        self.first_read = np.cumsum(_integers([0, *map(len, reads)]))
        self.read = _integers([buffer for read in reads for buffer in read])
        self.producer = np.repeat(np.arange(len(nodes)), np.diff(self.first_write))
        self.reader = np.repeat(np.arange(len(nodes)), np.diff(self.first_read))
        self.kept = np.zeros(len(self.size), dtype=bool)
        self.kept[list(kept)] = True
        wanted = _integers([-1 if node.overwrites is None else node.overwrites for node in nodes])
        self.overwrites = (wanted[self.reader] == self.read) & ~self.kept[self.read]
        self.span = _integers([node.span for node in nodes])
        source = self.producer[self.read]
        self.overwrites |= source + self.span[source] == self.reader
        self.once = np.array([node.once for node in nodes], dtype=bool)
        self.once[self.producer[self.kept]] = True
        self.slice = _integers([node.slice for node in nodes])
        self.waiter = _integers([i for i, node in enumerate(nodes) for _ in node.after])
        self.awaited = _integers([other for node in nodes for other in node.after])

    def __len__(self) -> int:
        return len(self.cost)

    def resized(self, cost: NDArray[np.float64], workspace: Integers, size: Integers) -> Self:
        """A graph of the same structure with other numbers."""
        graph = copy.copy(self)
        graph.cost, graph.workspace, graph.size = cost, workspace, size
        for derived in ("identity", "node_bytes", "floor"):
            vars(graph).pop(derived, None)
        return graph

    def node(self, at: int, number: Integers) -> Node:
        """The node `at` for another graph, in which buffer i has `number[i]`. It waits for none."""
        edges = slice(self.first_read[at], self.first_read[at + 1])
        reads = number[self.read[edges]]
        return Node(
            self.cost[at],
            self.size[self.first_write[at] : self.first_write[at + 1]].tolist(),
            reads.tolist(),
            self.workspace[at],
            self.once[at],
            next(iter(reads[self.overwrites[edges]]), None),
            span=self.span[at],
        )

    @cached_property
    def in_loop(self) -> NDArray[np.bool_]:
        """For each node, whether it comes after the first node of a loop that it belongs to."""
        at = np.arange(len(self))
        return np.concatenate([[-1], np.maximum.accumulate(at + self.span)])[:-1] >= at

    @cached_property
    def followers(self) -> list[tuple[int, int]]:
        """The edges from each node that waits, or that depends on one, in their readers' order."""
        held_up, edges = set(self.waiter.tolist()), []
        for source, reader in zip(self.producer[self.read].tolist(), self.reader.tolist()):
            if source in held_up:
                held_up.add(reader)
                edges.append((source, reader))
        return edges

    @cached_property
    def structure(self) -> bytes:
        """A digest that is equal for graphs with the same valid schedules."""
        edges = (self.first_write, self.first_read, self.read, self.waiter, self.awaited)
        return _digest(*edges, self.once, self.span)

    @cached_property
    def identity(self) -> bytes:
        numbers = (self.cost, self.workspace, self.size, self.kept, self.overwrites, self.slice)
        return self.structure + _digest(*numbers)

    @cached_property
    def node_bytes(self) -> Integers:
        """The bytes that each node needs while it runs, whatever the schedule."""
        needed = self.workspace.copy()
        np.add.at(needed, self.producer, self.size)
        np.add.at(needed, self.reader, self.size[self.read] * ~self.overwrites)
        return needed

    @cached_property
    def floor(self) -> int:
        """A lower bound on the peak of any schedule."""
        return int(max(self.node_bytes.max(initial=0), self.size[self.kept].sum()))


def _integers(items: Sequence[int]) -> Integers:
    return np.array(items, dtype=np.int64)


def _digest(*arrays: np.ndarray) -> bytes:
    return hashlib.sha256(b"|".join(array.tobytes() for array in arrays)).digest()
