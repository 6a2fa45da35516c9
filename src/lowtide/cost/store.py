"""Measured costs on disk."""

from __future__ import annotations

import json
import os
import platform
from pathlib import Path

import torch

from lowtide.allocator import Settings
from lowtide.cost.estimate import Cost
from lowtide.support import disk

_FORMAT = 3
"""Changes with the layout of the file, and with any kernel of lowtide's own."""
MOST_ENTRIES = 5000


def kernel_settings() -> tuple[object, ...]:
    """What a process can change about its kernels' speed and workspaces."""
    return (
        torch.get_num_threads(),
        torch.backends.mkldnn.enabled,
        torch.backends.cudnn.enabled,
        torch.backends.cudnn.deterministic,
        torch.backends.cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.mkldnn.matmul.fp32_precision,  # type: ignore[attr-defined]
        torch.backends.cuda.matmul.fp32_precision,
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction,
        Settings.current(),
    )


def machine(device: torch.device) -> tuple[object, ...]:
    """All that a kernel's code and cost depend on, beside its op."""
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    name = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
    processor = (name, os.cpu_count(), torch.backends.cpu.get_cpu_capability())
    return torch.__version__, hardware, processor, kernel_settings()


def path_for(device: torch.device) -> Path:
    return disk.path_for("costs", (_FORMAT, machine(device)))


def load(path: Path) -> dict[str, Cost]:
    entries = json.loads(disk.read(path) or "{}")
    return {key: Cost(a, b, c, tuple(d)) for key, (a, b, c, d) in entries.items()}


def add(path: Path, costs: dict[str, Cost]) -> None:
    """Of two processes that add at once, one may lose its entries; neither harms the file."""
    newest = list((load(path) | costs).items())[-MOST_ENTRIES:]
    disk.write(path, json.dumps(dict(newest)))
