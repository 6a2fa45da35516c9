"""Simulates a timetable to find when each job runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lowtide.errors import PipelineError
from lowtide.schedules.jobs import Job, Link, Load, Timetable


class Span(NamedTuple):
    """Where and when one job ran, in seconds."""

    job: Job
    rank: int
    start: float
    end: float


class JobTimes(NamedTuple):
    """The spans of a simulated or measured step. Simulated spans are in dependency order."""

    spans: Sequence[Span]
    ranks: int

    @property
    def seconds(self) -> float:
        return max((span.end for span in self.spans), default=0.0)

    @property
    def idle_share(self) -> float:
        """The share of the step for which the average rank waits."""
        busy = sum(span.end - span.start for span in self.spans)
        return 1 - busy / (self.ranks * self.seconds) if busy else 0.0

    def as_chrome_trace(self) -> dict[str, object]:
        names = [
            {"ph": "M", "name": "thread_name", "pid": 0, "tid": i, "args": {"name": f"rank {i}"}}
            for i in range(self.ranks)
        ]
        jobs = [
            {"ph": "X", "name": str(job).removeprefix("job "), "cat": job.kind, "pid": 0}
            | {"tid": rank, "ts": 1e6 * start, "dur": 1e6 * (end - start)}
            for job, rank, start, end in self.spans
        ]
        return {"traceEvents": names + jobs, "displayTimeUnit": "ms"}


def simulate(table: Timetable, loads: Sequence[Load], link: Link) -> JobTimes:
    """Start each job as soon as its rank is free and its messages have arrived."""
    ranks = len(table.jobs)
    ends: dict[Job, float] = {}
    spans: list[Span] = []
    position, free_at = [0] * ranks, [0.0] * ranks
    waiting: dict[Job, list[int]] = {}
    running = list(range(ranks))
    while running:
        rank = running.pop()
        while position[rank] < len(table.jobs[rank]):
            job, start = table.jobs[rank][position[rank]], free_at[rank]
            if earlier := table.before(job):
                if earlier not in ends:
                    waiting.setdefault(earlier, []).append(rank)
                    break
                start = max(start, ends[earlier])
            load = loads[job.micro_batch]
            for source, _, nbytes in load.messages_for(job):
                if table.placement[source.stage] != rank:
                    start = max(start, ends[source] + link.seconds(nbytes))
            ends[job] = free_at[rank] = start + table.seconds(job, load)
            spans.append(Span(job, rank, start, ends[job]))
            position[rank] += 1
            running += waiting.pop(job, ())
    for missing, (rank, *_) in waiting.items():
        stuck = table.jobs[rank][position[rank]]
        raise PipelineError(f"the schedule deadlocks: on rank {rank}, {stuck} waits for {missing}")
    return JobTimes(spans, ranks)
