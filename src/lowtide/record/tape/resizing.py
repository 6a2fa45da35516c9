"""Derives a tape's program at other sizes, from the outcomes that its calls have there."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lowtide.ir import Op, Program, TensorType, Value
from lowtide.ir.program import map_values
from lowtide.record.tape.calls import OffTape
from lowtide.record.tape.outcomes import GLUE, Outcome
from lowtide.record.tape.tape import Tape


class Resizer:
    """Copies a tape's ops, one entry after another, with the attributes and types of `outcomes`.

    The tape gives the flow of data and of gradients. `outcomes` and the slots' `types` may grow.
    """

    def __init__(self, tape: Tape, outcomes: Sequence[Outcome], types: Sequence[Any]) -> None:
        self.tape, self._outcomes, self._types = tape, outcomes, types
        self.new: dict[Value, Value] = {}
        self.ops: list[Op] = []
        self.inputs: list[tuple[Value, int]] = []
        """The new inputs, each with its slot."""
        self._done = 0

    def catch_up(self) -> None:
        new, done = self.new, self._done
        for entry, outcome in zip(self.tape.entries[done:], self._outcomes[done:]):
            for value, slot in entry.inputs:
                new[value] = value.retyped(self._types[slot])
                self.inputs.append((new[value], slot))
            models = iter(outcome.ops)
            for op in entry.ops:
                self.ops.append(
                    self._glue(op) if op.operator in GLUE else self._op(op, next(models))
                )
        self._done = len(self._outcomes)

    def program(self) -> Program:
        self.catch_up()
        old, new = self.tape.trace.program, self.new.__getitem__
        writes = {new(target): new(value) for target, value in old.writes.items()}
        return Program(map_values(new, old.inputs), self.ops, map_values(new, old.outputs), writes)

    def _glue(self, op: Op) -> Op:
        new = self.new
        args = {slot: new[value] for slot, value in op.args.items()}
        (old,) = op.defined
        new[old] = old.retyped(new[op.operands[0]].type)
        return Op(op.operator, args, (new[old],), op.origin, op.scope)

    def _op(self, op: Op, model: Op) -> Op:
        new = self.new
        types: list[TensorType] = [value.type for value in model.operands]
        operands = [new[value] for value in op.operands]
        if [value.type for value in operands] != types:
            raise OffTape
        defined = [old.retyped(value.type) for old, value in zip(op.defined, model.defined)]
        new.update(zip(op.defined, defined))
        return model.applied(operands, defined, op)
