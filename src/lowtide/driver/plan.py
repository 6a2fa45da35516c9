"""What users see of a compiled step."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from lowtide.lower import Code, StorageGraph
from lowtide.planner import Graph, Schedule
from lowtide.planner.schedule import Timeline
from lowtide.sizes import format_size

_MOST_ROWS = 6


@dataclass(frozen=True, repr=False)
class Plan:
    peak_bytes: int
    """The most that a step allocates at once."""
    seconds: float
    """The predicted time of a step."""
    budget_bytes: int | None
    """None for "min"."""
    plain_peak_bytes: int
    """The peak with nothing recomputed."""
    plain_seconds: float
    _recomputed: tuple[tuple[str, int, float], ...] = field(default=())
    _code: Code | None = None

    @property
    def code(self) -> str:
        """The Python that runs the step."""
        return str(self._code)

    def __repr__(self) -> str:
        return f"Plan(peak_bytes={self.peak_bytes}, seconds={self.seconds:.4g})"

    def __str__(self) -> str:
        budget = (
            "the lowest found"
            if self.budget_bytes is None
            else f"of {format_size(self.budget_bytes)}"
        )
        lines = [
            f"peak {format_size(self.peak_bytes)}, {budget} "
            f"({format_size(self.plain_peak_bytes)} with nothing recomputed)",
            f"time {self.seconds:.3g} s, {self.seconds / self.plain_seconds - 1:.0%} recomputing",
        ]
        if self._recomputed:
            lines.append("recomputed:")
        for module, count, seconds in self._recomputed[:_MOST_ROWS]:
            lines.append(f"  {1e3 * seconds:8.1f} ms  {count:4} ops  {module}")
        if rest := self._recomputed[_MOST_ROWS:]:
            count, seconds = sum(row[1] for row in rest), sum(row[2] for row in rest)
            lines.append(f"  {1e3 * seconds:8.1f} ms  {count:4} ops  elsewhere")
        return "\n".join(lines)


def recomputed(
    storage: StorageGraph, graph: Graph, schedule: Schedule
) -> tuple[tuple[str, int, float], ...]:
    """Module, number of reruns and their time, with numbered layers taken together."""
    reruns = np.bincount(schedule.order, minlength=len(graph)) - 1
    counts: Counter[str] = Counter()
    seconds: dict[str, float] = {}
    for node in np.flatnonzero(reruns).tolist():
        module = (
            re.sub(r"(?<![^.])\d+(?![^.])", "*", storage.nodes[node].origin.module) or "(top level)"
        )
        counts[module] += int(reruns[node])
        seconds[module] = seconds.get(module, 0) + float(reruns[node] * graph.cost[node])
    return tuple(
        (name, counts[name], seconds[name]) for name in sorted(seconds, key=lambda n: -seconds[n])
    )


def floor_report(storage: StorageGraph, graph: Graph, schedule: Schedule, held: int) -> str:
    """The tensors that are alive at the schedule's peak."""
    life = Timeline(graph, schedule.order)
    step = int(np.argmax(life.memory))
    node, alive = schedule.order[step], life.alive_at(step)
    running, kept = storage.nodes[node], graph.kept[alive]
    waiting = sorted(alive[~kept].tolist(), key=lambda buffer: -graph.size[buffer])
    rows = [(int(graph.size[alive[kept]].sum()), "new gradients and returned tensors")]
    for buffer in waiting[:_MOST_ROWS]:
        if value := storage.buffers[buffer]:
            op = storage.nodes[graph.producer[buffer]]
            rows.append(
                (
                    int(graph.size[buffer]),
                    f"{value.type.packed()} from {op.operator.name} at {op.origin}",
                )
            )
    rows.append(
        (
            int(graph.size[waiting[_MOST_ROWS:]].sum()),
            f"{len(waiting) - _MOST_ROWS} smaller tensors",
        )
    )
    rows.append((int(graph.workspace[node]), "that kernel's workspace"))
    rows.append((held, "constants, generator states and copies of tensors that the model changes"))
    lines = [f"  {format_size(size):>10}  {what}" for size, what in rows if size]
    return "\n".join(
        [f"At that peak, {running.operator.name} runs at {running.origin} with:", *lines]
    )
