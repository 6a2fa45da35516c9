"""The type of a value."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from lowtide import _torch

CPU = torch.device("cpu")
_INDEX_BYTES = 8


class TensorType(NamedTuple):
    """A tensor's metadata: shape, strides, dtype, device and lazy conjugation or negation.

    The storage offset is left out, so a batch sliced from a larger tensor has the usual type.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device = CPU
    conj: bool = False
    neg: bool = False
    sparse_bytes: int | None = None
    """For a sparse gradient, the most bytes that its indices and values take."""

    @staticmethod
    def of(tensor: Tensor) -> TensorType:
        layout = (tuple(tensor.size()), tensor.stride())
        return TensorType(*layout, tensor.dtype, tensor.device, tensor.is_conj(), tensor.is_neg())

    @staticmethod
    def contiguous(
        shape: Sequence[int], dtype: torch.dtype, device: torch.device = CPU
    ) -> TensorType:
        strides = [math.prod(max(n, 1) for n in shape[i + 1 :]) for i in range(len(shape))]
        return TensorType(tuple(shape), tuple(strides), dtype, device)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        """How many elements lie from the first to the last, gaps included."""
        return _extent(self.shape, self.strides)

    @property
    def nbytes(self) -> int:
        return self.extent * self.dtype.itemsize if self.sparse_bytes is None else self.sparse_bytes

    @property
    def is_sparse(self) -> bool:
        return self.sparse_bytes is not None

    @property
    def is_inexact(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex

    @property
    def is_narrow(self) -> bool:
        """Whether it holds floats of less precision than float32, in which kernels sum them."""
        return self.dtype.is_floating_point and self.dtype.itemsize < 4

    @property
    def overlaps(self) -> bool:
        """Whether two elements may share an address."""
        reach = 0
        for step, n in sorted(zip(self.strides, self.shape)):
            if n > 1 and step <= reach:
                return self.numel > 0
            reach += (n - 1) * step
        return False

    @property
    def is_dense(self) -> bool:
        return not self.is_sparse and self.extent == self.numel and not self.overlaps

    @property
    def is_contiguous(self) -> bool:
        return _is_contiguous(self)

    def can_view_as(self, shape: Sequence[int]) -> bool:
        if self.is_contiguous:
            return True
        with _torch.plain_dispatch():
            blank = self.on_meta()
            return _torch.storage_id(blank.reshape(shape)) == _torch.storage_id(blank)

    def packed(self) -> TensorType:
        """The contiguous type of the same shape, dtype and device."""
        return TensorType.contiguous(self.shape, self.dtype, self.device)

    def in_format(self, memory_format: torch.memory_format) -> TensorType:
        with _torch.plain_dispatch():
            blank = torch.empty(self.shape, device="meta", memory_format=memory_format)
        return self._replace(strides=blank.stride())

    def dense(self) -> TensorType:
        """This type without gaps or overlaps and in the same axis order, as from `empty_like`."""
        with _torch.plain_dispatch():
            return self._replace(strides=torch.empty_like(self.on_meta()).stride())

    @property
    def suggested_format(self) -> torch.memory_format:
        """The memory format that ATen's kernels infer from these strides."""
        with _torch.plain_dispatch():
            return _torch.suggest_memory_format(self.on_meta())

    def on_meta(self) -> Tensor:
        return self._replace(device=torch.device("meta")).empty()

    def sparse(self, entries: int, indices_each: int, values_each: int) -> TensorType:
        each = indices_each * _INDEX_BYTES + values_each * self.dtype.itemsize
        return self.packed()._replace(sparse_bytes=entries * each)

    def same_layout(self, other: TensorType) -> bool:
        """Whether the types are equal except for strides that affect no element's address."""
        if self == other:
            return True
        if self.shape != other.shape or self[2:] != other[2:]:
            return False
        steps = zip(self.shape, self.strides, other.strides)
        return 0 in self.shape or all(n == 1 or a == b for n, a, b in steps)

    def empty(self) -> Tensor:
        tensor = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)
        if self.conj or self.neg:
            _torch.set_lazy_bits(tensor, self.conj, self.neg)
        return tensor

    def zeros(self) -> Tensor:
        tensor = self.empty()
        tensor.untyped_storage().fill_(0)  # type: ignore[attr-defined]
        return tensor

    def __str__(self) -> str:
        text = f"{str(self.dtype).removeprefix('torch.')}[{', '.join(map(str, self.shape))}]"
        if self.strides != self.packed().strides:
            text += f" strides[{', '.join(map(str, self.strides))}]"
        if self.device != CPU:
            text += f' on "{self.device}"'
        if self.is_sparse:
            text += f" sparse {self.sparse_bytes}"
        return text + (" conj" if self.conj else "") + (" neg" if self.neg else "")


@lru_cache(maxsize=4096)
def _is_contiguous(type: TensorType) -> bool:
    return type.same_layout(type.packed())


@lru_cache(maxsize=4096)
def _extent(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 0 if 0 in shape else 1 + sum((n - 1) * step for n, step in zip(shape, strides))
