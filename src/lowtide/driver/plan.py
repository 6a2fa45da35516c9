"""What users see of a compiled step."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lowtide.ir import Origin
from lowtide.lower import Code, StepGraph, StorageGraph
from lowtide.planner import Graph, Schedule
from lowtide.planner.bound import least_extra_cost
from lowtide.planner.schedule import Timeline
from lowtide.sizes import format_size
from lowtide.split.recipe import Piece

_MOST_ROWS = 6


class Point(NamedTuple):
    """One plan on the frontier of memory against time."""

    peak_bytes: int
    seconds: float


class Details(NamedTuple):
    split: list[str]
    recomputed: list[str]
    code: Code
    graph: Graph
    room: int


@dataclass(frozen=True, repr=False)
class Plan:
    peak_bytes: int
    """The most that a step allocates at once."""
    seconds: float
    """The predicted time of a step."""
    budget_bytes: int | None
    """None for "min"."""
    plain_peak_bytes: int
    """The peak with nothing recomputed or split. An estimate, if this plan splits."""
    recompute_seconds: float
    _details: Details

    @cached_property
    def least_recompute_seconds(self) -> float:
        """No order of this plan's ops recomputes for less time within the budget."""
        bound = least_extra_cost(self._details.graph, self._details.room)
        return min(bound, self.recompute_seconds)

    @property
    def code(self) -> str:
        """The Python that runs the step."""
        return str(self._details.code)

    def __repr__(self) -> str:
        return f"Plan(peak_bytes={self.peak_bytes}, seconds={self.seconds:.4g})"

    def __str__(self) -> str:
        budget = f"of {format_size(self.budget_bytes)}" if self.budget_bytes else "at the least"
        peak, plain = format_size(self.peak_bytes), format_size(self.plain_peak_bytes)
        lines = [f"peak {peak} {budget} ({plain} with no saving)", f"time {self.seconds:.3g} s"]
        if self._details.recomputed:
            gap = (self.recompute_seconds - self.least_recompute_seconds) / self.seconds
            share = self.recompute_seconds / self.seconds
            lines[-1] += f", {share:.1%} of it recomputing; no order saves more than {gap:.1%}"
        for title, rows in (
            ("split", self._details.split),
            ("recomputed", self._details.recomputed),
        ):
            more = [f"and {len(rows) - _MOST_ROWS} more"] * (len(rows) > _MOST_ROWS)
            lines += [f"{title}:"] * bool(rows) + [f"  {row}" for row in rows[:_MOST_ROWS] + more]
        return "\n".join(lines)


def _place(origin: Origin) -> str:
    """The module, with numbered layers taken together."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", origin.module) or "(top level)"


def split(pieces: Sequence[Piece]) -> list[str]:
    rows = [
        f"{_place(origin)} in {count} tiles, along an axis of {units}"
        if origin
        else f"the whole step in {count} slices, along an axis of {units}"
        for origin, count, units in pieces
    ]
    return list(dict.fromkeys(rows))


def recomputed(storage: StorageGraph, graph: Graph, schedule: Schedule) -> list[str]:
    reruns = np.bincount(schedule.order, minlength=len(graph)) - 1
    counts: Counter[str] = Counter()
    seconds: dict[str, float] = {}
    for node in np.flatnonzero(reruns).tolist():
        module = _place(storage.nodes[node].origin)
        counts[module] += int(reruns[node])
        seconds[module] = seconds.get(module, 0) + float(reruns[node] * graph.cost[node])
    return [
        f"{1e3 * seconds[module]:8.1f} ms  {counts[module]:4} ops  {module}"
        for module in sorted(seconds, key=lambda module: -seconds[module])
    ]


def floor_report(storage: StorageGraph, graph: StepGraph, schedule: Schedule, held: int) -> str:
    """The tensors that are alive at the schedule's peak."""
    life = Timeline(graph, schedule.order)
    step = int(np.argmax(life.memory))
    node, alive = schedule.order[step], life.alive_at(step)
    running, kept = storage.nodes[node], graph.kept[alive]
    waiting = sorted(alive[~kept].tolist(), key=lambda buffer: -graph.size[buffer])
    rows = [(graph.size[alive[kept]].sum(), "new gradients and returned tensors")]
    for buffer in waiting[:_MOST_ROWS]:
        if value := graph.buffers[buffer]:
            op = storage.nodes[graph.producer[buffer]]
            what = f"{value.type.packed()} from {op.operator.name} at {op.origin}"
            rows.append((graph.size[buffer], what))
    rows += [
        (graph.size[waiting[_MOST_ROWS:]].sum(), f"{len(waiting) - _MOST_ROWS} smaller tensors"),
        (graph.workspace[node], "that kernel's workspace"),
        (held, "constants, generator states and copies of tensors that the model changes"),
    ]
    lines = [f"  {format_size(int(size)):>10}  {what}" for size, what in rows if size]
    heading = f"At that peak, {running.operator.name} runs at {running.origin} with:"
    return "\n".join([heading, *lines])
