"""How regions are written so that Inductor's C++ for them is fast, and rounds as eager does."""

import math
from typing import Any

import torch
from torch import Tensor

from lowtide.backends.cpu import curves
from lowtide.fuse import Dialect
from lowtide.ir import Op, Program, Value, operator
from lowtide.passes.bits import unpack_bits
from lowtide.passes.decomposition import widened

aten = torch.ops.aten

_BLOCK_ROWS = (16, 64)


def _sum(self: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    """Sum rows in blocks that stay in the cache. Inductor's C++ would walk down each column."""
    dims = sorted(axis % self.dim() for axis in dim or ()) if self.dim() else []
    rows = math.prod(self.shape[: len(dims)])
    blocks = range(*_BLOCK_ROWS) if isinstance(rows, int) else ()  # It may be a symbol.
    block = next((n for n in blocks if rows % n == 0), 0)
    is_of_rows = dims == list(range(len(dims))) and 0 < len(dims) < self.dim()
    if not (is_of_rows and block and self.is_floating_point() and dtype is None):
        return aten.sum.dim_IntList(self, dim, keepdim, dtype=dtype)
    return widened(self).reshape(rows // block, block, -1).sum(1).sum(0)


def _read_as(region: Program, value: Value) -> torch.dtype | None:
    """Load booleans as bytes and packed bits as int32, which Inductor's C++ can vectorise."""
    kind = value.type
    if all(op.operator is unpack_bits for op in region.ops if value in op.operands):
        is_in_words = not any(n % 4 for n in (kind.shape[-1], *kind.strides[:-1]))
        return torch.int32 if is_in_words and kind.strides[-1] == 1 else None
    return torch.uint8 if kind.dtype == torch.bool else None


def _keeps_its_rounding(op: Op) -> bool:
    """Whether fusing keeps eager's rounding. Before torch 2.13, Inductor skips rounding to half."""
    is_half = op.defined[0].type.dtype in (torch.bfloat16, torch.float16)
    return not (is_half and torch.__version__ < "2.13")


DIALECT = Dialect(
    channels_last_dtypes=(torch.float32,),
    spellings={
        operator("aten.tanh"): curves.tanh,
        operator("aten.gelu"): curves.gelu,
        operator("aten.gelu_backward"): curves.gelu_backward,
        operator("aten.sum.dim_IntList"): _sum,
    },
    admits=_keeps_its_rounding,
    read_as=_read_as,
    assumes_alignment=False,
)
