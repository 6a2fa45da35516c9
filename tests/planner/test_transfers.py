"""Planned transfers fit their room and are safe, and the verifier notices those that are not."""

import random

import numpy as np
import pytest

from lowtide.errors import IRError
from lowtide.planner import Graph, Node, Schedule
from lowtide.planner.hazards import verify_transfers
from lowtide.planner.routing import fastest_within, routed
from lowtide.planner.search import NO_SEARCH, frontier
from lowtide.planner.traffic import RemoteBuffer, Route, Traffic
from lowtide.planner.transfers import Kind, spilled_bytes

UNIT = 1 << 16
FAST = Route("disk", 0.0, 0.2 / UNIT, padding=64, room=float("inf"))


def training(seed, route=FAST, depth=12):
    """A chain and its backward, with a weight in each layer. Some layers are loops."""
    draw, nodes, uses, sends, rounds, filling = random.Random(seed), [], {}, {}, [], []

    def layer(reads, weight):
        size = draw.randint(1, 3) * UNIT
        if seed and draw.random() < 0.3:
            first = len(nodes)
            nodes.extend([Node(0, [size], span=3), Node(1, [UNIT], reads)])
            nodes.extend(
                [Node(1, [0], [first, first + 1]), Node(0, [size], [first, first + 2, *reads])]
            )
            rounds.extend([1, 4, 4, 1])
            uses[first + 1] = uses[first + 2] = [weight]
            filling.append(first)
        else:
            uses[len(nodes)] = [weight]
            nodes.append(Node(1, [size], reads)), rounds.append(1)
        return len(nodes) - 1

    saved = [layer([], 0)]
    for weight in range(1, depth):
        saved.append(layer(saved[-1:], weight))
    last = saved[-1]
    for weight in reversed(range(1, depth)):
        last = layer([last, saved[weight - 1]], weight)
        sends[len(nodes)] = RemoteBuffer(UNIT, route)
        nodes.append(Node(0, [0], [last], once=True)), rounds.append(1)
    graph, sources = (
        Graph(nodes),
        [RemoteBuffer(draw.randint(1, 2) * UNIT, route) for _ in range(depth)],
    )
    can_spill = ~np.isin(np.arange(len(nodes)), filling)
    graph.traffic = Traffic(sources, uses, sends, [route], can_spill, rounds)
    graph.workspace += graph.traffic.used_bytes()
    return graph


@pytest.mark.parametrize("seed", range(20))
def test_transfers_fit_any_room_from_the_lowest_up(seed):
    graph = training(seed, FAST._replace(room=8 * UNIT) if seed % 2 else FAST)
    front = frontier(graph, NO_SEARCH)
    lowest = fastest_within(graph, front, 0).peak
    assert lowest <= front[0].peak
    for room in np.linspace(lowest, 2 * front[-1].peak, 5):
        schedule = fastest_within(graph, front, room)
        verify_transfers(graph, schedule.order, schedule.transfers)
        assert schedule.peak == schedule.memory(graph).max() <= room
        assert all(n <= r.room for r, n in spilled_bytes(graph, schedule.transfers).items())


def test_spare_bytes_hide_transfers_and_then_keep_weights():
    graph = training(0)
    order, computing = np.arange(len(graph)), graph.cost.sum()
    tight, middling, ample = (routed(graph, order, n * UNIT) for n in (0, 20, 100))
    assert tight.cost > 1.2 * computing and middling.cost < 1.05 * computing
    assert any(each.kind is Kind.SPILL for each in middling.transfers)
    assert [each.kind for each in ample.transfers].count(Kind.LOAD) == 12


def test_a_slow_route_is_traded_for_recomputing():
    graphs = training(0), training(0, FAST._replace(slowness=64))
    graphs[1].traffic = graphs[0].traffic._replace(spill_routes=graphs[1].traffic.spill_routes)
    fast, slow = (fastest_within(g, frontier(g, NO_SEARCH), 18 * UNIT) for g in graphs)
    assert len(fast.order) == len(graphs[0]) < len(slow.order)


@pytest.mark.parametrize("seed", range(4))
def test_the_verifier_notices_each_unsafe_change(seed):
    graph = training(seed)
    order = Schedule.plain(graph).order
    transfers = routed(graph, order, 0).transfers
    for at, each in enumerate(transfers):
        unsafe = {
            Kind.LOAD: [{"end": each.end + 1}, {"until": each.end}],
            Kind.SEND: [{"start": each.start - 1}],
            Kind.SPILL: [{"start": each.start - 1}, {"end": len(order)}],
            Kind.RELOAD: [{"end": each.end + 1}, {"start": 0}],
        }
        for changed in [[], *([each._replace(**change)] for change in unsafe[each.kind])]:
            is_in_time = changed and each.kind is Kind.LOAD and graph.span[each.end]
            if not is_in_time:
                with pytest.raises(IRError, match="unsafe transfers"):
                    verify_transfers(
                        graph, order, [*transfers[:at], *changed, *transfers[at + 1 :]]
                    )
