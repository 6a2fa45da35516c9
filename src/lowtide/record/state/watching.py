"""Tells a tape of the model's doings that no function mode sees."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol


class OwnCall(Protocol):
    """A function of lowtide's that goes on a tape as PyTorch's do: a named tuple with no sizes."""

    def record(self, recorder: Any, /, *args: Any) -> Any: ...


class Watcher(Protocol):
    """Whoever follows or writes a tape."""

    def before_unseen(self, operands: Any) -> None: ...

    def after_clearing_casts(self) -> None: ...

    def apply(self, function: Any, args: Any) -> Any: ...

    def call(self, func: Any, args: Sequence[Any]) -> Any: ...


class _Watching(threading.local):
    watcher: Watcher | None = None


watching = _Watching()


@contextmanager
def watched_by(watcher: Watcher | None) -> Iterator[None]:
    watching.watcher = watcher
    try:
        yield
    finally:
        watching.watcher = None


def before_unseen(operands: Any = ()) -> None:
    """Tell this thread's watcher that ops may run, on `operands` if compiled code has any."""
    if watcher := watching.watcher:
        watcher.before_unseen(operands)


def submit(recorder: Any, call: OwnCall, *args: Any) -> Any:
    """Record a call, or have the tape answer it."""
    watcher = watching.watcher
    return watcher.call(call, args) if watcher else recorder.record_own(call, args)
