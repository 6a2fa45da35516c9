"""The plots of a report, as SVG. None of their text comes from the user's model."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from lowtide.schedules.simulation import JobTimes

Curve = tuple[Sequence[float], Sequence[float]]
"""The seconds and the bytes of each point."""

_OURS, _OTHER, _LIMIT = "#1769aa", "#9aa5b1", "#c0392b"
_JOBS = {
    "F": ("forward", "#64b5f6"),
    "B": ("backward", _OURS),
    "W": ("weight gradients", "#81c784"),
}
_MOST_JOBS_AS_SHAPES = 3000


def memory_over_time(ours: Curve, plain: Curve, budget: int | None) -> str:
    axes, (unit, name) = _axes(), _unit(max(plain[1]))
    for (seconds, held), color, label in ((plain, _OTHER, "no saving"), (ours, _OURS, "this plan")):
        sizes = [size / unit for size in held]
        axes.fill_between(seconds, sizes, color=color, alpha=0.15, linewidth=0)
        axes.plot(seconds, sizes, color=color, linewidth=1, label=label)
    if budget and budget < 1.5 * max(plain[1]):
        axes.axhline(budget / unit, color=_LIMIT, linestyle="--", linewidth=1, label="budget")
    axes.set(xlabel="seconds", ylabel=name, xlim=(0, None), ylim=(0, None))
    return _svg(axes)


def frontier(ours: Curve, unsplit: Curve | None, seconds: float, peak: int) -> str:
    axes, (unit, name) = _axes(), _unit(max([peak, *(unsplit or ours)[1]]))
    curves = [
        (ours, _OURS, "other orders of the same ops"),
        (unsplit, _OTHER, "unsplit, estimated"),
    ]
    for curve, color, label in curves:
        if curve:
            sizes = [size / unit for size in curve[1]]
            axes.step(sizes, curve[0], ".-", where="post", color=color, label=label, markersize=3)
    axes.plot(peak / unit, seconds, "*", color=_LIMIT, markersize=13, label="this plan")
    axes.set(xlabel=f"peak {name}", ylabel="seconds", xlim=(0, None))
    return _svg(axes)


def timeline(job_times: JobTimes) -> str:
    axes = _axes(min(1.4 + 0.3 * job_times.ranks, 9))
    is_dense = len(job_times.spans) > _MOST_JOBS_AS_SHAPES
    for rank in range(job_times.ranks):
        own = [span for span in job_times.spans if span.rank == rank]
        bars = [(span.start, span.end - span.start) for span in own]
        style = {"edgecolor": "white", "linewidth": 0.5 * (not is_dense), "rasterized": is_dense}
        colors = [_JOBS[span.job.kind][1] for span in own]
        axes.broken_barh(bars, (rank - 0.4, 0.8), facecolors=colors, **style)
    axes.set(xlabel="seconds", ylabel="rank", xlim=(0, None), ylim=(job_times.ranks - 0.5, -0.5))
    axes.locator_params("y", integer=True, min_n_ticks=1)
    kinds = dict.fromkeys(span.job.kind for span in job_times.spans)
    return _svg(axes, [Patch(label=_JOBS[kind][0], color=_JOBS[kind][1]) for kind in kinds])


def peaks_by_rank(peaks: Sequence[int], budgets: Sequence[int | None]) -> str:
    axes, (unit, name) = _axes(2.4), _unit(max(peaks))
    axes.bar(range(len(peaks)), [peak / unit for peak in peaks], color=_OURS, label="peak")
    if (budget := min(filter(None, budgets), default=0)) and budget < 3 * max(peaks):
        axes.axhline(budget / unit, color=_LIMIT, linestyle="--", linewidth=1, label="budget")
    axes.set(xlabel="rank", ylabel=name)
    axes.locator_params("x", integer=True, min_n_ticks=1)
    return _svg(axes)


def _unit(largest: float) -> tuple[int, str]:
    units = ((1 << 30, "GiB"), (1 << 20, "MiB"))
    return next((unit for unit in units if largest >= 3 * unit[0]), (1 << 10, "KiB"))


def _axes(height: float = 3.0) -> Any:
    axes = Figure(figsize=(9, height), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _svg(axes: Any, handles: Any = None) -> str:
    axes.figure.legend(handles=handles, loc="outside upper right", ncols=3, frameon=False)
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.image_inline": True}):
        metadata = dict.fromkeys(["Date", "Creator", "Format", "Type"])
        axes.figure.savefig(text, format="svg", metadata=metadata, dpi=200)
    return text.getvalue()[text.getvalue().index("<svg") :]
