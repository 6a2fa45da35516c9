"""Pauses Python's cyclic garbage collector.

Recording and compiling a step allocate enough objects to trigger a full collection, which would
take longer than both.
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
