"""How generated code calls the commonest kernels with the least work for the host."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from lowtide import _torch
from lowtide.ir import Op, Value

_ARITHMETIC = ("add", "sub", "mul", "div")
_UNARY = ("neg", "rsqrt", "sqrt", "exp", "tanh", "sigmoid", "relu")
_PRODUCTS = ("mm", "bmm", "addmm")
_BINDINGS: dict[str, Callable[..., Any]] = {
    **{f"aten.{name}.Tensor": getattr(torch, name) for name in _ARITHMETIC},
    **{f"aten.{name}.out": getattr(torch, name) for name in _ARITHMETIC},
    **{f"aten.{name}_.Tensor": getattr(_torch.TensorBase, f"{name}_") for name in _ARITHMETIC},
    **{f"aten.{name}": getattr(torch, name) for name in (*_UNARY, *_PRODUCTS)},
    **{f"aten.{name}_": getattr(_torch.TensorBase, f"{name}_") for name in (*_UNARY, "addmm")},
    "aten.pow.Tensor_Scalar": torch.pow,
    "aten.pow_.Scalar": _torch.TensorBase.pow_,
}


def binding(op: Op) -> Callable[..., Any] | None:
    """PyTorch's own function for the op, if it has one. That takes half the time to call."""
    return _BINDINGS.get(op.operator.name) if type(op.args.get("self")) is Value else None


def gives_its_type(op: Op) -> bool:
    """Whether the kernel is sure to return the inferred type, which then needs no check."""
    name, kinds = op.operator.name, [value.type for value in (*op.operands, *op.defined)]
    if name not in _BINDINGS or any(kind.conj or kind.neg or kind.is_sparse for kind in kinds):
        return False
    result = kinds[-1]
    is_row_major = name.removeprefix("aten.") in _PRODUCTS or all(k.is_contiguous for k in kinds)
    is_uniform = all(kind.dtype is result.dtype and kind.device == result.device for kind in kinds)
    # The strides of an axis of one element are a matter of convention.
    return is_row_major and is_uniform and result.is_contiguous and min(result.shape, default=2) > 1
