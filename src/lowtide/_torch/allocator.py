"""The settings and the state of CUDA's caching allocator, which PyTorch tells only in private."""

from functools import cache
from typing import Any, NamedTuple

import torch

_C: Any = torch._C


def allocator_settings() -> str:
    """The settings that the allocator has read. The environment may have changed since."""
    if hasattr(_C, "_accelerator_getAllocatorSettings"):
        return _C._accelerator_getAllocatorSettings()
    return snapshot_s_settings() if torch.cuda.is_initialized() else ""


# The getter parses the environment itself if nothing has, so it must not come later than CUDA.
if hasattr(_C, "_accelerator_getAllocatorSettings"):
    torch.cuda._lazy_call(allocator_settings)


@cache
def snapshot_s_settings() -> str:
    """Torch 2.11 tells them only in a snapshot of all blocks, which is too slow to take often."""
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        return f"backend:{backend}"
    return torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"]


class Segment(NamedTuple):
    """Memory that the allocator has reserved in one piece."""

    is_small: bool
    blocks: list[tuple[int, bool]]
    """The size of each, and whether it is in use."""


def segments(device: torch.device) -> list[Segment]:
    """Those that the current stream allocates from, as far as the allocator tells."""
    if not hasattr(_C, "_cuda_memorySnapshot"):
        return []
    own = (device.index, _C._cuda_getCurrentRawStream(device.index), (0, 0))
    return [
        Segment(
            segment["segment_type"] == "small",
            [(block["size"], block["state"] != "inactive") for block in segment["blocks"]],
        )
        for segment in torch.cuda.memory_snapshot(include_traces=False)
        if (segment["device"], segment["stream"], tuple(segment["segment_pool_id"])) == own
    ]
