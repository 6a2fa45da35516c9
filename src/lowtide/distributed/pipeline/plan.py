"""The plan of a pipelined step, as text, HTML or a Chrome trace."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lowtide.compiler.describe import Alive
from lowtide.compiler.plan import show_alive
from lowtide.report.page import Page
from lowtide.schedules.simulation import JobTimes
from lowtide.support.sizes import format_size

_MOST_RANKS_SHOWN = 8


class RankPlan(NamedTuple):
    """One rank's memory, stages (first and last module) and recomputed share of its busy time."""

    peak_bytes: int
    budget_bytes: int | None
    weight_bytes: int
    stages: list[str]
    split: list[str]
    recompute_share: float
    alive: list[Alive]
    resident_bytes: int | None = None
    """Under `device_memory=`, what lasts on its device beside the step."""


@dataclass(frozen=True, repr=False)
class PipelinePlan:
    """The schedule, predicted time and per-rank memory of a pipelined step."""

    peak_bytes: int
    """The step's peak on this rank. In a simulation, the highest peak of any rank."""
    schedule: str
    micro_batches: int
    ranks: list[RankPlan]
    _job_times: JobTimes
    device_peak_bytes: int | None = None
    """Under `device_memory=`, the most that training holds on this rank's device."""

    @property
    def seconds(self) -> float:
        return self._job_times.seconds

    @property
    def idle_share(self) -> float:
        """The share of the step for which the average rank waits."""
        return self._job_times.idle_share

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the simulated step as a Chrome trace."""
        save_trace(self._job_times, path)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as a self-contained HTML page."""
        self._page().save(path)

    def _repr_html_(self) -> str:
        return self._page().framed()

    def _page(self) -> Page:
        page = Page("lowtide pipeline plan")
        page.table("", (), [[line] for line in str(self).splitlines()[:2]])
        describe_on(page, self)
        return page

    def __repr__(self) -> str:
        figures = f"peak_bytes={self.peak_bytes}, seconds={self.seconds:.4g}"
        return f"PipelinePlan(schedule={self.schedule!r}, {figures})"

    def __str__(self) -> str:
        lines = [
            f"{self.schedule} on {len(self.ranks)} ranks with {self.micro_batches} micro-batches",
            f"time {self.seconds:.3g} s, {self.idle_share:.1%} of it idle",
        ]
        hidden = range(_MOST_RANKS_SHOWN // 2, len(self.ranks) - _MOST_RANKS_SHOWN // 2)
        for number, rank in enumerate(self.ranks):
            if number in hidden:
                if number == hidden[0]:
                    lines.append(f"... {len(hidden)} more ranks")
                continue
            budget = f" of {format_size(rank.budget_bytes)}" if rank.budget_bytes else ""
            lines.append(
                f"rank {number}: peak {format_size(rank.peak_bytes)}{budget}, weights "
                f"{format_size(rank.weight_bytes)}, {rank.recompute_share:.1%} recomputing"
            )
            if rank.resident_bytes is not None:
                lines.append(f"  device {format_size(rank.resident_bytes + rank.peak_bytes)}")
            lines += [f"  {stage}" for stage in rank.stages]
            lines += [f"  split: {row}" for row in rank.split[:1]]
        return "\n".join(lines)


def describe_on(page: Page, plan: PipelinePlan) -> None:
    from lowtide.report import charts  # Matplotlib takes a second to import.

    peaks, budgets = zip(*((rank.peak_bytes, rank.budget_bytes) for rank in plan.ranks))
    page.chart("Timeline", charts.timeline(plan._job_times))
    page.chart("Peak of each rank", charts.peaks_by_rank(peaks, budgets))
    rows = [
        (i, format_size(r.weight_bytes), f"{r.recompute_share:.1%}", "; ".join(r.stages + r.split))
        for i, r in enumerate(plan.ranks)
    ]
    page.table("Stages", ("Rank", "Weights", "Recomputing", "Modules"), rows)
    fullest = peaks.index(max(peaks))
    alive = [Alive(*row) for row in plan.ranks[fullest].alive]
    show_alive(page, f"Alive at the peak of rank {fullest}", alive)


def save_trace(job_times: JobTimes, path: str | os.PathLike[str]) -> None:
    Path(path).write_text(json.dumps(job_times.as_chrome_trace()))
