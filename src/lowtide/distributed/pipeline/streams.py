"""Seeds each random op separately, so that its draws depend on neither cuts nor schedule."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from lowtide.ir import Builder, Op, Program, TensorType, Value
from lowtide.ir.operators import RNG
from lowtide.ir.placement import device_of
from lowtide.ir.registry import primitive
from lowtide.passes.rewrite import rewrite


def mixed(*numbers: int) -> int:
    return int.from_bytes(hashlib.sha256(repr(numbers).encode()).digest()[:8]) >> 1


@primitive(result_types=lambda type, **_: (type,))
def stream(seeds: Tensor, root: int, depth: int, on: torch.device, type: TensorType) -> Tensor:
    """The generator state for the random op that follows `depth` others from the same `root`."""
    return torch.Generator(on).manual_seed(mixed(int(seeds[root]), depth)).get_state()


class Streams(NamedTuple):
    """A reseeded program. Its last input holds a seed for each root, an input generator state."""

    program: Program
    roots: list[tuple[int, torch.device]]
    """Each root's position among the inputs, and its generator's device."""
    root_of: dict[Value, int]


def with_streams(program: Program) -> Streams:
    position = {value: i for i, value in enumerate(program.inputs)}
    roots: dict[Value, tuple[int, torch.device]] = {}
    places: dict[Value, tuple[int, int]] = {}
    for op in program.ops:
        if state := op.args.get(RNG):
            if state not in places:
                places[state], roots[state] = (len(roots), 0), (position[state], device_of(op))
            places[op.defined[-1]] = places[state][0], places[state][1] + 1
    seeds = Value(TensorType.contiguous([len(roots)], torch.int64), stop_gradient=True)

    def reseed(builder: Builder, op: Op) -> Sequence[Value] | None:
        if not (state := op.args.get(RNG)):
            return None
        own = builder.call(stream, seeds, *places[state], device_of(op), state.type)
        builder.ops.append(op.reading({state: own}))
        return op.defined

    program = replace(rewrite(program, reseed), inputs=(*program.inputs, seeds))
    return Streams(program, list(roots.values()), {v: root for v, (root, _) in places.items()})
