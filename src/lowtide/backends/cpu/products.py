"""Runs matmuls in oneDNN on AMD CPUs with AVX-512, where ATen's MKL takes up to twice as long."""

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


def _product_type(left: Value, right: Value, **_: Any) -> tuple[TensorType]:
    return (TensorType.contiguous((left.type.shape[0], right.type.shape[1]), left.type.dtype),)


@primitive(result_types=_product_type, work=Work.BLOCKED_MATMUL)
def onednn_product(bias: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    return _torch.onednn_linear(left, right.t(), bias)


def onednn_is_faster() -> bool:
    features = torch.cpu.get_capabilities()
    is_amd_with_avx512 = features.get("sse4a") and features.get("avx512_vl")
    return bool(
        is_amd_with_avx512
        and torch.backends.mkldnn.is_available()
        and torch.backends.mkldnn.enabled
    )


def products_in_onednn(program: Program) -> Program:
    def replace(builder: Builder, op: Op) -> Sequence[Value] | None:
        if op.operator not in (_PRODUCT, _PRODUCT_WITH_BIAS) or not _gains(op):
            return None
        bias = op.operands[0] if op.operator is _PRODUCT_WITH_BIAS else None
        return [builder.call(onednn_product, bias, *op.operands[-2:])]

    return rewrite(program, replace) if onednn_is_faster() else program


def _gains(op: Op) -> bool:
    """Whether oneDNN is faster. It would copy a transposed left factor, as in a weight gradient."""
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
