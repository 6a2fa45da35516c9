"""The bytes that an op whose results are sized by data will take, found before it runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from lowtide.ir import Operator, Value, substitute
from lowtide.ir.operators import Arguments

_INDEX_BYTES = 8
_COUNTED_AT_ONCE = 1 << 16
"""A GPU counts through a copy in int64."""
_SORTS = ("aten._unique", "aten._unique2", "aten.unique_dim")
_MERGES_RUNS = ("aten.unique_consecutive", "aten.unique_dim_consecutive")


def needed_bytes(
    target: Operator, args: Arguments, real: Mapping[Value, Tensor], fits: Callable[[int], bool]
) -> int:
    """The op's results and workspace, or 0 if they are unknown or the worst case `fits` anyway.

    Workspaces are the most that the CPU's kernels take.
    """
    given: dict[str, Any] = {slot: substitute(arg, real) for slot, arg in args.items()}
    source: Any = given.get("self", given.get("repeats"))
    extras = sum(given.get(slot) is True for slot in ("return_inverse", "return_counts"))
    if target.name == "aten.nonzero":
        each = _INDEX_BYTES * source.dim()
        return 0 if fits(each * source.numel()) else each * _count_nonzero(source)
    if target.name == "aten.masked_select":  # Two indices an element, for prefix sums.
        elements = torch.broadcast_tensors(source, given["mask"])[0].numel()
        return elements * (2 * _INDEX_BYTES + source.itemsize)
    if target.name in _SORTS:
        return (2 if extras else 1) * source.numel() * (2 * _INDEX_BYTES + source.itemsize)
    if target.name in _MERGES_RUNS:
        return source.numel() * (extras * _INDEX_BYTES + source.itemsize)
    if target.name == "aten.repeat_interleave.Tensor" and _are_counts(source):
        return (int(source.sum(dtype=source.dtype)) + 2 * len(source)) * source.itemsize
    if target.name == "aten.bincount" and _are_counts(source):
        return max(int(source.max()) + 1, given.get("minlength", 0)) * _INDEX_BYTES
    return 0


def _are_counts(tensor: Tensor) -> bool:
    """Whether `tensor` is a list of integers. If not, the op is left to raise its own error."""
    is_integer = not (tensor.is_floating_point() or tensor.is_complex())
    return is_integer and tensor.dim() == 1 and len(tensor) > 0


def _count_nonzero(tensor: Tensor) -> int:
    tensor = torch.atleast_1d(tensor)
    longest = max(range(tensor.dim()), key=tensor.size)
    pieces = tensor.chunk(tensor.numel() // _COUNTED_AT_ONCE + 1, longest)
    return int(sum(piece.count_nonzero() for piece in pieces))
