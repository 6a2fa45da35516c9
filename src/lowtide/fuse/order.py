"""Moves fusible ops next to the ops that feed them, so that they can share a region."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container

from lowtide.ir import Op, Program, Value, values_in
from lowtide.ir.ssa import in_dependency_order


def hoist(program: Program, fusible: Container[Op]) -> Program:
    """Run a fusible op right after its last operand is made, if it is that operand's only reader.

    Autograd's order puts a layer's products between such ops, as in the backward of a gated unit.
    The result is no larger than the operand that it frees, so no memory is lost.
    """
    roots, producers = program.storage_roots(), program.producers()
    kernels = [op for op in program.ops if not op.operator.view_of]
    readers = Counter(roots[value] for op in kernels for value in op.operands)
    readers.update(roots[value] for value in values_in(program.outputs))
    place, last_effect = {op: at for at, op in enumerate(program.ops)}, -1

    def made_at(value: Value) -> int:
        return place[producers[value]] if value in producers else -1

    for op in kernels:
        if op.operator.effect:
            last_effect = place[op]
        elif op.operands and not op.operator.writes and op in fusible:
            last = max(map(roots.__getitem__, op.operands), key=made_at)
            is_freed = readers[last] == 1 and last.type.nbytes >= op.defined[0].type.nbytes
            source = producers[last] if is_freed and made_at(last) > last_effect else None
            if source and source.scope == op.scope and source in fusible:
                place[op] = place[source]
    return program.with_ops(in_dependency_order(sorted(program.ops, key=place.__getitem__)))
