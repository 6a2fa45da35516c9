"""Builds a program one op at a time."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from lowtide.ir import primitives
from lowtide.ir.infer import infer, new_values
from lowtide.ir.operators import Arguments, Operator
from lowtide.ir.program import Program
from lowtide.ir.registry import operator
from lowtide.ir.ssa import (
    NOWHERE,
    TOP_LEVEL,
    Op,
    Value,
    map_values,
    signature,
    substitute,
    values_in,
)
from lowtide.ir.types import TensorType


class Builder:
    """Appends ops to a list, inferring their result types and setting their origin and scope."""

    def __init__(self, ops: Sequence[Op] = ()) -> None:
        self.ops = list(ops)
        self.origin, self.scope = NOWHERE, TOP_LEVEL

    def follow(self, op: Op) -> None:
        """Give the ops that come next the origin and the scope of `op`."""
        self.origin, self.scope = op.origin, op.scope

    def append(self, target: Operator, args: Arguments) -> Op:
        inferred = infer(target, args, signature(target, args))
        return self.define(target, args, new_values(inferred.types), inferred.signature)

    def define(
        self, target: Operator, args: Arguments, results: Any, known_signature: Hashable = None
    ) -> Op:
        """Append an op with the given results, and work out which of them are differentiable."""
        op = Op(target, args, results, self.origin, self.scope, known_signature)
        if any(value.differentiable for value in op.gradient_operands):
            for value in op.defined:
                value.differentiable = value.type.is_inexact
        self.ops.append(op)
        return op

    def call(self, target: Any, *ordered: Any, **named: Any) -> Any:
        """Append an op, as in `call("aten.add.Tensor", x, y)`, and give its result or results."""
        found = operator(target)
        args = dict(zip(found.slots, ordered), **named)
        args = {slot: tuple(arg) if type(arg) is list else arg for slot, arg in args.items()}
        results = self.append(found, args).results
        return results[0] if len(results) == 1 else results

    def full(self, type: TensorType, fill: Any) -> Value:
        return self.call("aten.full", type.shape, fill, dtype=type.dtype, device=type.device)

    def blank(self, type: TensorType) -> Value:
        """An uninitialised value, for slots that read only a type."""
        options = {"dtype": type.dtype, "device": type.device}
        return self.call("aten.empty_strided", type.shape, type.strides, **options)

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        return (
            value if value.type.dtype == dtype else self.call("aten._to_copy", value, dtype=dtype)
        )

    def with_strides(self, value: Value, strides: tuple[int, ...]) -> Value:
        """`value` with other strides: a view if no element moves, else a copy."""
        if value.type.strides == strides:
            return value
        if value.type.same_layout(value.type._replace(strides=strides)):
            return self.call(primitives.window, value, value.type.shape, strides, 0)
        return self.call(primitives.restride, value, strides)

    def inline(self, program: Program, operands: Sequence[Any]) -> tuple[Any, ...]:
        """Append a copy of `program` applied to `operands` of its input types; return outputs."""
        renamed = dict(zip(values_in(program.inputs), values_in(operands), strict=True))

        def fresh(value: Value) -> Value:
            renamed[value] = Value(value.type, stop_gradient=value.stop_gradient)
            return renamed[value]

        for op in program.ops:
            args = {slot: map_values(renamed.__getitem__, arg) for slot, arg in op.args.items()}
            new = self.define(op.operator, args, map_values(fresh, op.results), op.signature)
            if op.origin.file:
                new.origin, new.scope = op.origin, op.scope
        return substitute(program.outputs, renamed)
