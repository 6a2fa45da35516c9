"""The data of a pipeline schedule: jobs, their costs and messages, and their order on each rank."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

FORWARD, BACKWARD, WEIGHTS, UPDATE = "F", "B", "W", "O"
"""Job kinds. `BACKWARD` includes weight gradients unless `WEIGHTS` jobs exist. `UPDATE` is last."""

_WORDS = {FORWARD: "forward", BACKWARD: "backward", WEIGHTS: "weight gradients"}


class Job(NamedTuple):
    """One kind of work, such as the forward, of one stage on one micro-batch."""

    kind: str
    stage: int
    micro_batch: int = 0

    def __str__(self) -> str:
        if self.kind == UPDATE:
            return f"job O{self.stage} (optimizer step of stage {self.stage})"
        what = f"{_WORDS[self.kind]} of stage {self.stage}, micro-batch {self.micro_batch}"
        return f"job {self.kind}{self.stage}.{self.micro_batch} ({what})"


class Message(NamedTuple):
    """The activations or gradients that one job passes to another."""

    source: Job
    target: Job
    nbytes: int


class Load(NamedTuple):
    """One micro-batch's time and incoming (stage, bytes) messages, by (job kind, stage)."""

    seconds: Mapping[tuple[str, int], float]
    inbox: Mapping[tuple[str, int], Sequence[tuple[int, int]]]

    def messages_for(self, job: Job) -> Iterator[Message]:
        for stage, nbytes in self.inbox.get(job[:2], ()):
            yield Message(Job(job.kind, stage, job.micro_batch), job, nbytes)


class Link(NamedTuple):
    """The speed of the connection between two ranks."""

    latency: float = 0.0
    seconds_per_byte: float = 0.0

    def seconds(self, nbytes: int) -> float:
        return self.latency + nbytes * self.seconds_per_byte


class Timetable(NamedTuple):
    """A pipeline schedule: the rank of each stage (`placement`), and each rank's jobs in order."""

    placement: tuple[int, ...]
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
