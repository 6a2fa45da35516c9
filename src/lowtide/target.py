"""The hardware as plain data: speeds, links, and how the allocator rounds."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from functools import cache, lru_cache
from mmap import PAGESIZE
from typing import NamedTuple

import torch

from lowtide._torch.allocator import allocator_settings
from lowtide.errors import ArgumentError
from lowtide.planner.traffic import Route
from lowtide.schedules import Link
from lowtide.support.gpus import Gpu, reported_as

_MIB = 1 << 20
LEEWAY_BYTES = 16 * _MIB
"""What planning may allocate under a smaller budget. Estimates for small ops are far too high."""
LEAST_BLOCK = 512
WIDEST_VECTOR = 16
"""In elements. The layouts of convolution kernels round channels up to whole vectors."""
_SIZE_CLASSES = 16
"""`roundup_power2_divisions` has a value for each power of two from 1 MiB on."""


@dataclass(frozen=True)
class Target:
    """The device that a step is compiled for. A backend probes it, and caches are keyed by it."""

    device: torch.device
    rates: Rates
    link: Link
    least_saving: int = 0
    """The fewest bytes that are worth saving: the allocator reserves no less at a time."""
    identity: tuple[object, ...] = ()
    """The versions, chips and settings that a kernel's code and cost depend on."""
    stands_for: torch.device | None = None
    """In a forecast, the device whose passes apply, though the tensors are on `device`."""

    @property
    def routes(self) -> dict[str, Route]:
        return usual_routes(self.device)


def usual_routes(device: torch.device) -> dict[str, Route]:
    """The usual speeds to each kind of memory that is slower than the device's."""
    if device.type == "cpu":
        return {"disk": Route("disk", 2e-4, 5e-10, compute_per_byte=2e-10, padding=2 * PAGESIZE)}
    host = Route("host", 2e-5, 5e-11, padding=PAGESIZE)
    return {"host": host, "disk": Route("disk", 2e-4, 5e-10, padding=PAGESIZE)}


class Rates(NamedTuple):
    """A device's speed, in seconds per byte moved and seconds per multiplication."""

    per_byte: float
    per_multiplication: float
    is_asynchronous: bool = False
    """Whether the host launches the next kernel while the last one runs."""
    half_speedup: float = 1
    """How many times faster products are in half precision."""

    @staticmethod
    def usual(device: torch.device) -> Rates:
        """For a GPU that is known by name, half of its data sheet's."""
        if device.type == "cpu":
            return Rates(6e-11, 1.6e-11)
        if not (gpu := _gpu_of(device)):
            return Rates(1e-12, 2e-14, True)
        has_tf32 = gpu.is_ampere_or_later and torch.backends.cuda.matmul.fp32_precision == "tf32"
        single = gpu.half_teraflops / 2 if has_tf32 else gpu.single_teraflops
        return Rates(
            2e-9 / gpu.gigabytes_a_second, 4e-12 / single, True, gpu.half_teraflops / single
        )


@cache
def _gpu_of(device: torch.device) -> Gpu | None:
    is_present = device.type == "cuda" and device.index is not None and torch.cuda.is_available()
    return reported_as(torch.cuda.get_device_name(device)) if is_present else None


@dataclass(frozen=True)
class Hardware:
    """A device's and its link's speeds as reached in practice: about half of a data sheet's."""

    flops: float
    memory_bandwidth: float
    """Bytes a second."""
    link_bandwidth: float
    link_latency: float = 2e-5
    """Seconds."""
    node_ranks: float = math.inf
    """How many devices share that link. Others are reached over the network."""
    network_bandwidth: float = math.inf
    """Bytes a second for each device."""
    has_collectives: bool = True
    """Whether gathers and sums run beside the computing, as NCCL's do and gloo's do not."""

    def __post_init__(self) -> None:
        for name, speed in vars(self).items():
            is_instant = speed == 0 and name in ("link_latency", "has_collectives")
            if not isinstance(speed, int | float) or not (speed > 0 or is_instant):
                raise ArgumentError(f"{name}={speed!r} must be a positive number")

    @staticmethod
    def usual(device: torch.device) -> Hardware:
        rates = Rates.usual(device)
        speeds = (2 / rates.per_multiplication, 1 / rates.per_byte)
        if device.type == "cpu":
            return Hardware(*speeds, 1e9, 2e-4, has_collectives=False)
        return Hardware(*speeds, 2e10)

    @property
    def rates(self) -> Rates:
        return Rates(1 / self.memory_bandwidth, 2 / self.flops)

    @property
    def link(self) -> Link:
        return Link(self.link_latency, 1 / self.link_bandwidth)

    def ring(self, ranks: int, stride: int = 1) -> Link:
        """The link of a collective among so many ranks, which lie `stride` apart.

        Across nodes, it has the network connections of all its devices in one node.
        """
        bandwidth = self.link_bandwidth
        if ranks * stride > self.node_ranks:
            bandwidth = min(bandwidth, max(self.node_ranks // stride, 1) * self.network_bandwidth)
        return Link(self.link_latency * math.log2(max(ranks, 2)), 1 / bandwidth)


def piece_bytes(device: torch.device) -> int:
    """The bytes per piece for a kernel that works a few rows at a time.

    On the CPU a piece fits the cache. On a GPU its work outlasts the kernel's launch.
    """
    return 2 * _MIB if device.type == "cpu" else 64 * _MIB


class AllocatorRules(NamedTuple):
    """How CUDA's caching allocator sizes its blocks, as `PYTORCH_ALLOC_CONF` sets it."""

    divisions: tuple[int, ...] = (0,) * _SIZE_CLASSES
    max_split: float = math.inf
    oversize_slack: int = 20 * _MIB
    large_segment: int = 20 * _MIB
    has_gaps: bool = True
    """Whether memory can fragment: false with expandable segments and with `cudaMallocAsync`."""

    @staticmethod
    def current() -> AllocatorRules:
        return _parsed(allocator_settings())

    def rounded(self, nbytes: int) -> int:
        power = max(nbytes, 1).bit_length() - 1
        divisions = self.divisions[min(max(power - 20, 0), _SIZE_CLASSES - 1)]
        is_divided = divisions > 1 and nbytes > LEAST_BLOCK * divisions
        step = (1 << power) // divisions if is_divided else LEAST_BLOCK
        return -(-nbytes // step) * step

    def slack(self, size: int) -> int:
        """The most extra bytes that a request of `size` gets when its block is not split."""
        if size <= _MIB or not self.has_gaps:
            return 0
        return _MIB if size < self.max_split else self.oversize_slack


@lru_cache(maxsize=8)
def _parsed(text: str) -> AllocatorRules:
    options = dict(re.findall(r"(\w+):(\[[^]]*\]|[^,]*)", text.replace(" ", "")))

    def size(name: str, default: float) -> float:
        return int(options[name]) * _MIB if name in options else default

    usual = AllocatorRules()
    maps_pages = (
        options.get("expandable_segments") == "True" or options.get("backend") == "cudaMallocAsync"
    )
    return AllocatorRules(
        _divisions(options.get("roundup_power2_divisions", "0")),
        size("max_split_size_mb", usual.max_split),
        int(size("max_non_split_rounding_mb", usual.oversize_slack)),
        int(size("large_segment_size_mb", usual.large_segment)),
        not maps_pages,
    )


def _divisions(text: str) -> tuple[int, ...]:
    """Parse `roundup_power2_divisions`: a number, or a list like [256:1,>:4] keyed by MiB."""
    if not text.startswith("["):
        return (int(text),) * _SIZE_CLASSES
    found, last = [0] * _SIZE_CLASSES, -1
    for key, count in re.findall(r"([\d>]+):(\d+)", text):
        if key == ">":
            classes = range(last + 1, _SIZE_CLASSES)
        else:
            own = min(int(key).bit_length() - 1, _SIZE_CLASSES - 1)
            classes, last = range(own if last >= 0 else 0, own + 1), own
        for size_class in classes:
            found[size_class] = int(count)
    return tuple(found)


def allocated(nbytes: int, device: torch.device) -> int:
    """The most bytes that the device's allocator counts for a request of `nbytes`."""
    if device.type == "cpu" or not nbytes:
        return nbytes
    settings = AllocatorRules.current()
    return (size := settings.rounded(nbytes)) + settings.slack(size)
