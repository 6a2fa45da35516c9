"""Chooses which weights stay on the device, from sizes alone, so that runs and ranks agree.

A weight moves together with its gradient and its optimizer state. Trained weights stay first: their
update waits for its transfers, while those of the forward and backward hide behind computing.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from lowtide.ir.outline import Outline
from lowtide.split.recipe import storage_bytes

LEAST_BYTES = 512
"""A tensor smaller than this never moves."""
_SMALL_BYTES, _SHARE_FOR_THE_SMALL = 256 << 10, 1 / 8
"""Small weights take more time to move than their bytes say, and stay while they are few."""
_OPS_AT_ONCE = 4
_PARTS_IN_THE_ROOM, _LEAST_PART, _LARGEST_PART = 48, 16 << 10, 64 << 20


class Claim(NamedTuple):
    """The room that one weight needs, with its gradient and its optimizer state."""

    weight_bytes: int
    is_trained: bool
    on_device: int
    on_host: int


def step_share(forward: Outline) -> int:
    """The bytes that a step can put to better use than weights can: to work, and to overlap."""
    sizes = (sum(v.type.nbytes for v in (*op.operands, *op.defined)) for op in forward.models)
    largest = max(sizes, default=0)
    return max(min(int(forward.total(storage_bytes)), _OPS_AT_ONCE * largest), 2 * largest)


def device_room(claims: Sequence[Claim], free: float, for_the_step: float) -> float:
    """The part of the `free` bytes that goes to `claims`."""
    small = sum(claim.on_device for claim in claims if claim.weight_bytes < _SMALL_BYTES)
    return max(free - for_the_step, min(small, _SHARE_FOR_THE_SMALL * free), 0)


def assign(claims: Sequence[Claim], room: float, host: float, has_disk: bool) -> list[str | None]:
    """For each claim "host", "disk", or None for the device, which takes what fits nowhere."""

    def priority(at: int) -> tuple[bool, bool, int]:
        claim = claims[at]
        return claim.weight_bytes >= _SMALL_BYTES, not claim.is_trained, claim.weight_bytes

    places: list[str | None] = [None] * len(claims)
    leaving = []
    for at in sorted(range(len(claims)), key=priority):
        if (room := room - claims[at].on_device) < 0:
            leaving.append(at)
    for at in leaving if has_disk else reversed(leaving):
        if claims[at].on_host <= host:
            places[at], host = "host", host - claims[at].on_host
        elif has_disk:
            places[at], host = "disk", 0
    return places


def block_bytes(free: float) -> int:
    """The size of the blocks in which offloaded tensors are worked on, given the step's room."""
    size = min(max(free / _PARTS_IN_THE_ROOM, _LEAST_PART), _LARGEST_PART)
    return 1 << int(math.log2(size))
