"""A line on the terminal for work that takes long, and silence otherwise."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

PATIENCE = 2.0
"""Seconds."""
_TICK = 0.5


@contextmanager
def progress(doing: str, total: int | None = None) -> Iterator[Callable[[], object]]:
    """Gives what counts one of `total` items as done. Of a machine's ranks, the first speaks."""
    if os.environ.get("LOCAL_RANK", "0") != "0" or not (sys.stderr and sys.stderr.isatty()):
        yield lambda: None
        return
    bar = tqdm(
        desc=f"lowtide: {doing}",
        total=total,
        bar_format="{desc}" + " {n}/{total}" * bool(total) + " [{elapsed}]",
        delay=PATIENCE,
        miniters=0,
        leave=False,
    )
    is_over = threading.Event()

    def tick() -> None:
        while not is_over.wait(_TICK):
            bar.update(0)

    clock = threading.Thread(target=tick, name="lowtide-progress", daemon=True)
    clock.start()
    try:
        yield bar.update
    finally:
        is_over.set()
        clock.join()
        bar.close()
