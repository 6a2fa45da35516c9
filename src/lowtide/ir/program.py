"""`Program`, and the queries that passes make of one."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from lowtide.errors import IRError
from lowtide.ir.printer import to_text
from lowtide.ir.ssa import Block, Op, Value, substitute, values_in


@dataclass(eq=False)
class Program(Block):
    """A function in SSA form. Programs may share values and ops, so passes mutate neither."""

    state: dict[Value, Any] = field(default_factory=dict)
    """The tensors and generators bound to inputs that are not arguments. Not printed."""

    def with_ops(self, ops: list[Op], replacements: Mapping[Value, Value] | None = None) -> Program:
        """A copy with other ops, and with `replacements` applied to outputs and write-backs."""
        replacements = replacements or {}
        writes = {target: replacements.get(new, new) for target, new in self.writes.items()}
        return replace(self, ops=ops, outputs=substitute(self.outputs, replacements), writes=writes)

    def pruned(self) -> Program:
        """A copy without the ops that no output, write-back or effect needs."""
        needed, kept = {*values_in(self.outputs), *self.writes.values()}, []
        for op in reversed(self.ops):
            if op.operator.effect or not needed.isdisjoint(op.defined):
                needed.update(op.operands)
                kept.append(op)
        return self.with_ops(kept[::-1])

    def cone(self, values: Iterable[Value]) -> Program:
        """The subprogram that computes `values`, with only the inputs that it needs."""
        cone = Program((), [op for op in self.ops if not op.operator.effect], (*values,)).pruned()
        used = {*cone.outputs, *(value for op in cone.ops for value in op.operands)}
        return replace(cone, inputs=tuple(value for value in self.inputs if value in used))

    def input(self, name: str) -> Value:
        """The input that stands for the argument, parameter or buffer called `name`."""
        inputs = values_in(self.inputs)
        for value in inputs:
            if value.name == name:
                return value
        raise IRError(f"no input is called {name!r}; choose from {[v.name for v in inputs]}")

    def producers(self) -> dict[Value, Op]:
        return {value: op for op in self.ops for value in op.defined}

    def use_counts(self) -> Counter[Value]:
        """How often each value is read: as an operand, an output or a write-back."""
        operands = (value for op in self.ops for value in op.operands)
        return Counter([*values_in(self.outputs), *self.writes.values(), *operands])

    def storage_roots(self) -> dict[Value, Value]:
        """For each value, the one that owns its storage."""
        roots = {value: value for value in values_in(self.inputs)}
        for op in self.ops:
            viewed = op.operator.view_of
            for value in op.defined:
                roots[value] = roots[op.args[viewed]] if viewed else value
        return roots

    def readers(self) -> defaultdict[Value, list[Op]]:
        """For each value that owns a storage, the kernels that read it or a view of it."""
        roots, readers = self.storage_roots(), defaultdict[Value, list[Op]](list)
        for op in self.ops:
            for value in () if op.operator.view_of else op.data_operands:
                readers[roots[value]].append(op)
        return readers

    def structure(self) -> Hashable:
        """A key of the operators alone, which stays equal when only sizes and scalars change."""
        return tuple([op.operator for op in self.ops])

    def __str__(self) -> str:
        return to_text(self)
