"""Follows the stops that the ranks have agreed on, for one run of generated code."""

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
    """Starts every stop in its turn: the rank's own when its code asks, and others' when it can.

    All ranks start in one order, and wait only for what they have started, so none hangs.
    """

    def __init__(
        self, stops: Sequence[CommOp], rank: int, loan: Callable[[CommOp], ShardSend]
    ) -> None:
        self._stops, self._rank, self._loan = deque(stops), rank, loan
        self._lent: deque[tuple[Wait, bool]] = deque()
        self.loans = self._returned = 0
        """How many have been started."""

    def reach(self, name: str | None) -> CommOp:
        """Go on to the rank's own next stop, which the caller then starts. It checks the `name`."""
        self.lend(may_wait=True)
        if not self._stops or name not in (None, self._stops[0].name):
            raise IRError(f"a step has reached {name} out of its turn. This is a bug in lowtide.")
        return self._stops.popleft()

    def lend(self, may_wait: bool = False) -> None:
        """Start the stops of other ranks that come next."""
        while self._stops and self._rank not in self._stops[0].ranks:
            loan = self._loan(self._stops[0])
            while loan.is_staged and any(is_staged for _, is_staged in self._lent):
                if not may_wait:
                    return
                self.call_in(self._returned + 1)
            self._stops.popleft()
            self._lent.append((loan.start(), loan.is_staged))
            self.loans += 1

    def call_in(self, loans: int) -> None:
        """Wait for the first so many loans."""
        while self._returned < loans:
            self._lent.popleft()[0]()
            self._returned += 1

    def finish(self) -> None:
        self.lend(may_wait=True)
        self.call_in(self.loans)
        if self._stops:
            raise IRError(f"a step has left out {self._stops[0].name}. This is a bug in lowtide.")
