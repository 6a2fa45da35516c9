"""Implements `always_recompute`."""

from __future__ import annotations

from collections.abc import Collection

from lowtide.ir import Op, Program, Value
from lowtide.ir.ssa import map_values


def recompute_marked(program: Program, forward: Collection[Value]) -> Program:
    """Make the backward recompute the values that are internal to an `always_recompute` region.

    No pass that merges equal ops may follow, as it would undo this.
    """
    marked = [op for op in program.ops if op.scope.region > 0]
    inner = {v: op for op in marked for v in op.defined if v in forward and not op.operator.effect}
    if not inner:
        return program
    roots = program.storage_roots()

    def is_forward(op: Op) -> bool:
        return bool(op.operator.effect) or op.defined[0] in forward

    leaving = {
        roots[value]
        for op in filter(is_forward, program.ops)
        for value in op.data_operands
        if value in inner and inner[value].scope.region != op.scope.region
    }
    inner = {value: op for value, op in inner.items() if roots[value] not in leaving}
    position = {op: at for at, op in enumerate(marked)}
    again: dict[Value, Value] = {}
    ops: list[Op] = []
    for op in program.ops:
        if not is_forward(op):
            pending, cone = list(op.data_operands), set()
            while pending:
                if (value := pending.pop()) in inner and value not in again:
                    again.update({old: Value(old.type) for old in inner[value].defined})
                    cone.add(inner[value])
                    pending += inner[value].data_operands
            for old in sorted(cone, key=position.__getitem__):
                results = map_values(again.__getitem__, old.results)
                ops.append(old.replace(old.operator, old.reading(again).args, results))
            op = op.reading(again)
        ops.append(op)
    return program.with_ops(ops)
