"""Shows a progress line on the terminal during slow work."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

PATIENCE = 2.0
"""The seconds before the line appears."""
_TICK = 0.5


@contextmanager
def progress(doing: str, total: int | None = None) -> Iterator[Callable[[], object]]:
    """Yields a function that counts one item as done. Only local rank 0 prints."""
    if os.environ.get("LOCAL_RANK", "0") != "0" or not (sys.stderr and sys.stderr.isatty()):
        yield lambda: None
        return
    bar = tqdm(
        desc=f"lowtide: {doing}",
        total=total,
        bar_format="{desc} {n}/{total} [{elapsed}]" if total else "{desc} [{elapsed}]",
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
