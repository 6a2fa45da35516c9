"""GPUs by name, with their makers' data-sheet figures."""

from __future__ import annotations

import re
from typing import NamedTuple

DRIVER_BYTES = 1 << 30
"""Set aside for the driver, the context and libraries' workspaces."""


class Gpu(NamedTuple):
    name: str
    gibibytes: float
    half_teraflops: float
    """Of dense products in half precision."""
    single_teraflops: float
    gigabytes_a_second: float

    @property
    def usable_bytes(self) -> int:
        return int(self.gibibytes * (1 << 30)) - DRIVER_BYTES


GPUS = (
    Gpu("T4", 15, 65, 8.1, 320),
    Gpu("V100-32GB", 32, 125, 15.7, 900),
    Gpu("A10", 22.5, 125, 31, 600),
    Gpu("L4", 22.5, 121, 30, 300),
    Gpu("L40S", 45, 362, 91, 864),
    Gpu("A100-40GB", 40, 312, 19.5, 1555),
    Gpu("A100-80GB", 80, 312, 19.5, 2039),
    Gpu("H100", 79.5, 989, 67, 3350),
    Gpu("H200", 140, 989, 67, 4800),
    Gpu("RTX-3090", 24, 71, 35.6, 936),
    Gpu("RTX-4090", 24, 165, 82.6, 1008),
)


def named(text: str) -> Gpu | None:
    """The GPU of this name, in any case and with any punctuation."""

    def plain(name: str) -> str:
        return re.sub(r"[\W_]|nvidia|geforce|rtx", "", name.lower())

    return next((gpu for gpu in GPUS if plain(gpu.name) == plain(text)), None)
