"""A schedule that can be changed one run at a time, with its memory profile kept exact.

Runs sit in a row of slots with gaps between them. Each buffer has a sorted list of events (its
writes and reads), from which its lifetimes follow. A tree over the slots gives the peak. The
functions are compiled with Numba: local search makes millions of changes.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from lowtide.planner.graph import Graph
from lowtide.support.jit import jit

entry_point = partial(jit, error_model="numpy", _nrt=False)
compiled = register_jitable(error_model="numpy", _nrt=False)
"""Decorates functions that only compiled code calls. `njit` would compile much more slowly."""

EMPTY = -1
READ, OVERWRITE, WRITE = 0, 1, 2
"""The kinds of event. An event is encoded as 4 * slot + kind."""
LONGEST_MOVE = 256
_BUCKETS = 512
"""The excess over a budget is summed over this many ranges of slots."""


def _record(floats: str, integers: str) -> np.dtype[Any]:
    fields = [(name, np.float64) for name in floats.split()]
    return np.dtype([*fields, *((name, np.int64) for name in integers.split())])


_NODE = _record("cost", "workspace once runs first_read end_read first_write end_write")
_EDGE = _record("", "buffer kind")
_BUFFER = _record("", "size producer kept first_event events capacity")
_SLOT = _record("", "node change_before change_after is_stale")
_BRANCH = _record("", "change peak")
_TOTALS = _record("cost area", "stale logged random work")


class Slots(NamedTuple):
    """The state of the local search: a schedule and its memory profile, in NumPy arrays."""

    nodes: Any
    edges: Any
    buffers: Any
    events: Any
    slots: Any
    tree: Any
    stale: Any
    """The slots that changed since `tree` was last updated."""
    log: Any
    """The undo log of the current move: each changed slot and its previous node."""
    totals: Any


def empty_slots(graph: Graph, order: np.ndarray, seed: int) -> Slots:
    """An empty state with room for `order` and as many runs again."""
    nodes, edges = np.zeros(len(graph), _NODE), np.zeros(len(graph.read), _EDGE)
    nodes["cost"], nodes["workspace"], nodes["once"] = graph.cost, graph.workspace, graph.once
    nodes["first_read"], nodes["end_read"] = graph.first_read[:-1], graph.first_read[1:]
    nodes["first_write"], nodes["end_write"] = graph.first_write[:-1], graph.first_write[1:]
    edges["buffer"], edges["kind"] = graph.read, np.where(graph.overwrites, OVERWRITE, READ)

    runs = np.bincount(order, minlength=len(graph))
    events = runs[graph.producer] + np.bincount(graph.read, runs[graph.reader], len(graph.size))
    buffers = np.zeros(len(graph.size), _BUFFER)
    buffers["size"], buffers["producer"], buffers["kept"] = graph.size, graph.producer, graph.kept
    buffers["capacity"] = capacity = 2 * events.astype(np.int64) + 8
    buffers["first_event"] = np.cumsum(capacity) - capacity

    count = 1 << (3 * len(order) + 16).bit_length()
    slots, totals = np.zeros(count, _SLOT), np.zeros(1, _TOTALS)
    slots["node"], totals["random"] = EMPTY, seed
    return Slots(
        nodes,
        edges,
        buffers,
        np.zeros(capacity.sum(), np.int64),
        slots,
        np.zeros(2 * count, _BRANCH),
        np.zeros(count, np.int64),
        np.zeros((LONGEST_MOVE, 2), np.int64),
        totals,
    )


@compiled
def fill(state: Slots, order: Any) -> None:
    for step in range(len(order)):
        _change(state, (step + 1) * len(state.slots) // (len(order) + 1), order[step], 1)


@compiled
def events_before(state: Slots, buffer: int, slot: int) -> int:
    """The index in `state.events` of the buffer's first event at or after `slot`."""
    low = state.buffers[buffer].first_event
    high = low + state.buffers[buffer].events
    while low < high:
        middle = (low + high) >> 1
        if state.events[middle] < 4 * slot:
            low = middle + 1
        else:
            high = middle
    return low


@compiled
def is_read(state: Slots, buffer: int, index: int) -> bool:
    """Whether event `index` is a read of `buffer`, which is then alive just before it."""
    entry = state.buffers[buffer]
    return index < entry.first_event + entry.events and state.events[index] & 3 != WRITE


@compiled
def _add_bytes(state: Slots, event: int, size: int, frees: bool) -> None:
    at, totals = event >> 2, state.totals[0]
    slot = state.slots[at]
    if frees and event & 3 != OVERWRITE:
        slot.change_after += size
    else:
        slot.change_before += size
    totals.area -= float(size) * at
    if not slot.is_stale:
        slot.is_stale = True
        state.stale[totals.stale] = at
        totals.stale += 1


@compiled
def _change_event(state: Slots, buffer: int, event: int, sign: int) -> None:
    """Add (+1) or remove (-1) an event. A buffer is freed at each event that no read follows."""
    entry, events = state.buffers[buffer], state.events
    index = events_before(state, buffer, event >> 2)
    state.totals[0].work += 1
    if sign < 0:
        entry.events -= 1
        for i in range(index, entry.first_event + entry.events):
            events[i] = events[i + 1]
    size = sign * entry.size
    read_follows, reads = is_read(state, buffer, index), event & 3 != WRITE
    if not reads:
        _add_bytes(state, event, size, False)
    if not entry.kept:
        if not read_follows:
            _add_bytes(state, event, -size, True)
        if index > entry.first_event and reads != read_follows:
            _add_bytes(state, events[index - 1], size if reads else -size, True)
    if sign > 0:
        for i in range(entry.first_event + entry.events, index, -1):
            events[i] = events[i - 1]
        events[index] = event
        entry.events += 1


@compiled
def _change(state: Slots, slot: int, node: int, sign: int) -> None:
    entry = state.nodes[node]
    state.slots[slot].node = node if sign > 0 else EMPTY
    entry.runs += sign
    state.totals[0].cost += sign * entry.cost
    _add_bytes(state, 4 * slot, 0, False)  # The workspace changes too.
    for edge in range(entry.first_read, entry.end_read):
        _change_event(state, state.edges[edge].buffer, 4 * slot + state.edges[edge].kind, sign)
    for buffer in range(entry.first_write, entry.end_write):
        _change_event(state, buffer, 4 * slot + WRITE, sign)


@compiled
def put(state: Slots, slot: int, node: int) -> bool:
    """Put a node, or `EMPTY`, in a slot and log the change. False if there is no space."""
    totals, old = state.totals[0], state.slots[slot].node
    if totals.logged == LONGEST_MOVE:
        return False
    if node != EMPTY:
        entry = state.nodes[node]
        for edge in range(entry.first_read, entry.end_read):
            read = state.buffers[state.edges[edge].buffer]
            if read.events == read.capacity:
                return False
        for buffer in range(entry.first_write, entry.end_write):
            if state.buffers[buffer].events == state.buffers[buffer].capacity:
                return False
    state.log[totals.logged, 0], state.log[totals.logged, 1] = slot, old
    totals.logged += 1
    _change(state, slot, max(node, old), 1 if old == EMPTY else -1)
    return True


@compiled
def take_back(state: Slots) -> None:
    for step in range(state.totals[0].logged - 1, -1, -1):
        slot, old = state.log[step, 0], state.log[step, 1]
        _change(state, slot, max(state.slots[slot].node, old), -1 if old == EMPTY else 1)


@compiled
def peak(state: Slots) -> int:
    tree, totals = state.tree, state.totals[0]
    for i in range(totals.stale):
        slot = state.slots[state.stale[i]]
        slot.is_stale = False
        at = len(state.slots) + state.stale[i]
        change = slot.change_before + slot.change_after
        top = slot.change_before + (state.nodes[slot.node].workspace if slot.node != EMPTY else 0)
        while tree[at].change != change or tree[at].peak != top:
            tree[at].change, tree[at].peak = change, top
            if at == 1:
                break
            left, right = tree[at & ~1], tree[at | 1]
            change, top = left.change + right.change, max(left.peak, left.change + right.peak)
            at >>= 1
    totals.work += totals.stale
    totals.stale = 0
    return tree[1].peak


@compiled
def excess(state: Slots, budget: int) -> float:
    """The bytes by which each range of slots peaks above `budget`, summed over the ranges."""
    if peak(state) <= budget:
        return 0.0
    tree, first_bucket = state.tree, min(_BUCKETS, len(state.slots))
    total, level, at = 0.0, 0, 2
    while at > 1:
        over = level + tree[at].peak - budget
        if over > 0 and at < first_bucket:
            at *= 2
            continue
        total += max(over, 0)
        level += tree[at].change
        while at & 1 and at > 1:
            at >>= 1
        at += at > 1
    return total
