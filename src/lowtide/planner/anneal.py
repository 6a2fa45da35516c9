"""Simulated annealing at one budget, with moves that reorder, add and drop recomputation."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from lowtide.planner.graph import Graph
from lowtide.planner.schedule import Schedule
from lowtide.planner.slots import (
    EMPTY,
    Slots,
    compiled,
    empty_slots,
    entry_point,
    events_before,
    excess,
    fill,
    is_read,
    peak,
    put,
    take_back,
)

_LONGEST_CHAIN = 48
_TRIES = 24

_WORK_OF_A_TRY = 8


class Settings(NamedTuple):
    """The parameters of one annealing run."""

    budget: int
    work: int
    """When to stop, counted in lifetime updates: unlike moves, they take about equal time."""
    heat: float
    """The initial temperature, in units of cost. It cools to a hundredth of that."""
    price: float
    """The initial penalty per byte over budget. It rises while over, and falls while under."""
    slack: float
    """The typical rise in total lifetime (bytes x slots) that a reordering may cause."""


def anneal(
    graph: Graph, start: Schedule, settings: Settings, budgets: list[int], seed: int
) -> tuple[list[Schedule], float]:
    """The cheapest schedule seen within each of `budgets`, and the final `price`."""
    state = empty_slots(graph, start.order, seed)
    best = np.full((len(budgets), len(state.slots)), EMPTY, dtype=np.int32)
    costs = np.full(len(budgets), np.inf)
    chain = np.zeros(_LONGEST_CHAIN, dtype=np.int64)
    order, limits = start.order.astype(np.int64), np.array(budgets, dtype=np.int64)
    price = _anneal(state, order, settings, limits, costs, best, chain)
    found = {cost: row for cost, row in reversed(list(zip(costs, best))) if cost < np.inf}
    return [Schedule.of(graph, row[row != EMPTY]) for row in found.values()], price


@entry_point
def _anneal(
    state: Slots, order: Any, settings: Settings, budgets: Any, costs: Any, best: Any, chain: Any
) -> float:
    fill(state, order)
    totals, budget, price = state.totals[0], settings.budget, settings.price
    over = excess(state, budget)
    batch = max(32, len(state.slots) // 64)
    totals.work = 0
    while totals.work < settings.work:
        heat = settings.heat * 0.01 ** (totals.work / settings.work)
        totals.work += _WORK_OF_A_TRY * batch
        focus = _crowded_slot(state, budget)
        for _ in range(batch):
            cost, area, totals.logged = totals.cost, totals.area, 0
            if _move(state, focus, chain):
                luck = -math.log(_uniform(state))
                rise = totals.cost - cost - heat * luck
                sprawls = totals.cost == cost and totals.area - area > settings.slack * luck
                if rise <= price * over and (over or not sprawls):
                    new_over = excess(state, budget)
                    if rise <= price * (over - new_over) and (new_over != over or not sprawls):
                        over = new_over
                        continue
            take_back(state)
            totals.cost, totals.area = cost, area
        price *= 1.03 if over else 0.97
        price = min(max(price, 1e-6 * settings.price), 1e6 * settings.price)
        reached = peak(state)
        for i in range(len(budgets)):
            if reached <= budgets[i] and totals.cost < costs[i]:
                costs[i] = totals.cost
                for slot in range(len(state.slots)):
                    best[i, slot] = state.slots[slot].node
    return price


@compiled
def _uniform(state: Slots) -> float:
    """A random number in (0, 1]. The generator is in the state, so threads do not share one."""
    totals = state.totals[0]
    totals.random = totals.random * 6364136223846793005 + 1442695040888963407
    return (((totals.random >> 24) & (2**40 - 1)) + 1) / 2**40


@compiled
def _below(state: Slots, count: int) -> int:
    return int((1 - _uniform(state)) * count)


@compiled
def _crowded_slot(state: Slots, budget: int) -> int:
    """A random slot that is over budget, or else the peak."""
    bar, level, at = min(budget + 1, peak(state)), 0, 1
    while at < len(state.slots):
        left, right = state.tree[2 * at], state.tree[2 * at + 1]
        right_is_over = level + left.change + right.peak >= bar
        at *= 2
        if level + left.peak < bar or (right_is_over and _uniform(state) < 0.5):
            level += left.change
            at += 1
    return at - len(state.slots)


@compiled
def _some_run(state: Slots, low: int, high: int) -> int:
    """A random full slot in the range, or `EMPTY`."""
    if low < high:
        for slot in range(low + _below(state, high - low), high):
            if state.slots[slot].node != EMPTY:
                return slot
    return EMPTY


@compiled
def _gap(state: Slots, slot: int, step: int) -> int:
    """The first empty slot from `slot` on in the direction `step`, or `EMPTY`."""
    while 0 <= slot < len(state.slots):
        if state.slots[slot].node == EMPTY:
            return slot
        slot += step
    return EMPTY


@compiled
def _move(state: Slots, focus: int, chain: Any) -> bool:
    kind, count = _uniform(state), len(state.slots)
    if kind < 0.5:
        reach = count if kind < 0.35 else 64
        moved = _shift(state, _some_run(state, max(focus - reach, 0), min(focus + reach, count)))
    elif kind < 0.75:
        moved = _rerun(state, focus if kind < 0.7 else _below(state, count), chain)
    else:
        moved = _drop(state) and (kind < 0.9 or _rerun(state, focus, chain))
    return moved and _tidy(state)


@compiled
def _shift(state: Slots, slot: int) -> bool:
    """Move a run to a slot between its producers and its first reader, often to either end."""
    if slot == EMPTY:
        return False
    node = state.slots[slot].node
    entry, low, high = state.nodes[node], 0, len(state.slots) - 1
    for edge in range(entry.first_read, entry.end_read):
        buffer = state.edges[edge].buffer
        low = max(low, (state.events[state.buffers[buffer].first_event] >> 2) + 1)
    for buffer in range(entry.first_write, entry.end_write):
        following = events_before(state, buffer, slot + 1)
        if is_read(state, buffer, following):
            high = min(high, (state.events[following] >> 2) - 1)
    where = _uniform(state)
    if where < 0.25:
        target = _gap(state, low, 1)
    elif where < 0.5:
        target = _gap(state, high, -1)
    elif where < 0.75:
        target = _gap(state, low + _below(state, high - low + 1), 1)
    else:
        target = _gap(state, slot + _below(state, 65) - 32, 1)
    return low <= target <= high and put(state, slot, EMPTY) and put(state, target, node)


@compiled
def _rerun(state: Slots, focus: int, chain: Any) -> bool:
    """Free a buffer that is idle across `focus` and recompute it later, perhaps with its inputs."""
    for _ in range(_TRIES):
        reach = len(state.slots) >> (2 * _below(state, 3))
        slot = _some_run(state, focus + 1, min(focus + reach, len(state.slots)))
        if slot == EMPTY:
            continue
        reader = state.nodes[state.slots[slot].node]
        if reader.first_read == reader.end_read:
            continue
        buffer = state.edges[
            reader.first_read + _below(state, reader.end_read - reader.first_read)
        ].buffer
        node, following = state.buffers[buffer].producer, events_before(state, buffer, focus)
        made_before = following > state.buffers[buffer].first_event
        if made_before and is_read(state, buffer, following) and not state.nodes[node].once:
            needed_at = state.events[following] >> 2
            if needed_at > focus:
                early = _below(state, needed_at - focus) if _uniform(state) < 0.3 else 0
                return _rerun_chain(state, node, needed_at - early, focus, chain)
    return False


@compiled
def _rerun_chain(state: Slots, node: int, slot: int, focus: int, chain: Any) -> bool:
    eagerness = 1.3 * _uniform(state) - 0.2
    chain[0], waiting = node, 1
    for _ in range(len(chain)):
        if waiting == 0:
            break
        # Slots fill backwards, highest node first, because the graph's own order is valid.
        latest = 0
        for i in range(waiting):
            if chain[i] > chain[latest]:
                latest = i
        node = chain[latest]
        waiting -= 1
        chain[latest] = chain[waiting]
        slot = _gap(state, slot - 1, -1)
        if slot == EMPTY or not put(state, slot, node):
            return False
        for edge in range(state.nodes[node].first_read, state.nodes[node].end_read):
            buffer = state.edges[edge].buffer
            source, index = state.buffers[buffer].producer, events_before(state, buffer, slot)
            if index == state.buffers[buffer].first_event:
                return False
            waits = state.events[index - 1] >> 2 <= focus and not is_read(state, buffer, index + 1)
            wanted = waits and not state.nodes[source].once and _uniform(state) < eagerness
            for i in range(waiting):
                wanted = wanted and chain[i] != source
            if wanted and waiting < len(chain):
                chain[waiting] = source
                waiting += 1
    return True


@compiled
def _drop(state: Slots) -> bool:
    """Remove a random recomputation, so that its readers use the earlier copy."""
    for _ in range(_TRIES):
        slot = _some_run(state, 0, len(state.slots))
        if slot == EMPTY:
            continue
        entry = state.nodes[state.slots[slot].node]
        is_spare = entry.runs > 1 and entry.first_write < entry.end_write
        if is_spare and state.events[state.buffers[entry.first_write].first_event] >> 2 < slot:
            return put(state, slot, EMPTY)
    return False


@compiled
def _tidy(state: Slots) -> bool:
    """Remove the repeated runs that the move left without a reader, and the runs that fed them."""
    step = 0
    while step < state.totals[0].logged:
        slot = state.log[step, 0]
        node = max(state.log[step, 1], state.slots[slot].node)
        step += 1
        if node == EMPTY:
            continue
        entry = state.nodes[node]
        for edge in range(entry.first_read, entry.end_read):
            _remove_if_unread(state, state.edges[edge].buffer, slot)
        if entry.first_write < entry.end_write:
            _remove_if_unread(state, entry.first_write, slot)
    return True


@compiled
def _remove_if_unread(state: Slots, buffer: int, slot: int) -> None:
    """If the buffer's last event before `slot` is a repeated run that nothing reads, remove it."""
    node = state.buffers[buffer].producer
    entry = state.nodes[node]
    if entry.runs < 2:
        return
    index = events_before(state, buffer, slot) - 1
    if index < state.buffers[buffer].first_event or is_read(state, buffer, index):
        return
    run = state.events[index] >> 2
    for made in range(entry.first_write, entry.end_write):
        if is_read(state, made, events_before(state, made, run + 1)):
            return
    put(state, run, EMPTY)
