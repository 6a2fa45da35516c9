"""Jobs, what they take, and the order in which each rank runs its own."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

FORWARD, BACKWARD, WEIGHTS, UPDATE = "F", "B", "W", "O"
"""Without `WEIGHTS` jobs, `BACKWARD` is the whole backward. `UPDATE` follows all other jobs."""

_WORDS = {FORWARD: "forward", BACKWARD: "backward", WEIGHTS: "weight gradients"}


class Job(NamedTuple):
    kind: str
    stage: int
    micro_batch: int = 0

    def __str__(self) -> str:
        if self.kind == UPDATE:
            return f"job O{self.stage} (the optimizer's turn for stage {self.stage})"
        what = f"{_WORDS[self.kind]} of stage {self.stage}, micro-batch {self.micro_batch}"
        return f"job {self.kind}{self.stage}.{self.micro_batch} ({what})"


class Message(NamedTuple):
    source: Job
    target: Job
    nbytes: int


class Load(NamedTuple):
    """What one micro-batch asks of each kind of job at each stage."""

    seconds: Mapping[tuple[str, int], float]
    inbox: Mapping[tuple[str, int], Sequence[tuple[int, int]]]
    """The stages that send to it, each with the bytes."""

    def messages_for(self, job: Job) -> Iterator[Message]:
        for stage, nbytes in self.inbox.get(job[:2], ()):
            yield Message(Job(job.kind, stage, job.micro_batch), job, nbytes)


class Link(NamedTuple):
    latency: float = 0.0
    seconds_per_byte: float = 0.0

    def seconds(self, nbytes: int) -> float:
        return self.latency + nbytes * self.seconds_per_byte


class Timetable(NamedTuple):
    placement: tuple[int, ...]
    """The rank of each stage."""
    micro_batches: int
    kinds: str
    """The jobs of a micro-batch at a stage, in order: "F", "FB" or "FBW"."""
    jobs: Sequence[Sequence[Job]]

    def before(self, job: Job) -> Job | None:
        """The job on the same micro-batch that must end first."""
        kind, stage, micro_batch = job
        if kind == FORWARD:
            return Job(FORWARD, stage - 1, micro_batch) if stage else None
        if kind == WEIGHTS:
            return Job(BACKWARD, stage, micro_batch)
        if stage == len(self.placement) - 1:
            return Job(FORWARD, stage, micro_batch)
        return Job(BACKWARD, stage + 1, micro_batch)

    def seconds(self, job: Job, load: Load) -> float:
        is_whole = job.kind == BACKWARD and WEIGHTS not in self.kinds
        return load.seconds[job[:2]] + (load.seconds[WEIGHTS, job.stage] if is_whole else 0)

    def forward_only(self) -> Timetable:
        jobs = [[job for job in own if job.kind == FORWARD] for own in self.jobs]
        return self._replace(kinds=FORWARD, jobs=jobs)
