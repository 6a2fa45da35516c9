"""Applies low-rank adapters of a bank of experts to the rows, so that no merged bank is built."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from lowtide.autodiff.templates import registered_rules
from lowtide.ir import Builder, Op, Program, Value
from lowtide.ir.assumptions import decided
from lowtide.passes.rewrite import Producer, keeping_stop, rewrite
from lowtide.split.routing.numbers import name_of
from lowtide.split.routing.rows import GROUPED, is_by_rows_of_a_bank, transposes_matrices

_ALIGNMENT = 16
"""A grouped product takes only matrices whose rows are a multiple of so many bytes."""
_LEAST_THINNESS = 4


class _Term(NamedTuple):
    """A term of a bank: the product of one or two banks, times some numbers."""

    factors: tuple[Value, ...]
    scales: tuple[Any, ...] = ()
    is_transposed: bool = False


def apply_adapters_apart(program: Program, watched: Collection[Value]) -> Program:
    """Turn `x @ (bank + a @ b)` into `x @ bank + x @ a @ b`. Sums in `watched` stay."""
    producers: dict[Value, Op] = {}

    def apart(builder: Builder, op: Op) -> Sequence[Value] | None:
        producers.update((value, op) for value in op.defined if value not in watched)
        if is_by_rows_of_a_bank(op):
            bank, apply = op.operands[1], _of_rows
        elif (
            name_of(op) == "select" and op.args["dim"] == 0 and op.operator not in registered_rules
        ):
            bank, apply = op.operands[0], _of_one_expert
        else:
            return None
        terms = _terms(bank, producers.get) if len(bank.type.shape) == 3 else []
        if len(terms) < 2 or sum(len(term.factors) == 1 for term in terms) != 1:
            return None
        if apply is _of_rows and not decided(_is_aligned, op):
            return None
        total = None
        for term in terms:
            part = apply(builder, op, _factors(builder, term), term.scales)
            total = builder.call("aten.add.Tensor", total, part) if total else part
        assert total
        return [keeping_stop(builder, op.defined[0], total)]

    if not any(name_of(op) in ("bmm", "baddbmm") for op in program.ops):
        return program
    return rewrite(program, apart).pruned()


def _terms(bank: Value, producer: Producer) -> list[_Term]:
    """`bank` as a sum, in which each product is of thin factors. Or else `bank` alone."""
    op, whole = producer(bank), [_Term((bank,))]
    if not op or op.operator in registered_rules or bank.stop_gradient:
        return whole
    name, kinds = name_of(op), [value.type for value in op.operands]
    if any(
        (k.dtype, k.shape[:1], len(k.shape)) != (bank.type.dtype, bank.type.shape[:1], 3)
        for k in kinds
    ):
        return whole
    if name in ("bmm", "baddbmm") and _LEAST_THINNESS * kinds[-1].shape[1] <= max(
        bank.type.shape[1:]
    ):
        thin = _Term(tuple(op.operands[-2:]), (op.arg("alpha"),) if name == "baddbmm" else ())
        if name == "bmm":
            return [thin]
        is_sum = op.arg("beta") == 1 and kinds[0].shape == bank.type.shape
        return [*_terms(op.operands[0], producer), thin] if is_sum else whole
    if transposes_matrices(op):
        inner = _terms(op.operands[0], producer)
        return [term._replace(is_transposed=not term.is_transposed) for term in inner]
    if not kinds or any(kind.shape != bank.type.shape for kind in kinds):
        return whole
    if name == "add" and len(kinds) == 2 and op.arg("alpha") == 1:
        return [term for value in op.operands for term in _terms(value, producer)]
    if name == "mul" and len(kinds) == 1:
        scale, inner = op.args["other"], _terms(op.operands[0], producer)
        return [term._replace(scales=(*term.scales, scale)) for term in inner]
    if name == "permute" and [dim % 3 for dim in op.args["dims"]] != [0, 1, 2]:
        return whole
    is_same = name in ("alias", "view", "_unsafe_view", "permute", "clone")
    return _terms(op.operands[0], producer) if is_same else whole


def _factors(builder: Builder, term: _Term) -> Sequence[Value]:
    if not term.is_transposed:
        return term.factors
    return [builder.call("aten.transpose.int", factor, 1, -1) for factor in reversed(term.factors)]


def _is_aligned(op: Op) -> bool:
    kind = op.operands[1].type
    return not any(n * kind.dtype.itemsize % _ALIGNMENT for n in kind.shape[1:])


def _of_rows(builder: Builder, op: Op, factors: Sequence[Value], scales: Sequence[Any]) -> Value:
    rows, _, ends = op.operands
    if len(factors) == 2:
        first = builder.call("aten.clone", factors[0], memory_format=torch.contiguous_format)
        lack = decided(_lacking_columns, builder.ops[-1])
        second = builder.call("aten.clone", factors[1], memory_format=torch.contiguous_format)
        pad = "aten.constant_pad_nd"
        factors = [builder.call(pad, first, (0, lack)), builder.call(pad, second, (0, 0, 0, lack))]
    elif not factors[0].type.is_dense or 1 not in factors[0].type.strides[1:]:
        factors = [builder.call("aten.clone", factors[0], memory_format=torch.contiguous_format)]
    first, *others = factors
    rows = _scaled(builder, builder.call(GROUPED, rows, first, ends), scales)
    return builder.call(GROUPED, rows, others[0], ends) if others else rows


def _lacking_columns(op: Op) -> int:
    kind = op.defined[0].type
    return -kind.shape[2] % (_ALIGNMENT // kind.dtype.itemsize)


def _of_one_expert(
    builder: Builder, op: Op, factors: Sequence[Value], scales: Sequence[Any]
) -> Value:
    first, *others = (builder.call(op.operator, bank, 0, op.args["index"]) for bank in factors)
    first = _scaled(builder, first, scales)
    return builder.call("aten.mm", first, others[0]) if others else first


def _scaled(builder: Builder, value: Value, scales: Sequence[Any]) -> Value:
    for scale in scales:
        value = builder.call("aten.mul.Tensor", value, scale)
    return value
