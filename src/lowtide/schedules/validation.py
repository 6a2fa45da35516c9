"""Proves a schedule complete and free of deadlock before it runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NoReturn

from lowtide.errors import PipelineError
from lowtide.schedules.instructions import Instruction, Verb
from lowtide.schedules.jobs import BACKWARD, FORWARD, WEIGHTS, Job, Load, Message, Timetable

_AFTER = {BACKWARD: FORWARD, WEIGHTS: BACKWARD}


def validate(
    table: Timetable, loads: Sequence[Load], lists: Sequence[Sequence[Instruction]]
) -> None:
    for rank, own in enumerate(lists):
        _check_complete(table, rank, [subject for verb, subject in own if verb is Verb.RUN])
        _check_data_flow(table, loads, rank, own)
    _check_progress(table, lists)


def _reject(rank: int, fault: str) -> NoReturn:
    raise PipelineError(f"the schedule is invalid: rank {rank} {fault}")


def _check_complete(table: Timetable, rank: int, jobs: Sequence[Job]) -> None:
    stages = [stage for stage, holder in enumerate(table.placement) if holder == rank]
    numbers = range(table.micro_batches)
    due = Counter(Job(kind, s, j) for kind in table.kinds for s in stages for j in numbers)
    for job in due - Counter(jobs):
        _reject(rank, f"never runs {job}")
    for job in Counter(jobs) - due:
        _reject(rank, f"runs {job} once too often")


def _check_data_flow(
    table: Timetable, loads: Sequence[Load], rank: int, own: Sequence[Instruction]
) -> None:
    done: set[Job] = set()
    begun: set[Message] = set()
    ended: set[Message] = set()
    for verb, subject in own:
        if verb is Verb.RUN:
            if subject.kind in _AFTER and subject._replace(kind=_AFTER[subject.kind]) not in done:
                _reject(rank, f"runs {subject} too early")
            for message in loads[subject.micro_batch].messages_for(subject):
                if message.source not in done and message not in ended:
                    _reject(rank, f"runs {subject} without the results of {message.source}")
            done.add(subject)
        elif verb is Verb.AWAIT:
            if subject not in begun:
                _reject(rank, f"waits for a transfer from {subject.source} that it has not begun")
            ended.add(subject)
        elif verb is Verb.SEND and subject.source not in done:
            _reject(rank, f"sends the results of {subject.source} before it has run")
        else:
            begun.add(subject)
    for message in begun - ended:
        _reject(rank, f"never waits for the transfer from {message.source}")


def _check_progress(table: Timetable, lists: Sequence[Sequence[Instruction]]) -> None:
    """Check for deadlock by blocking each rank at each transfer until its peer reaches it.

    No transport is stricter, not even NCCL, which ignores tags and runs transfers in order.
    """
    queues = [[i for i in own[::-1] if i.verb in (Verb.SEND, Verb.RECEIVE)] for own in lists]
    running = list(range(len(lists)))
    while running:
        rank = running.pop()
        if queues[rank]:
            verb, message = queues[rank][-1]
            far, answer = (
                (message.target, Verb.RECEIVE) if verb is Verb.SEND else (message.source, Verb.SEND)
            )
            peer = table.placement[far.stage]
            if queues[peer][-1:] == [Instruction(answer, message)]:
                queues[rank].pop()
                queues[peer].pop()
                running += (rank, peer)
    for rank, queue in enumerate(queues):
        if queue:
            message = queue[-1].subject
            _reject(rank, f"deadlocks on the transfer from {message.source} to {message.target}")
