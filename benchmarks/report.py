"""Figures as Markdown and as a plot."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

FLOOR, TUNED = "floor", "lowtide with its matmuls for AMD"
_STYLES = {
    "eager": ("black", "s"),
    "checkpoint": ("tab:orange", "^"),
    "accumulate": ("tab:green", "v"),
    "compile": ("tab:red", "D"),
    "compile:0.2": ("tab:pink", "d"),
    TUNED: ("tab:cyan", "x"),
}


class Row(NamedTuple):
    workload: str
    runner: str
    peak: float
    """MiB."""
    time: float
    """As a multiple of eager's."""
    first_seconds: float
    predicted: float | None = None
    """The plan's time over the real one."""

    def cell(self) -> str:
        return f"{self.peak:.0f} at " * (self.runner != FLOOR) + f"{self.time:.2f}"


def line(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def table(rows: Sequence[Row], targets: Mapping[str, float]) -> str:
    runners = list(dict.fromkeys(row.runner for row in rows))
    others = ("Target", "Predicted over real times", "First step, s: compile, lowtide")
    lines = [line("Workload", *runners, *others), line(*["---"] * (len(runners) + 4))]
    for name in dict.fromkeys(row.workload for row in rows):
        own = {row.runner: row for row in rows if row.workload == name}
        cells = [own[r].cell() if r in own else "" for r in runners]
        firsts = [f"{own[r].first_seconds:.0f}" for r in ("compile", "lowtide") if r in own]
        predicted = [f"{row.predicted:.2f}" for row in own.values() if row.predicted]
        lines.append(line(name, *cells, targets[name], ", ".join(predicted), ", ".join(firsts)))
    return "\n".join(lines)


def plot(rows: Sequence[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(row.workload for row in rows))
    figure = Figure(figsize=(10, 2.2 * -(-len(names) // 4) + 0.6), layout="constrained")
    grid = figure.subplots(-(-len(names) // 4), 4, sharey=True, squeeze=False)
    legend = {}
    for name, axes in zip(names, grid.flat):
        own = [row for row in rows if row.workload == name]
        for row in [row for row in own if row.runner == FLOOR]:
            legend[FLOOR] = axes.axhline(row.time, color="gray", linewidth=0.5, linestyle="--")
            own.remove(row)
        ours = [(row.peak, row.time) for row in own if row.runner not in _STYLES]
        (legend["lowtide"],) = axes.plot(*zip(*ours), "o-", color="tab:blue")
        for row in (row for row in own if row.runner in _STYLES):
            color, marker = _STYLES[row.runner]
            (legend[row.runner],) = axes.plot(row.peak, row.time, marker, color=color)
        axes.axhline(1, color="gray", linewidth=0.5)
        axes.set(title=name, xlim=(0, 1.08 * max(row.peak for row in own)))
    figure.supxlabel("peak MiB", fontsize="medium")
    figure.supylabel("step time / eager's", fontsize="medium")
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, metadata={"Date": None})
