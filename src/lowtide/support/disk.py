"""The disk cache: text files, written atomically and checksummed. I/O errors are ignored."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import stat
import time
import uuid
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs

MOST_BYTES = 128 << 20
_SUFFIX = ".lowtide"
_SECONDS_WORTH_A_FILE = 0.2


def folder() -> Path:
    return Path(os.environ.get("LOWTIDE_CACHE_DIR") or platformdirs.user_cache_dir("lowtide"))


def path_for(kind: str, identity: object) -> Path:
    """The path of a cache file. `repr(identity)` must cover all that its contents depend on."""
    return folder() / f"{kind}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:24]}{_SUFFIX}"


def read(path: Path) -> str | None:
    """A file that another user owns or may write is ignored: some hold Python source."""
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            digest, _, body = file.read().partition(b"\n")
    except OSError:
        return None
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return None
    if digest != _digest(path, body):
        return None
    with contextlib.suppress(OSError):
        path.touch()  # `_trim` evicts the least recently used files.
    return body.decode()


def write(path: Path, text: str) -> None:
    body, draft = text.encode(), path.with_name(f"draft-{uuid.uuid4().hex}{_SUFFIX}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft.touch(mode=0o600)
        draft.write_bytes(_digest(path, body) + b"\n" + body)
        draft.replace(path)
        _trim(path.parent)


def remembered(kind: str, identity: object, search: Callable[[], Any]) -> Any:
    """The JSON result of `search()`. Slow results are cached until lowtide's source changes."""
    path = path_for(kind, (_own_code(), identity))
    if (text := read(path)) is None:
        start = time.perf_counter()
        text = json.dumps(search())
        if time.perf_counter() - start >= _SECONDS_WORTH_A_FILE:
            write(path, text)
    return json.loads(text)


@cache
def _own_code() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    code = b"".join(path.read_bytes() for path in sources) or uuid.uuid4().bytes
    return hashlib.sha256(code).hexdigest()


def _digest(path: Path, body: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + body).hexdigest().encode()


def _trim(cache: Path) -> None:
    files, total = [(path.stat(), path) for path in cache.glob(f"*{_SUFFIX}")], 0
    for status, path in sorted(files, key=lambda pair: -pair[0].st_mtime_ns):
        total += status.st_size
        if total > MOST_BYTES:
            path.unlink(missing_ok=True)
