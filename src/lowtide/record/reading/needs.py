"""The bytes that an op whose results are sized by data will take, found before it runs.

The formulas follow the CPU's kernels. Each holds for the results and the workspace together.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from lowtide.ir import Operator, Value, substitute
from lowtide.ir.operators import Arguments

Given = Mapping[str, Any]
Fits = Callable[[int], bool]

_INDEX = torch.int64.itemsize
_REDUCED_AT_ONCE = 1 << 16
"""A reduction may copy its operand, to int64 or to make it contiguous."""


def needed_bytes(
    target: Operator, args: Arguments, real: Mapping[Value, Tensor], fits: Fits
) -> int:
    """The most that the op takes, or 0 if unknown. A worst case that `fits` is not narrowed."""
    if target.name not in _FORMULAS:
        return 0
    given = {slot: substitute(arg, real) for slot, arg in args.items()}
    try:
        return _FORMULAS[target.name](given, fits)
    except (RuntimeError, IndexError):  # Bad operands, for which the op has its own error.
        return 0


def _nonzero(given: Given, fits: Fits) -> int:
    source = given["self"]
    each = _INDEX * source.dim()
    return each * (source.numel() if fits(each * source.numel()) else _count_nonzero(source))


def _masked_select(given: Given, fits: Fits) -> int:
    source, mask = torch.broadcast_tensors(given["self"], given["mask"])
    indices = _INDEX * mask.numel()
    count = mask.numel() if fits(2 * indices + source.nbytes) else _count_nonzero(mask)
    is_serial = source.is_cpu and torch.get_num_threads() == 1
    if is_serial and source.is_contiguous() and mask.is_contiguous():
        return max(indices, count * source.itemsize)
    return 2 * indices + count * source.itemsize  # With the mask's prefix sums.


def _unique(given: Given, fits: Fits) -> int:
    source = given["self"]
    indices = _INDEX * source.numel()
    inverse = indices if given.get("return_inverse") else 0
    if source.dtype == torch.bool:
        return _copied(source) + inverse
    each = source.itemsize + (2 * _INDEX if given.get("return_counts") else 0)

    def with_distinct(count: int) -> int:
        in_order = _copied(source) + source.nbytes + indices
        return in_order + max(indices, inverse + count * each)

    count = min(source.numel(), 256**source.itemsize)
    if not (fits(with_distinct(count)) or source.is_floating_point()):
        low, high = _range(source)
        count = min(count, high - low + 1)
    return with_distinct(count)


def _unique_consecutive(given: Given, fits: Fits) -> int:
    source, dim = given["self"], given.get("dim")
    if dim is not None and (dim, source.dim()) != (0, 1):
        return _unique_dim_consecutive(given, fits)
    extras = sum(bool(given.get(slot)) for slot in ("return_inverse", "return_counts"))
    return _copied(source) + source.nbytes + extras * _INDEX * source.numel()


def _unique_dim_consecutive(given: Given, fits: Fits) -> int:
    rows = given["self"].movedim(given["dim"], 0)
    return _copied(rows) + rows.nbytes + 2 * _INDEX * rows.size(0)


def _unique_dim(given: Given, fits: Fits) -> int:
    return given["self"].nbytes + _unique_dim_consecutive(given, fits)


def _repeat_interleave(given: Given, fits: Fits) -> int:
    repeats = given["repeats"]
    sums = torch.stack([torch.stack([p.min(), p.sum()]) for p in _pieces(repeats)])
    lows, totals = sums.T.tolist()
    if min(lows) < 0 or repeats.dim() != 1 or repeats.is_floating_point():
        return 0
    offsets = _INDEX * len(repeats)
    scratch = len(repeats) if repeats.dtype == torch.int64 else offsets
    return _copied(repeats) + offsets + max(scratch, sum(totals) * repeats.itemsize)


def _bincount(given: Given, fits: Fits) -> int:
    source, weights = given["self"], given.get("weights")
    low, high = _range(source) if source.numel() else (0, -1)
    bins = max(high + 1, given.get("minlength", 0))
    if low < 0 or source.dim() != 1 or source.is_floating_point():
        return 0
    if weights is None or not source.numel():
        return _copied(source) + bins * _INDEX
    if weights.shape != source.shape:
        return 0
    copies = _copied(source) + _copied(weights)
    if weights.dtype in (torch.float32, torch.float64):
        return copies + bins * weights.itemsize
    return copies + (weights.numel() + bins) * torch.float64.itemsize


_FORMULAS: dict[str, Callable[[Given, Fits], int]] = {
    "aten.nonzero": _nonzero,
    "aten.masked_select": _masked_select,
    "aten._unique": _unique,
    "aten._unique2": _unique,
    "aten.unique_consecutive": _unique_consecutive,
    "aten.unique_dim_consecutive": _unique_dim_consecutive,
    "aten.unique_dim": _unique_dim,
    "aten.repeat_interleave.Tensor": _repeat_interleave,
    "aten.bincount": _bincount,
}


def _copied(tensor: Tensor) -> int:
    """The bytes that `tensor.contiguous()` allocates."""
    return 0 if tensor.is_contiguous() else tensor.nbytes


def _pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    tensor = torch.atleast_1d(tensor)
    longest = max(range(tensor.dim()), key=tensor.size)
    return tensor.chunk(tensor.numel() // _REDUCED_AT_ONCE + 1, longest)


def _count_nonzero(tensor: Tensor) -> int:
    return int(sum(piece.count_nonzero() for piece in _pieces(tensor)))


def _range(tensor: Tensor) -> tuple[int, int]:
    ranges = [torch.stack(piece.long().aminmax()) for piece in _pieces(tensor)]
    lows, highs = torch.stack(ranges).T.tolist()
    return min(lows), max(highs)
