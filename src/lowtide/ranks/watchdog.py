"""Watches the transfers that an accelerator's stream waits for, so that the host need not."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import torch

_SECONDS_BETWEEN_LOOKS = 0.02


@dataclass
class _Transfer:
    """A transfer that has been waited for. It has ended once the stream has reached `event`."""

    describe: Callable[[bool], str]
    """The fault, given whether it is a timeout."""
    event: torch.Event | None = None
    is_committed: bool = False
    """Whether the call that used its data has returned."""


class Watchdog:
    """A thread that aborts transfers if one is late or a peer has failed. NCCL notices neither."""

    def __init__(
        self, seconds: float, has_failed: Callable[[], bool], abort: Callable[[], None]
    ) -> None:
        self._seconds, self._has_failed, self._abort = seconds, has_failed, abort
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="lowtide-watchdog")
        self._open: deque[tuple[_Transfer, Future[None]]] = deque()
        self._is_stopped = False
        self.fault: str | None = None
        self.has_lost_data = False
        """Whether a call has returned with what an aborted transfer left in its tensors."""

    @contextmanager
    def watching(self, device: torch.device, describe: Callable[[bool], str]) -> Iterator[None]:
        """Around the wait that puts a transfer's end into the current stream."""
        while self._open and self._open[0][1].done() and not self.fault:
            self._open.popleft()
        transfer = _Transfer(describe)
        self._open.append((transfer, self._thread.submit(self._follow, transfer)))
        yield
        transfer.event = torch.accelerator.current_stream(device).record_event()

    def commit(self) -> None:
        """End a call. Its transfers may still be under way."""
        for transfer, _ in self._open:
            transfer.is_committed = True

    def drain(self) -> None:
        """Block until the transfers of the calls that have returned have ended, or were aborted."""
        for transfer, future in self._open:
            if transfer.is_committed:
                future.result()

    def stop(self) -> None:
        self.drain()
        self._is_stopped = True
        self._thread.shutdown()

    def _follow(self, transfer: _Transfer) -> None:
        start = time.monotonic()
        while not (self.fault or self._is_stopped or (transfer.event and transfer.event.query())):
            is_late = time.monotonic() - start > self._seconds
            # A peer that has failed in a later call still ends the transfers of this one.
            if is_late or (not transfer.is_committed and self._has_failed()):
                self.fault = transfer.describe(is_late)
                self._abort()
            else:
                time.sleep(_SECONDS_BETWEEN_LOOKS)
        self.has_lost_data |= bool(self.fault) and transfer.is_committed
