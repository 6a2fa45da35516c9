"""Turns a timetable into a list of instructions for each rank, with its sends and receives."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from lowtide.schedules.jobs import Job, Link, Load, Message, Timetable
from lowtide.schedules.simulation import simulate


class Verb(Enum):
    """An instruction's kind. `SEND` and `RECEIVE` do not wait; `RECEIVE` allocates the buffer."""

    RUN = auto()
    SEND = auto()
    RECEIVE = auto()
    AWAIT = auto()
    """Waits for the end of a transfer. A sender then frees the message."""


class Instruction(NamedTuple):
    """One action of a rank. `subject` is a `Job` for `RUN`, and a `Message` otherwise."""

    verb: Verb
    subject: Any


def instructions(table: Timetable, loads: Sequence[Load], link: Link) -> list[list[Instruction]]:
    """The instructions of each rank. All ranks order transfers by when the simulated jobs end.

    A receive is thus posted just before its send, and a rank's memory never depends on timing.
    """
    outgoing: dict[Job, list[Message]] = defaultdict(list)
    incoming: dict[Job, list[Message]] = defaultdict(list)
    spans = sorted(simulate(table, loads, link).spans, key=lambda span: span.end)
    for job, rank, _, _ in spans:
        for message in loads[job.micro_batch].messages_for(job):
            if table.placement[message.source.stage] != rank:
                outgoing[message.source].append(message)
                incoming[job].append(message)
    lists: list[list[Instruction]] = [[] for _ in table.jobs]
    under_way: list[list[Message]] = [[] for _ in table.jobs]
    for job, rank, _, _ in spans:
        lists[rank] += [Instruction(Verb.AWAIT, message) for message in incoming[job]]
        lists[rank].append(Instruction(Verb.RUN, job))
        for message in outgoing[job]:
            lists[rank].append(Instruction(Verb.SEND, message))
            lists[table.placement[message.target.stage]].append(Instruction(Verb.RECEIVE, message))
        lists[rank] += [Instruction(Verb.AWAIT, message) for message in under_way[rank]]
        under_way[rank] = outgoing[job]
    for own, last in zip(lists, under_way):
        own += [Instruction(Verb.AWAIT, message) for message in last]
    return lists
