"""Lays each loop's body out among the other ops, between a begin and an end, for the planner."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lowtide.ir import Builder, Op, Program, TensorType, Value, loops, substitute
from lowtide.ir.loops import Loop
from lowtide.ir.operators import Work
from lowtide.ir.registry import primitive
from lowtide.split.adders import sink, sink_copy


@primitive(result_types=lambda types, **_: (types,), work=Work.NONE, leaves_unset=True)
def begin_loop(types: Sequence[TensorType], sums: Sequence[bool], count: int, loop: int) -> Any:
    """Allocates a loop's results. The ops up to its end run `count` times."""
    return [kind.zeros() if is_sum else kind.empty() for kind, is_sum in zip(types, sums)]


@primitive(result_types=lambda results, **_: (tuple(v.type for v in results),), work=Work.NONE)
def end_loop(results: Sequence[Tensor], tokens: Sequence[Tensor]) -> Any:
    """Gives the `results` that `begin_loop` allocated, in the same memory."""
    return results


def laid_out(program: Program) -> Program:
    if not any(op.operator is loops.loop for op in program.ops):
        return program
    layout = _Layout(program)
    layout.extend(program.ops)
    return program.with_ops(layout.builder.ops)


class _Layout:
    def __init__(self, program: Program) -> None:
        self.builder, self._numbers = Builder(), itertools.count()
        self._taken = set(program.values())

    def extend(self, ops: Sequence[Op]) -> None:
        for op in ops:
            if op.operator is loops.loop:
                self._loop(op)
            else:
                self.builder.ops.append(op)

    def _loop(self, op: Op) -> None:
        builder, number = self.builder, next(self._numbers)
        operands, axes, totals, joins, count, body = Loop(**op.args)
        builder.follow(op)
        types, sums = [value.type for value in op.defined], [axis is None for axis in joins]
        results = builder.call(begin_loop, types, [*sums, False], count, number)

        def in_round(value: Value, axis: int | None) -> Value:
            return value if axis is None else builder.call(loops.part, value, axis, count, number)

        ops, outputs = self._applied(body, [*map(in_round, operands, axes), *totals])
        self.extend(ops)
        builder.follow(op)
        tokens = [
            builder.call(sink if axis is None else sink_copy, in_round(result, axis), output)
            for result, axis, output in zip(results, joins, outputs)
        ]
        args = {"results": results, "tokens": (*tokens, *outputs[len(joins) :])}
        builder.define(end_loop, args, (tuple(op.defined),))

    def _applied(self, body: Program, operands: Sequence[Value]) -> tuple[list[Op], Any]:
        """The body's ops on `operands`. A value that another body has too is defined anew."""
        renamed = {old: new for old, new in zip(body.inputs, operands) if old is not new}
        ops = []
        for op in body.ops:
            op = op.reading(renamed)
            if not self._taken.isdisjoint(op.defined):
                renamed.update((value, Value(value.type)) for value in op.defined)
                op = op.replace(op.operator, op.args, substitute(op.results, renamed))
            self._taken.update(op.defined)
            ops.append(op)
        return ops, substitute(body.outputs, renamed)
