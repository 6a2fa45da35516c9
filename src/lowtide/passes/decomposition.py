"""Decomposes composite ops into pointwise ops and reductions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from lowtide import _torch
from lowtide.errors import ArgumentError
from lowtide.ir import Builder, Op, Operator, Program, Value, facts, operator, values_in
from lowtide.ir.operators import RNG
from lowtide.ir.ssa import map_values
from lowtide.passes.rewrite import keeping_stop, rewrite
from lowtide.record import Tracer

Decomposition = Callable[..., Sequence[Tensor] | None]
"""Takes all the op's arguments, and gives all its results; None leaves the op whole."""

_DECOMPOSITIONS: dict[Operator, tuple[str, Decomposition]] = {}


def decompose(
    program: Program, allow: Iterable[str] | None = None, deny: Iterable[str] = ()
) -> Program:
    """Decompose the composites in `allow` (by default all) that are not in `deny`.

    Each is named as in "softmax" or by its operator, as in "aten._softmax".
    """
    chosen = (set(_DECOMPOSITIONS) if allow is None else _named(allow)) - _named(deny)

    def expand(builder: Builder, op: Op) -> Sequence[Value] | None:
        template = _template(op) if op.operator in chosen else None
        if template is None:
            return None
        results = values_in(builder.inline(template, op.operands))
        return [
            keeping_stop(builder, old, new) for old, new in zip(op.defined, results, strict=True)
        ]

    return rewrite(program, expand)


def _named(names: Iterable[str]) -> set[Operator]:
    chosen: set[Operator] = set()
    for name in [names] if isinstance(names, str) else names:
        matches = {key for key, (kind, _) in _DECOMPOSITIONS.items() if name in (kind, key.name)}
        if not matches:
            kinds = ", ".join(sorted({kind for kind, _ in _DECOMPOSITIONS.values()}))
            raise ArgumentError(f"there is no decomposition of {name!r}; choose from {kinds}")
        chosen |= matches
    return chosen


def _template(op: Op) -> Program | None:
    args = {slot: map_values(lambda v: Value(v.type), arg) for slot, arg in op.args.items()}
    inputs = tuple(values_in(args.values()))
    tracer = Tracer(rng=args.pop(RNG, None))

    def spelled_out() -> list[Tensor]:
        complete = op.operator.complete(args)
        given = [map_values(tracer.placeholder, complete[slot]) for slot in op.operator.slots]
        results = _DECOMPOSITIONS[op.operator][1](*given) or []
        return [result.to(value.type.dtype) for result, value in zip(results, op.defined)]

    with _torch.no_autocast():
        template = tracer.trace(spelled_out, inputs)
    if not template.outputs:
        return None
    template.outputs += (tracer.rng,)
    return template


def _decomposition(kind: str, name: str) -> Callable[[Decomposition], Decomposition]:
    def register(function: Decomposition) -> Decomposition:
        _DECOMPOSITIONS[operator(name)] = (kind, function)
        return function

    return register


def widened(x: Tensor) -> Tensor:
    """Promote half precision to float32, as the kernels do internally."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _shifted(x: Tensor, dim: int) -> Tensor:
    return widened(x) - x.amax(dim, keepdim=True).detach() if x.numel() else widened(x)


def _normalised(x: Tensor, dim: int) -> Tensor:
    weights = _shifted(x, dim).exp()
    return weights / weights.sum(dim, keepdim=True)


@_decomposition("softmax", "aten._softmax")
def _softmax(x: Tensor, dim: int, half_to_float: bool) -> list[Tensor]:
    return [_normalised(x, dim)]


@_decomposition("softmax", "aten._safe_softmax")
def _safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None) -> list[Tensor]:
    x = x.to(dtype or x.dtype)
    masked_out = (x == -math.inf).all(dim, keepdim=True)
    return [_normalised(x.masked_fill(masked_out, 0), dim).masked_fill(masked_out, 0)]


@_decomposition("softmax", "aten._log_softmax")
def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> list[Tensor]:
    shifted = _shifted(x, dim)
    return [shifted - shifted.exp().sum(dim, keepdim=True).log()]


def _moments(x: Tensor, dims: list[int]) -> tuple[Tensor, Tensor]:
    mean = widened(x).mean(dims, keepdim=True)
    return mean, (x - mean).square().mean(dims, keepdim=True)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: list[int]) -> Tensor:
    x = x if weight is None else x * weight.view(shape)
    return x if bias is None else x + bias.view(shape)


def _per_channel(x: Tensor) -> list[int]:
    return [-1] + [1] * (x.dim() - 2)


@_decomposition("layer_norm", "aten.native_layer_norm")
def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float
) -> list[Tensor]:
    mean, variance = _moments(x, list(range(-len(shape), 0)))
    scale = (variance + eps).rsqrt()
    return [_affine((x - mean) * scale, weight, bias, list(shape)), mean, scale]


@_decomposition("rms_norm", "aten._fused_rms_norm")
def _rms_norm(x: Tensor, shape: Sequence[int], weight: Any, eps: float | None) -> list[Tensor]:
    eps = torch.finfo(widened(x).dtype).eps if eps is None else eps
    scale = (widened(x).square().mean(list(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    return [_affine(x * scale, weight, None, list(shape)), scale]


@_decomposition("group_norm", "aten.native_group_norm")
def _group_norm(
    x: Tensor, weight: Any, bias: Any, batch: int, channels: int, area: int, groups: int, eps: float
) -> list[Tensor]:
    grouped = x.reshape(batch, groups, channels // groups * area)
    mean, variance = _moments(grouped, [2])
    scale = (variance + eps).rsqrt()
    normal = ((grouped - mean) * scale).view(x.shape)
    return [_affine(normal, weight, bias, _per_channel(x)), mean.squeeze(2), scale.squeeze(2)]


@_decomposition("batch_norm", "aten.native_batch_norm")
def _batch_norm(
    x: Tensor,
    weight: Any,
    bias: Any,
    means: Any,
    variances: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Tensor]:
    shape = _per_channel(x)
    if not training:
        scale = (widened(variances) + eps).rsqrt()
        normal = (x - means.view(shape)) * scale.view(shape)
        statistics = (
            [means, scale] if facts.saves_running_statistics(x.device) else [x.new_empty(0)] * 2
        )
        return [_affine(normal, weight, bias, shape), *statistics]
    mean, variance = _moments(x, [0, *range(2, x.dim())])
    scale, count = (variance + eps).rsqrt(), x.numel() // x.shape[1]
    results = [_affine((x - mean) * scale, weight, bias, shape), mean.flatten(), scale.flatten()]
    for running, batch in ((means, mean), (variances, variance * (count / max(count - 1, 1)))):
        if running is not None:
            results.append(running * (1 - momentum) + batch.detach().flatten() * momentum)
    return results


@_decomposition("gelu", "aten.gelu")
def _gelu(x: Tensor, approximate: str) -> list[Tensor]:
    x = widened(x)
    if approximate == "tanh":
        return [0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())]
    return [0.5 * x * (1 + (x * math.sqrt(0.5)).erf())]


@_decomposition("silu", "aten.silu")
def _silu(x: Tensor) -> list[Tensor]:
    return [widened(x) * widened(x).sigmoid()]


@_decomposition("dropout", "aten.native_dropout")
def _dropout(x: Tensor, p: float, train: bool | None) -> list[Tensor] | None:
    if train is False or not facts.drops_out_like_bernoulli(x.device):
        return None
    mask = torch.empty_like(x, dtype=torch.bool, memory_format=torch.contiguous_format)
    return [x * mask.bernoulli_(1 - p) * (0 if p == 1 else 1 / (1 - p)), mask]


@_decomposition("cross_entropy", "aten.nll_loss_forward")
@_decomposition("cross_entropy", "aten.nll_loss2d_forward")
def _nll_loss(x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int) -> list[Tensor]:
    counts = target.long() != ignored
    classes, axis = torch.where(counts, target, 0).long(), min(1, x.dim() - 1)
    picked = widened(x.gather(axis, classes.unsqueeze(axis)).squeeze(axis))
    weights = (counts if weight is None else weight.take(classes).where(counts, 0)).to(picked.dtype)
    losses, total = torch.where(counts, -picked * weights, 0), weights.sum()
    if reduction == 0:
        return [losses, total * (x.dim() == 1)]
    return [losses.sum() / total if reduction == 1 else losses.sum(), total]
