"""Small weights, which are gathered together before a step and summed together after it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import torch

from lowtide.parameters.fsdp.exchange import Exchange
from lowtide.parameters.fsdp.layout import ShardLayout
from lowtide.parameters.fsdp.weights import ShardedWeight
from lowtide.target import allocated


def held_bytes(layouts: Iterable[ShardLayout]) -> int:
    return sum(allocated(layout.whole.nbytes, layout.whole.device) for layout in layouts)


def gathering_bytes(layouts: Sequence[ShardLayout]) -> int:
    """The most that `gather` allocates: the weights, all pieces, and a copy of one's."""
    pieces = [layout.nbytes(layout.whole.dtype, layout.ranks) for layout in layouts]
    return held_bytes(layouts) + sum(pieces) + max(pieces, default=0)


def reducing_bytes(layouts: Sequence[ShardLayout]) -> int:
    """The most that `reduce` allocates: all terms, as many received, one's, and the shards."""
    terms = [layout.nbytes(layout.reduced, layout.ranks) for layout in layouts]
    shards = sum(layout.nbytes(layout.stored) for layout in layouts)
    return 2 * sum(terms) + max(terms, default=0) + shards


def gather(weights: Iterable[ShardedWeight], exchange: Exchange) -> None:
    """Bring the stand-ins up to date. They keep their memory from one step to the next."""
    for dtype, alike in _grouped(weights, lambda layout: layout.whole.dtype):
        pieces, parts = _packed(alike, dtype)
        for weight, part in zip(alike, parts):
            part[exchange.position] = weight.piece()
        exchange.gather(pieces[exchange.position], pieces, exchange.ranks, "for small weights")()
        for weight, part in zip(alike, parts):
            weight.layout.unpack(part, weight.stand_in.data)


def reduce(weights: Iterable[ShardedWeight], exchange: Exchange) -> None:
    """Add the mean of the stand-ins' gradients to the shards'. One that is missing is zero."""
    for dtype, alike in _grouped(weights, lambda layout: layout.reduced):
        terms, parts = _packed(alike, dtype)
        for weight, part in zip(alike, parts):
            gradient, weight.stand_in.grad = weight.stand_in.grad, None
            part[:] = 0 if gradient is None else weight.layout.terms(gradient.to_dense())
        total = exchange.reduce(terms, "for small gradients")()
        for weight, own in zip(alike, total.split(_sizes(alike))):
            weight.add_gradient(weight.layout.mean(own.view(weight.layout.shard_shape).clone()))


def _grouped(
    weights: Iterable[ShardedWeight], key: Callable[[ShardLayout], torch.dtype]
) -> Iterable[tuple[torch.dtype, list[ShardedWeight]]]:
    groups: dict[torch.dtype, list[ShardedWeight]] = defaultdict(list)
    for weight in weights:
        groups[key(weight.layout)].append(weight)
    return groups.items()


def _sizes(weights: Sequence[ShardedWeight]) -> list[int]:
    return [math.prod(weight.layout.shard_shape) for weight in weights]


def _packed(
    weights: Sequence[ShardedWeight], dtype: torch.dtype
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """A tensor with one row for each rank, and the views that are each weight's pieces."""
    first, sizes = weights[0].layout, _sizes(weights)
    rows = torch.empty(first.ranks, sum(sizes), dtype=dtype, device=first.whole.device)
    parts = zip(weights, rows.split(sizes, 1))
    return rows, [part.unflatten(1, weight.layout.shard_shape) for weight, part in parts]
