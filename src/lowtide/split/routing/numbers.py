"""Proves from the ops what the integers around a router hold.

Each proof is a function of a chain of ops, so that a family can repeat it at another size.
"""

from __future__ import annotations

import math
from collections.abc import Collection

import torch

from lowtide.ir import Op, Value, primitives
from lowtide.ir.assumptions import decided
from lowtide.passes.cleanup import filled_with
from lowtide.passes.rewrite import Producer
from lowtide.split.axes import is_reshape

_COPIES = ("alias", "detach", "clone", "_to_copy")
_PICKS = (
    "slice",
    "select",
    "gather",
    "index",
    "index_select",
    "expand",
    "repeat",
    "t",
    "transpose",
)
_QUOTIENTS, _REMAINDERS = ("floor_divide", "div"), ("remainder", "fmod")
_EXACT = (torch.int32, torch.int64, torch.float32, torch.float64)
_MOST_EXPERTS, _MOST_ROWS = 2048, 1 << 24
"""Up to these, float32 holds counts exactly, and `histc` finds the right bin."""


def name_of(op: Op) -> str:
    """That of an ATen op, whatever its overload, and whether or not it works in place."""
    space, name, *_ = op.operator.name.split(".")
    return name.removesuffix("_") if space == "aten" else ""


def keeps_numbers(op: Op) -> bool:
    """Whether its result has its operand's counts or indices, in the same order."""
    if name_of(op) == "_to_copy":
        return op.defined[0].type.dtype in _EXACT
    return name_of(op) in _COPIES or is_reshape(op)


def source_of(value: Value, producer: Producer) -> Value:
    """The value that `value` is a copy of, in any shape and exact dtype."""
    while (op := producer(value)) and keeps_numbers(op):
        value = op.operands[0]
    return value


def _chain(value: Value, producer: Producer, names: Collection[str]) -> tuple[list[Op], Value]:
    """The ops that lead to `value` through copies and these, after the op that begins them."""
    ops: list[Op] = []
    while op := producer(value):
        if op.operator is primitives.graft and not value.type.is_inexact:
            value = op.args["carrier"]  # A read has computed these with the same ops.
            continue
        ops.insert(0, op)
        if not (keeps_numbers(op) or name_of(op) in names):
            break
        value = op.operands[0]
    return ops, value


# Row numbers


def repetition(value: Value, producer: Producer) -> tuple[int, ...] | None:
    """(outer, count, inner), if `value` seen in that shape counts along its middle axis."""
    ops, _ = _chain(value, producer, ("expand", "repeat", *_QUOTIENTS, *_REMAINDERS))
    return decided(_repetition, *ops) if ops and _repetition(*ops) else None


def _repetition(first: Op, *others: Op) -> tuple[int, ...] | None:
    if not _counts_from(first, 0):
        return None
    outer, count, inner = 1, first.defined[0].type.numel, 1
    for op in (op for op in others if not keeps_numbers(op)):
        old, new, name = op.operands[0].type, op.defined[0].type, name_of(op)
        if name in ("expand", "repeat"):
            before = (1,) * (len(new.shape) - len(old.shape)) + old.shape
            grown = [axis for axis, n in enumerate(before) if n != new.shape[axis]]
            if not grown or math.prod(before[: grown[-1]]) == 1:
                outer *= new.numel // old.numel
            elif math.prod(before[grown[0] :]) == 1:
                inner *= new.numel // old.numel
            else:
                return None
            continue
        by = op.args["other"]
        if not isinstance(by, int) or by <= 0 or count % by or new.is_inexact:
            return None
        if name in _QUOTIENTS:
            count, inner = count // by, inner * by
        else:
            outer, count = outer * (count // by), by
    return outer, count, inner


def _counts_from(op: Op, start: int) -> bool:
    if name_of(op) != "arange" or op.defined[0].type.is_inexact:
        return False
    is_exact = op.defined[0].type.dtype in _EXACT and op.defined[0].type.numel > 0
    return is_exact and (op.args.get("start", 0), op.args.get("step", 1)) == (start, 1)


# Experts' numbers


def are_experts(keys: Value, product: Op, producer: Producer) -> bool:
    """Whether each of `keys` is the number of a matrix in the bank of this grouped `product`."""
    ops, source = _chain(keys, producer, _PICKS)
    if not ops or source is not ops[0].defined[-1] or source.type.dtype != torch.int64:
        return False
    return decided(_is_within_the_bank, ops[0], product)


def _is_within_the_bank(op: Op, product: Op) -> bool:
    rows, experts = (value.type.shape[0] for value in product.operands[:2])
    name = name_of(op)
    if name == "remainder" and isinstance(op.args["other"], int):
        bound = op.args["other"]
    elif name in ("argmax", "argmin") or (name in _SELECTIONS and len(op.defined) == 2):
        kind, dim = op.operands[0].type, op.arg("dim")
        bound = kind.numel if dim is None or not kind.shape else kind.shape[dim]
    else:
        return False
    return 0 < bound <= experts <= _MOST_EXPERTS and rows <= _MOST_ROWS


_SELECTIONS = ("topk", "sort", "max", "min")


def are_ends(product: Op, keys: Collection[Value], ordered: Value, producer: Producer) -> bool:
    """Whether each offset of `product` is the count of the keys up to that group's number.

    `keys` hold them in any order, and `ordered` in ascending order.
    """
    op = producer(source_of(product.args["offs"], producer))
    if op and name_of(op) == "searchsorted" and len(op.operands) == 2:
        found, bounds = (source_of(value, producer) for value in op.operands)
        counter = producer(bounds)
        is_plain = all(len(value.type.shape) == 1 for value in op.operands)
        if found is not ordered or not counter or not is_plain:
            return False
        return decided(_finds_ends, op, counter)
    if not (op and name_of(op) == "cumsum" and len(op.defined[0].type.shape) == 1):
        return False
    histogram = producer(source_of(op.operands[0], producer))
    if not histogram or any(o.defined[0].type.dtype not in _EXACT for o in (op, histogram)):
        return False
    counted = _counted(histogram, producer)
    return counted is not None and source_of(counted, producer) in keys


def _finds_ends(search: Op, counter: Op) -> bool:
    is_right = search.arg("right") or search.arg("side") == "right"
    return _counts_from(counter, 0 if is_right else 1)


def _counted(op: Op, producer: Producer) -> Value | None:
    """The integers of which `op` counts the zeros, the ones and so on, if it does."""
    name, kind = name_of(op), op.defined[0].type
    if name == "histc":
        return op.operands[0] if decided(_has_a_bin_for_each, op) else None
    if name in ("scatter_add", "index_add") and len(kind.shape) == 1:
        is_of_ones = _is_filled(op.operands[2], 1, producer) and op.args.get("alpha", 1) == 1
        return op.operands[1] if is_of_ones and _is_filled(op.operands[0], 0, producer) else None
    if name != "sum" or not (table := producer(source_of(op.operands[0], producer))):
        return None
    shape = table.defined[0].type.shape
    axes = {dim % len(shape) for dim in op.args.get("dim") or ()} if shape else None
    if axes != {*range(len(shape) - 1)} or shape != op.operands[0].type.shape or not axes:
        return None
    return _one_hot(table, producer)


def _one_hot(op: Op, producer: Producer) -> Value | None:
    """The integers whose one-hot table `op` makes, along its last axis."""
    shape = op.defined[0].type.shape
    if len(op.operands) != 2:
        return None
    first, second = op.operands
    if name_of(op) == "eq":
        is_row = math.prod(second.type.shape[:-1]) == 1 and second.type.shape[-1:] == shape[-1:]
        is_table = is_row and repetition(second, producer) == (1, shape[-1], 1)
        return first if is_table and first.type.shape == (*shape[:-1], 1) else None
    if name_of(op) != "scatter" or op.args.get("reduce") or op.args["value"] != 1:
        return None
    is_last = op.args["dim"] % len(shape) == len(shape) - 1
    is_table = is_last and _is_filled(first, 0, producer)
    return second if is_table and second.type.shape == (*shape[:-1], 1) else None


def _has_a_bin_for_each(op: Op) -> bool:
    return op.arg("min") == 0 and op.arg("bins") - op.arg("max") in (0, 1)


def _is_filled(value: Value, number: int, producer: Producer) -> bool:
    op = producer(source_of(value, producer))
    return op is not None and filled_with(op) == number
