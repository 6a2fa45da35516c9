"""Runs matmuls in other ways on AMD CPUs, where ATen's MKL takes up to twice as long.

With AVX-512, oneDNN is faster for most shapes. Without, MKL is slow only on a few rows, as in a
tile of a language model's head: wide products go to oneDNN, and deep ones are summed from parts.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowtide import _torch
from lowtide.cost.estimate import multiplications
from lowtide.ir import Builder, Op, Program, TensorType, Value, operator
from lowtide.ir.operators import Work
from lowtide.ir.registry import primitive
from lowtide.passes.rewrite import rewrite

_PRODUCT, _PRODUCT_WITH_BIAS = operator("aten.mm"), operator("aten.addmm")
_LEAST_MULTIPLICATIONS, _LEAST_SIDE = 1 << 24, 16
_FEW_ROWS = 256
_PARTS, _LEAST_DEPTH = 8, 16
"""A product is deep if its inner size is so many times its other sizes."""


def _product_type(left: Value, right: Value, **_: Any) -> tuple[TensorType]:
    return (TensorType.contiguous((left.type.shape[0], right.type.shape[1]), left.type.dtype),)


@primitive(result_types=_product_type, work=Work.BLOCKED_MATMUL)
def onednn_product(bias: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    return _torch.onednn_linear(left, right.t(), bias)


@primitive(result_types=_product_type, work=Work.BLOCKED_MATMUL)
def product_in_parts(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, with the inner axis shared among the threads, so that none reads it all."""
    if len(right) % _PARTS:
        return left @ right
    lefts, rights = left.unflatten(1, (_PARTS, -1)), right.unflatten(0, (_PARTS, -1))
    return torch.bmm(lefts.transpose(0, 1), rights).sum(0)


def has_onednn() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)


def mkl_is_slow() -> bool:
    is_amd = bool(torch.cpu.get_capabilities().get("sse4a"))
    return is_amd and has_onednn()


def _has_avx512() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_vl"))


def faster_products(program: Program) -> Program:
    def replace(builder: Builder, op: Op) -> Sequence[Value] | None:
        if op.operator not in (_PRODUCT, _PRODUCT_WITH_BIAS) or not _is_large_and_plain(op):
            return None
        bias = op.operands[0] if op.operator is _PRODUCT_WITH_BIAS else None
        left, right = op.operands[-2:]
        (rows, inner), columns = left.type.shape, right.type.shape[1]
        is_wide = 4 * rows <= columns and right.type.strides == (1, inner)
        if _has_avx512() or (rows <= _FEW_ROWS and is_wide):
            return [builder.call(onednn_product, bias, left, right)]
        if rows <= _FEW_ROWS and inner >= _LEAST_DEPTH * max(rows, columns) and not bias:
            return [builder.call(product_in_parts, left, right)]
        return None

    return rewrite(program, replace) if mkl_is_slow() else program


def _is_large_and_plain(op: Op) -> bool:
    """oneDNN would copy a transposed left factor, as in a weight gradient."""
    *biases, left, right = (value.type for value in op.operands)
    (result,), (inner, columns) = op.defined, right.shape
    if biases and not (biases[0].shape == (columns,) and op.arg("alpha") == op.arg("beta") == 1):
        return False
    is_plain = all(
        kind == TensorType.contiguous(kind.shape, torch.float32)
        for kind in (*biases, left, result.type)
    )
    is_dense = right.strides in ((columns, 1), (1, inner)) and not right.neg
    is_large = (
        multiplications(op) >= _LEAST_MULTIPLICATIONS and min(*left.shape, columns) >= _LEAST_SIDE
    )
    return is_plain and is_dense and is_large
