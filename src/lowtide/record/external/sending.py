"""Sends a forward's collectives during its recording, where Python needs their results.

A collective is sent after all earlier ones, and its result becomes an input. So ranks send the same
sequence, whichever of them read.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterable, Sequence
from enum import Enum, auto
from typing import Protocol

from torch import Tensor

from lowtide import _torch
from lowtide.ir import Op, Value, collectives, kernels
from lowtide.record.origins import refusal
from lowtide.target import allocated


class Reads(Protocol):
    """Computes the operands of collectives; see `record.reading.reads.Reads`."""

    def fetch(self, wanted: Sequence[Value], spare: int) -> list[Tensor]: ...

    def note_work(self, fetched: Iterable[Tensor], nbytes: int) -> None: ...

    def settle(self, value: Value, result: Tensor) -> None: ...


class Sending(Enum):
    """Which of the forward's collectives a recording sends itself. The step sends the others."""

    NONE = auto()
    """For a recording that may never run, and that one rank may make alone."""
    AS_READ = auto()
    ALL = auto()
    """For a program that may run twice."""


class Listeners(Protocol):
    """The ranks that may need this one's shards meanwhile; see `parameters.run.ParameterRun`."""

    def before_collective(self, group: str | None) -> None: ...

    def await_collective(self) -> bool: ...


class Outbox:
    """The forward's collectives. Its methods take the `reads` that compute their operands."""

    def __init__(self, sending: Sending, peers: Listeners) -> None:
        self._sending, self._peers = sending, peers
        self.unsent: deque[Op] = deque()
        self.sent: set[Op] = set()

    def send_all(self, reads: Reads) -> None:
        """Send the collectives so far, unless this recording is to send none."""
        while self.unsent and self._sending is not Sending.NONE:
            self._send_next(reads)

    def send_among(self, ops: Collection[Op], reads: Reads) -> None:
        needed = set(ops).intersection(self.unsent)
        if needed and self._sending is Sending.NONE:
            raise refusal(
                "a read of a collective's result in prepare, frontier, verify or a pipeline",
                "These record without sending. Call a train_step itself, on every rank.",
            )
        while not needed <= self.sent:
            self._send_next(reads)

    def finish(self, reads: Reads) -> None:
        """End the recording: send what cannot be left to the step."""
        while self.unsent and (self._sending is Sending.ALL or self._peers.await_collective()):
            self._send_next(reads)

    def _send_next(self, reads: Reads) -> None:
        op = self.unsent.popleft()
        (value,) = op.defined
        working = collectives.workspace(op) + allocated(value.type.nbytes, value.type.device)
        (operand,) = reads.fetch(op.operands, working)
        reads.note_work([operand], working)
        with _torch.plain_dispatch():
            self._peers.before_collective(op.args["group"])
            (result,) = kernels.apply(op.operator, {**op.args, "tensor": operand})
            reads.settle(value, result)
        self.sent.add(op)
