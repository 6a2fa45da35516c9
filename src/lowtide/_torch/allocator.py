"""The settings of CUDA's caching allocator, which PyTorch tells through private functions."""

from functools import cache
from typing import Any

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
