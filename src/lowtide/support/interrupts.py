"""Puts off Ctrl-C through work that must not be left half done."""

import _thread
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from types import FrameType
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_SETTING_UP_OR_CLEANING_UP = ("__enter__", "__exit__", "close")
_RETRY_SECONDS, _LONGEST_DELAY_SECONDS = 0.002, 2.0


def _handler() -> Any:
    """Python's handler for Ctrl-C, if it can run on this thread. It runs on the main one alone."""
    is_main = threading.current_thread() is threading.main_thread()
    return handler if is_main and callable(handler := signal.getsignal(signal.SIGINT)) else None


@contextmanager
def interrupts_held(when: Callable[[], bool] = lambda: True) -> Iterator[None]:
    """Deliver a Ctrl-C only once the block has ended, if `when` holds as it comes."""
    if not (handler := _handler()):
        yield
        return
    came: list[int] = []

    def hold(number: int, frame: FrameType | None) -> None:
        if when():
            came.append(number)
        else:
            handler(number, frame)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if came:
            signal.raise_signal(signal.SIGINT)


def cleanly_interruptible(function: Callable[P, R]) -> Callable[P, R]:
    """Let no Ctrl-C land in a context manager's entry or exit while `function` runs.

    There it would leave a mode, a patch or a setting in force for the rest of the process.
    """

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not (handler := _handler()) or isinstance(handler, _Deferring):
            return function(*args, **kwargs)
        with _Deferring(handler, sys._getframe()):
            return function(*args, **kwargs)

    return call


class _Deferring:
    """A signal handler that tries again a moment later, if it finds the code in such a place."""

    def __init__(self, handler: Callable[..., Any], outermost: FrameType) -> None:
        self._handler, self._outermost = handler, id(outermost)
        self._pending_since: float | None = None
        self._retry: threading.Timer | None = None
        self._is_ending = False

    def __enter__(self) -> None:
        signal.signal(signal.SIGINT, self)

    def __exit__(self, *error: object) -> None:
        self._is_ending = True
        self._cancel()
        if isinstance(_handler(), _Deferring):  # The model may have installed one of its own.
            signal.signal(signal.SIGINT, self._handler)
        if self._pending_since is not None:
            self._handler(signal.SIGINT, None)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._pending_since = self._pending_since or time.monotonic()
        if self._is_ending:
            return
        is_overdue = time.monotonic() - self._pending_since > _LONGEST_DELAY_SECONDS
        if is_overdue or self._is_safe(frame):
            self._pending_since = None
            self._cancel()
            self._handler(number, frame)
        else:
            self._cancel()
            self._retry = threading.Timer(_RETRY_SECONDS, _thread.interrupt_main)
            self._retry.start()

    def _cancel(self) -> None:
        retry, self._retry = self._retry, None
        if retry:
            retry.cancel()
            retry.join()

    def _is_safe(self, frame: FrameType | None) -> bool:
        while frame and id(frame) != self._outermost:
            if frame.f_code.co_name in _SETTING_UP_OR_CLEANING_UP:
                return False
            frame = frame.f_back
        return True
