"""Measured costs on disk. A file that cannot be read or written is simply done without."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import platform
import tempfile
from pathlib import Path

import platformdirs
import torch

from lowtide.cost.estimate import Cost

_FORMAT = 1
"""Changes with the layout of the file, and with any kernel of lowtide's own."""
MOST_ENTRIES = 5000


def kernel_settings() -> tuple[object, ...]:
    """What a process can change about its kernels' speed and workspaces."""
    return (
        torch.get_num_threads(),
        torch.backends.mkldnn.enabled,
        torch.backends.cudnn.enabled,
        torch.backends.cudnn.benchmark,
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.mkldnn.matmul.fp32_precision,  # type: ignore[attr-defined]
        torch.backends.cuda.matmul.fp32_precision,
    )


def path_for(device: torch.device) -> Path:
    folder = os.environ.get("LOWTIDE_CACHE_DIR") or platformdirs.user_cache_dir("lowtide")
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    processor = (platform.machine(), os.cpu_count(), torch.backends.cpu.get_cpu_capability())
    identity = repr((_FORMAT, torch.__version__, hardware, processor, kernel_settings()))
    return Path(folder) / f"costs-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.json"


def load(path: Path) -> dict[str, Cost]:
    try:
        digest, _, body = path.read_bytes().partition(b"\n")
        if digest.decode() != hashlib.sha256(body).hexdigest():
            return {}
        return {key: Cost(a, b, c, tuple(d)) for key, (a, b, c, d) in json.loads(body).items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def add(path: Path, costs: dict[str, Cost]) -> None:
    """Of two processes that add at once, one may lose its entries; neither harms the file."""
    newest = list((load(path) | costs).items())[-MOST_ENTRIES:]
    body = json.dumps(dict(newest)).encode()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder) / path.name
            draft.write_bytes(hashlib.sha256(body).hexdigest().encode() + b"\n" + body)
            draft.replace(path)
