"""Interleaves pieces, so that each one's backward follows its forward where dependencies allow."""

from __future__ import annotations

from lowtide.ir import Op, Program, Value
from lowtide.ir.loops import EXITS


def interleave(program: Program, boundary: int) -> Program:
    """Delay each piece's forward until the backward, which begins at `boundary`, first needs it.

    The backward keeps its order. Ops of a started piece, or of no piece, run as soon as they can.
    """
    waiting = program.ops[:boundary]
    looped = {op.args["loop"] for op in waiting if op.operator in EXITS}
    if all(op.scope.piece in looped for op in waiting if op.scope.piece):
        return program
    unmade = {value: op for op in waiting for value in op.defined}
    opened = {0}
    ops: list[Op] = []

    def make(values: list[Value]) -> None:
        called: set[Op] = set()
        while values:
            if (op := unmade.get(values.pop())) and op not in called:
                called.add(op)
                opened.add(op.scope.piece)
                values += op.operands
        left = []
        for op in waiting:
            if op in called or (op.scope.piece in opened and unmade.keys().isdisjoint(op.operands)):
                ops.append(op)
                for value in op.defined:
                    del unmade[value]
            else:
                left.append(op)
        waiting[:] = left

    make([])
    for op in program.ops[boundary:]:
        if op.operator.effect and waiting:  # Side effects keep the program's order.
            make(list(unmade))
        elif not unmade.keys().isdisjoint(op.operands):
            make(list(op.operands))
        ops.append(op)
    make(list(unmade))
    return program.with_ops(ops)
