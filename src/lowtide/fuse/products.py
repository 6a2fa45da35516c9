"""Merges scales and sums into thin matrix products, such as an adapter's.

A thin product takes about as long as writing its result. So each further pass over that result, to
scale it or to add it to something, would cost as much again.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from lowtide.autodiff.templates import registered_rules
from lowtide.ir import Builder, Op, Program, Value, operator
from lowtide.passes.rewrite import Producer, rewrite_chains
from lowtide.split.adders import add_product
from lowtide.split.axes import before_reshapes
from lowtide.split.sums import is_sum

_PRODUCT, _SCALE = operator("aten.mm"), operator("aten.mul.Tensor")
_LONGEST_INNER, _LEAST_WIDENING = 128, 4
_WIDE_RANGE = (torch.bfloat16, torch.float32, torch.float64)
"""In float16, a factor could overflow or vanish where the scaled product does not."""


def scale_thin_factors(forward: Program) -> Program:
    """Scale a thin product's small factor and not its result. The backward then does alike."""
    return rewrite_chains(forward, _scale_factor)


def _scale_factor(builder: Builder, op: Op, sole: Producer) -> Sequence[Value] | None:
    if op.operator is not _SCALE or type(scale := op.args["other"]) in (Value, bool, complex):
        return None
    (result,), chain = op.defined, _from_thin_product(op.args["self"], sole)
    if not chain or result.type != op.args["self"].type or result.type.dtype not in _WIDE_RANGE:
        return None
    if len({(link.scope, link.defined[0].stop_gradient) for link in (*chain, op)}) > 1:
        return None
    if any(link.operator in registered_rules for link in (*chain, op)):
        return None
    first, left = len(builder.ops), chain[0].args["self"]
    value = builder.call(_SCALE, left, scale)
    for link in chain:
        (value,) = builder.append(link.operator, {**link.args, _first_slot(link): value}).defined
    for new in builder.ops[first:]:
        new.defined[0].stop_gradient = result.stop_gradient
    return [value]


def add_thin_products(program: Program) -> Program:
    """Have the kernel of a thin product add it into the other term of its sum."""
    return rewrite_chains(program, _add_product)


def _add_product(builder: Builder, op: Op, sole: Producer) -> Sequence[Value] | None:
    if not is_sum(op) or not (kind := op.defined[0].type).is_contiguous:
        return None
    for total, term in (op.operands, op.operands[::-1]):
        chain = _from_thin_product(term, sole)
        if chain and total.type == term.type == kind and chain[0].scope == op.scope:
            rows = builder.call("aten.view", total, chain[0].defined[0].type.shape)
            rows = builder.call(add_product, rows, *chain[0].operands)
            return [builder.with_strides(builder.call("aten.view", rows, kind.shape), kind.strides)]
    return None


def _first_slot(op: Op) -> str:
    return op.operator.slots[0]


def _from_thin_product(value: Value, sole: Producer) -> list[Op]:
    """A thin product and the reshapes that make `value` of it, if nothing else reads any."""
    value, reshapes = before_reshapes(value, sole)
    op = sole(value)
    if not op or op.operator is not _PRODUCT or not value.type.dtype.is_floating_point:
        return []
    inner, columns = op.args["mat2"].type.shape
    is_thin = 0 < inner <= min(_LONGEST_INNER, columns / _LEAST_WIDENING)
    return [op, *reshapes] if is_thin else []
