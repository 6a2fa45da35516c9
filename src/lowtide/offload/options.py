"""`Offload`, and the stores that it stands for."""

from __future__ import annotations

import math
import os
import sys
from dataclasses import dataclass
from mmap import PAGESIZE
from pathlib import Path

import torch

from lowtide.backends import backend_for
from lowtide.errors import ArgumentError
from lowtide.ir.types import CPU
from lowtide.offload.disk import Disk
from lowtide.offload.files import ScratchFile
from lowtide.offload.host import Host
from lowtide.offload.store import Store
from lowtide.support.sizes import parse_size

_AUTO_SHARE = 0.75
_MOST_STAGING, _STAGING_ON_THE_CPU, _STAGING_SHARE = 32 << 20, 2 << 20, 16


@dataclass(frozen=True)
class Offload:
    """Where weights, gradients, optimizer state and activations may live beside the device.

    `host` is the most host memory to take: a size, or "auto". `disk` is a folder for a scratch
    file. For a model that computes on the CPU, only `disk` applies.
    """

    host: int | str | None = None
    disk: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if sys.platform != "linux":
            raise ArgumentError("offloading works on Linux only")
        if self.host is None and self.disk is None:
            raise ArgumentError('Offload needs a place: host="auto" or a size, or disk= a folder')
        if self.host not in (None, "auto") and self.host_bytes() <= 0:
            raise ArgumentError(f'host={self.host!r} must be bytes, a size like "48GiB", or "auto"')
        if self.disk is not None and not (isinstance(self.disk, str | os.PathLike) and self.disk):
            raise ArgumentError(f"disk={self.disk!r} must be the path of a folder")

    def host_bytes(self) -> int:
        """`host` in bytes. "auto" is this rank's part of most of what is free now."""
        if self.host == "auto":
            ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            return int(_AUTO_SHARE * backend_for(CPU).free_bytes() / ranks)
        size = parse_size(self.host) if isinstance(self.host, str) else self.host
        is_number = isinstance(size, int | float) and not isinstance(size, bool)
        return int(size) if size and is_number and math.isfinite(size) else 0

    def scratch_file(self) -> ScratchFile | None:
        return None if self.disk is None else ScratchFile(Path(self.disk).expanduser().resolve())


def open_stores(device: torch.device, host_bytes: int, file: ScratchFile | None) -> list[Store]:
    """The stores for a device, from the fastest. The disk's staging counts as host memory."""
    routes, stores = backend_for(device).target().routes, list[Store]()
    if file:
        share = max(host_bytes // _STAGING_SHARE // PAGESIZE, 1) * PAGESIZE
        staging = min(share, _MOST_STAGING) if host_bytes else _MOST_STAGING
        staging = _STAGING_ON_THE_CPU if device == CPU else staging
        stores.append(Disk(device, routes["disk"], file, staging))
        host_bytes -= 2 * staging
    if "host" in routes and host_bytes > 0:
        stores.insert(0, Host(device, routes["host"], host_bytes))
    return stores
