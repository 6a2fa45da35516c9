"""Caches measured costs on disk."""

from __future__ import annotations

import json
from pathlib import Path

from lowtide.cost.estimate import Cost
from lowtide.support import disk
from lowtide.target import Target

_FORMAT = 6
"""Increase this when the file's layout or any of lowtide's own kernels changes."""
MOST_ENTRIES = 5000


def path_for(target: Target) -> Path:
    return disk.path_for("costs", (_FORMAT, target.identity))


def load(path: Path) -> dict[str, Cost]:
    entries = json.loads(disk.read(path) or "{}")
    return {key: Cost(a, b, c, tuple(d)) for key, (a, b, c, d) in entries.items()}


def add(path: Path, costs: dict[str, Cost]) -> None:
    """Add `costs` to the file. Concurrent writers may lose entries, but cannot corrupt it."""
    newest = list((load(path) | costs).items())[-MOST_ENTRIES:]
    disk.write(path, json.dumps(dict(newest)))
