"""The ops that can be fused into a region, and how each is written for Inductor."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowtide.fuse.dialect import Dialect
from lowtide.ir import Op, Operator, TensorType, Value, operator, primitives, substitute
from lowtide.ir.facts import MEAN, NO_REDUCTION
from lowtide.ir.registry import functional_variant
from lowtide.passes.backward_memory import cross_entropy_backward
from lowtide.passes.bits import unpack_bits
from lowtide.passes.decomposition import widened
from lowtide.split.axes import is_reshape

_DTYPES = {torch.float64, torch.float32, torch.bfloat16, torch.float16}
_DTYPES |= {torch.int64, torch.bool, torch.uint8}


class Member(NamedTuple):
    """How one op is fused. `spell`, if given, replaces it and takes its arguments by name."""

    spell: Callable[..., Tensor] | None = None
    reduces: bool = False
    passes: int = 1
    """The time of ATen's kernel, in passes over its operands."""
    keeps_rows: bool = False
    """Whether it buffers a row between two passes. After a broadcast, Inductor would buffer all."""
    is_slow: bool = False
    """Whether it takes too long to be computed again for each of a few broadcasts."""
    has_kink: bool = False
    """Whether its slope jumps, so that another rounding of its input can change a gradient."""


def _cast(self: Tensor, dtype: torch.dtype | None = None, **layout: Any) -> Tensor:
    return self.to(dtype or self.dtype)


def _safe_softmax(self: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Softmax in which a fully masked row gives zeros."""
    x = widened(self.to(dtype or self.dtype))
    top = x.amax(dim, keepdim=True)
    is_empty = top == -math.inf
    weights = (x - torch.where(is_empty, 0, top)).exp()
    return weights * torch.where(is_empty, 0, weights.sum(dim, keepdim=True).reciprocal())


def _cross_entropy_backward(
    log_probs: Tensor,
    grad: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
) -> Tensor:
    counts = target.long() != ignore_index
    scale = widened(grad) / total_weight if reduction == MEAN else widened(grad)
    scale = scale if reduction == NO_REDUCTION else scale.reshape(())
    if weight is not None:
        scale = scale * weight[torch.where(counts, target.long(), 0)]
    classes = torch.arange(log_probs.shape[1], dtype=torch.int32, device=target.device)
    chances = widened(log_probs).exp()
    errors = torch.where(classes == target.int()[:, None], chances - 1, chances)
    return errors * torch.where(counts, scale, 0)[:, None]


def _unpack_bits(bits: Tensor) -> Tensor:
    places = torch.arange(8 * bits.itemsize, dtype=torch.int32, device=bits.device)
    return (bits.int()[..., None] >> places & 1) != 0


def _members(names: str, member: Member) -> dict[Operator, Member]:
    return {operator(f"aten.{name}"): member for name in names.split()}


_MEMBERS = {
    **_members(
        "add.Tensor add.Scalar sub.Tensor sub.Scalar rsub.Scalar mul.Tensor mul.Scalar "
        "div.Tensor div.Scalar neg reciprocal sqrt rsqrt exp log sigmoid erf silu tanh softplus "
        "pow.Tensor_Scalar addcmul where.self masked_fill.Scalar logical_not logical_and "
        "threshold_backward silu_backward tanh_backward sigmoid_backward leaky_relu_backward "
        "hardtanh_backward hardswish_backward hardsigmoid_backward native_dropout_backward "
        "full scalar_tensor slice_backward cat",
        Member(),
    ),
    **_members(
        "abs relu leaky_relu hardtanh hardswish hardsigmoid maximum minimum clamp clamp_min "
        "eq.Scalar ne.Scalar le.Scalar lt.Scalar ge.Scalar gt.Scalar",
        Member(has_kink=True),
    ),
    **_members("_to_copy clone", Member(_cast)),
    **_members("gelu gelu_backward", Member(passes=2)),
    **_members("sin cos", Member(is_slow=True)),
    **_members(
        "sum.dim_IntList mean.dim amax _log_softmax _softmax_backward_data "
        "_log_softmax_backward_data",
        Member(reduces=True),
    ),
    **_members("_softmax", Member(reduces=True, keeps_rows=True)),
    **_members("_safe_softmax", Member(_safe_softmax, reduces=True, passes=3, keeps_rows=True)),
    cross_entropy_backward: Member(_cross_entropy_backward, passes=3),
    unpack_bits: Member(_unpack_bits, passes=3),
    primitives.restride: Member(lambda source, stride: source),
}
_BY_INDEX = {
    operator(f"aten.{name}")
    for name in ("t", "transpose.int", "permute", "expand", "slice.Tensor", "select.int", "alias")
}


def _functional(op: Op) -> Operator:
    is_in_place = op.operator.writes == ("self",) and op.operator.overload
    return (functional_variant(op.operator) if is_in_place else None) or op.operator


def _is_plain(kind: TensorType) -> bool:
    return kind.dtype in _DTYPES and kind.numel > 0 and not (kind.neg or kind.is_sparse)


def members_of(ops: Iterable[Op], device: torch.device, dialect: Dialect) -> dict[Op, Member]:
    """How to fuse each of `ops` that can be. Random ops and ops that the user marked cannot."""
    return {op: member for op in ops if (member := _member_of(op, device, dialect))}


def _member_of(op: Op, device: torch.device, dialect: Dialect) -> Member | None:
    member = _MEMBERS.get(_functional(op))
    if member is None or op.scope.region or len(op.operands) > 4:
        return None
    kinds = [value.type for value in (*op.operands, *op.defined)]
    is_plain = all(_is_plain(kind) and kind.device == device for kind in kinds)
    return member if is_plain and dialect.admits(op) else None


def is_inner_view(op: Op) -> bool:
    """Whether a view picks the same elements under any strides."""
    return op.operator in _BY_INDEX or is_reshape(op)


def apply(op: Op, tensors: dict[Value, Tensor], dialect: Dialect) -> Tensor:
    """Run a fusible op or an inner view on `tensors`, whatever their strides."""
    args = {slot: substitute(arg, tensors) for slot, arg in op.args.items()}
    kind, target = op.defined[0].type, _functional(op)
    if is_reshape(op):
        return tensors[op.operands[0]].reshape(kind.shape)
    if target in _MEMBERS and (spell := dialect.spellings.get(target) or _MEMBERS[target].spell):
        return spell(**args).to(kind.dtype).reshape(kind.shape)
    ordered, named = target.split(args)
    return target.overload(*ordered, **named).to(kind.dtype)
