"""Starts collectives in the order that all ranks share, for one run of generated code."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from lowtide.errors import IRError
from lowtide.offload.store import Wait
from lowtide.ranks.order import CommOp


class ShardSend(NamedTuple):
    """Sends this rank's shard to the ranks that want it."""

    start: Callable[[], Wait]
    is_staged: bool
    """Whether it takes a copy of the shard. There is room for one at a time."""


class CollectiveQueue:
    """Starts every op in its turn: the rank's own when its code asks, and others' when it can.

    All ranks start in one order, and wait only for what they have started, so none hangs.
    """

    def __init__(
        self, ops: Sequence[CommOp], rank: int, send_for: Callable[[CommOp], ShardSend]
    ) -> None:
        self._ops, self._rank, self._send_for = deque(ops), rank, send_for
        self._open: deque[tuple[Wait, bool]] = deque()
        self.sends = self._ended = 0
        """How many have been started."""

    def reach(self, name: str | None) -> CommOp:
        """Go on to the rank's own next op, which the caller then starts. It checks the `name`."""
        self.serve_others(may_wait=True)
        if not self._ops or name not in (None, self._ops[0].name):
            raise IRError(f"a step has reached {name} out of its turn. This is a bug in lowtide.")
        return self._ops.popleft()

    def serve_others(self, may_wait: bool = False) -> None:
        """Start the ops of other ranks that come next."""
        while self._ops and self._rank not in self._ops[0].ranks:
            send = self._send_for(self._ops[0])
            while send.is_staged and any(is_staged for _, is_staged in self._open):
                if not may_wait:
                    return
                self.wait_for(self._ended + 1)
            self._ops.popleft()
            self._open.append((send.start(), send.is_staged))
            self.sends += 1

    def wait_for(self, sends: int) -> None:
        """Wait for the first so many sends."""
        while self._ended < sends:
            self._open.popleft()[0]()
            self._ended += 1

    def finish(self) -> None:
        self.serve_others(may_wait=True)
        self.wait_for(self.sends)
        if self._ops:
            raise IRError(f"a step has left out {self._ops[0].name}. This is a bug in lowtide.")
