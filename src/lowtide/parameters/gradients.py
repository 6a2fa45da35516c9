"""Takes gradients to where their weights live, and makes them `.grad`."""

from __future__ import annotations

from mmap import PAGESIZE

import torch
from torch import Tensor

from lowtide.ir import TensorType
from lowtide.offload import Store, blocks, store_of
from lowtide.split.sums import total_type
from lowtide.target import allocated


def settling_bytes(block_bytes: int) -> int:
    """The workspace of `settle` for an offloaded gradient."""
    return 2 * blocks.BLOCKS_IN_FLIGHT * (block_bytes + 2 * PAGESIZE)


def total_bytes(weight: TensorType, grad_dtype: torch.dtype | None = None) -> int:
    """The most that a total on the device allocates, with its cast to `.grad`."""
    total, dtype = total_type(weight), grad_dtype or weight.dtype
    cast = total.numel * dtype.itemsize if total.dtype != dtype else 0
    return allocated(total.nbytes, total.device) + allocated(cast, total.device)


def total_for(weight: Tensor, store: Store | None, block_bytes: int, takes_grad: bool) -> Tensor:
    """A tensor in `store` to add the weight's gradient into. It may be `.grad`, or else zeros."""
    kind, earlier = total_type(TensorType.of(weight)), weight.grad if takes_grad else None
    if earlier is not None and TensorType.of(earlier) == kind and store_of(earlier) is store:
        return earlier
    return blocks.zeros(kind, store, block_bytes)


def settle(weight: Tensor, total: Tensor, block_bytes: int) -> None:
    """Make a finished total the weight's `.grad`, or add it to that."""
    earlier, store, dtype = weight.grad, store_of(total), weight.grad_dtype or weight.dtype
    if earlier is total or (earlier is None and total.dtype == dtype):
        weight.grad = total
    elif earlier is None and not store:
        weight.grad = total.to(dtype)
    else:
        if earlier is None:
            earlier = blocks.zeros(TensorType.of(total)._replace(dtype=dtype), store, block_bytes)
        add(earlier, total, block_bytes)
        weight.grad = earlier


def add(target: Tensor, term: Tensor, block_bytes: int) -> None:
    """`target += term`. If either is offloaded, they are laid out alike."""
    if not (store_of(target) or store_of(term)):
        target.add_(term)
        return
    count = block_bytes // max(target.itemsize, term.itemsize)
    for _, (block, part) in blocks.blocks([blocks.flat(target), blocks.flat(term)], count, True):
        block.add_(part)
