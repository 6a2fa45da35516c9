"""What cuDNN's attention takes for granted, and PyTorch does not check.

Eager passes it whole tensors. A step passes pieces, and may have dropped a copy that eager makes.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from lowtide.ir.kernels import copy_as
from lowtide.ir.operators import Arguments
from lowtide.ir.ssa import values_in
from lowtide.ir.types import TensorType
from lowtide.target import allocated

_ALIGNMENT = 16
_CACHES_WITHOUT_THE_GRADIENT_S_STRIDES = torch.__version__ < "2.14"
"""The backward's graph is then built for the strides of the first gradient that it meets. So a
step's gradients all get the output's strides, and its graphs are kept apart from eager's."""


def with_aligned_operands(kernel: Callable[..., Any], slots: tuple[str, ...]) -> Callable[..., Any]:
    """`kernel`, given copies of the operands that do not start at a multiple of 16 bytes.

    Without gradients the forward leaves out its log-sum-exp, which its type has. That gets zeros.
    """
    restrides = _CACHES_WITHOUT_THE_GRADIENT_S_STRIDES and slots[0] == "grad_out"

    def call(*ordered: Any, **named: Any) -> Any:
        given = list(ordered)
        if restrides:
            like = TensorType.of(given[slots.index("out")])
            given[0] = given[0] if given[0].stride() == like.strides else copy_as(given[0], like)
            given[slots.index("value")] = _with_a_key_of_its_own(given[slots.index("value")])
        results = kernel(*map(_aligned, given), **named)
        if slots[0] == "query" and results[1] is None:
            sums = results[0].new_zeros(*results[0].shape[:3], 1, dtype=torch.float32)
            return results[0], sums, *results[2:]
        return results

    return call


def _with_a_key_of_its_own(value: Tensor) -> Tensor:
    """`value` with a gap after each sample. Graphs are cached by its strides."""
    spaced = _spaced(kind := TensorType.of(value))
    if kind.same_layout(spaced):  # There is one sample.
        return value.as_strided(spaced.shape, spaced.strides)
    return copy_as(value, spaced)


@lru_cache(maxsize=256)
def _spaced(kind: TensorType) -> TensorType:
    strides = list(kind.dense().strides)
    strides[strides.index(max(strides))] += _ALIGNMENT // kind.dtype.itemsize
    return kind._replace(strides=tuple(strides))


def _aligned(item: Any) -> Any:
    if not isinstance(item, Tensor) or item.storage_offset() * item.itemsize % _ALIGNMENT == 0:
        return item
    return copy_as(item, TensorType.of(item))


def bytes_of_aligned_copies(args: Arguments) -> int:
    """Measuring shows no such copy. A piece may need one if its rows are not all aligned."""
    return sum(
        allocated(kind.nbytes, kind.device)
        for kind in (value.type for value in values_in(args.values()))
        if any(step * kind.dtype.itemsize % _ALIGNMENT for step in kind.strides[:-1])
    )
