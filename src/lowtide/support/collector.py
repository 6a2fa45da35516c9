"""Holds off Python's cyclic garbage collector.

A full collection takes longer than recording and compiling a step, and their many young objects
would set one off.
"""

from __future__ import annotations

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.Lock()
_holders: set[object] = set()
_was_enabled = False


@contextmanager
def collection_paused() -> Iterator[None]:
    global _was_enabled
    token = object()
    try:
        with _lock:
            if not _holders:
                _was_enabled = gc.isenabled()
            _holders.add(token)
            gc.disable()
        yield
    finally:
        with _lock:
            _holders.discard(token)
            if _was_enabled and not _holders:
                gc.enable()
