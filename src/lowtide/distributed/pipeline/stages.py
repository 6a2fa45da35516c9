"""Finds where a forward can be cut, and cuts it into stages."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lowtide.autodiff.reverse import reached_from
from lowtide.cost.estimate import multiplications
from lowtide.distributed.pipeline.bodies import Body
from lowtide.ir import Op, Value, defined_at, operator

_CHEAP_MULTIPLICATIONS = 16
"""Most multiplications per element for an op to float. Positions take 1, spectrograms hundreds."""


class Needs(NamedTuple):
    """The backbone values and weights that an op reads, directly or through floating ops."""

    values: frozenset[Value] = frozenset()
    data: frozenset[Value] = frozenset()
    """Those of `values` whose contents matter."""
    weights: frozenset[Value] = frozenset()
    """Parameters, and buffers that the step changes."""


class Edge(NamedTuple):
    """The `values` that stage `source` sends to `target`, and those whose `gradients` come back."""

    source: int
    target: int
    values: list[Value]
    gradients: list[Value]


class Stage(NamedTuple):
    """One stage's ops, its edges to other stages, and the step's results that it computes."""

    ops: list[Op]
    imports: list[Edge]
    exports: list[Edge]
    hollow: list[Value]
    """Values of earlier stages that are not sent, as only their types and gradients matter."""
    results: dict[int, Value]
    """By position among the body's outputs and then its write-backs."""
    loss: Value | None


class Backbone:
    """The sequence of ops that is cut into stages. Each of them runs on exactly one stage.

    All other ops float: every stage that needs one runs it. They are views, casts of weights, and
    cheap ops that depend only on the arguments.
    """

    def __init__(self, body: Body) -> None:
        self.body, program = body, body.program
        loss = program.outputs[0]
        last = Op(operator("aten.alias"), {"self": loss}, (Value(loss.type),))
        self._ops, self._loss = [*program.ops, last], last.defined[0]
        self._needs = {v: Needs(weights=frozenset([v])) for v in (*body.weights, *program.writes)}
        self._floating: dict[Value, Op] = {}
        self.ops: list[Op] = []
        self.needs: list[Needs] = []
        for op in self._ops:
            needs = self._needs_of(op.operands, op.data_operands)
            if op is not last and _floats(op, needs):
                self._floating.update(dict.fromkeys(op.defined, op))
                self._needs.update(dict.fromkeys(op.defined, needs))
            else:
                self.ops.append(op)
                self.needs.append(needs)
                self._needs.update({v: Needs(frozenset([v]), frozenset([v])) for v in op.defined})
        self.position = defined_at(self.ops)
        self.active = reached_from(self._ops, body.trained)
        numbers = [{body.weights[v] for v in n.weights if v in body.weights} for n in self.needs]
        self.readers = [at for at, number in enumerate(numbers) if number]
        """The positions of the ops that read parameters. `reads` has those parameters' numbers."""
        self.reads = [sorted(numbers[at]) for at in self.readers]
        self.widths = self._widths()
        """The bytes that cross a cut before each position. Infinite where no cut is allowed."""

    def _needs_of(self, operands: Sequence[Value], read: Sequence[Value]) -> Needs:
        every = [self._needs[value] for value in operands if value in self._needs]
        return Needs(
            frozenset().union(*(needs.values for needs in every)),
            frozenset().union(*(self._needs[v].data for v in read if v in self._needs)),
            frozenset().union(*(needs.weights for needs in every)),
        )

    def _widths(self) -> np.ndarray:
        last_read = {value: at for at, needs in enumerate(self.needs) for value in needs.data}
        change = np.zeros(len(self.ops) + 1)
        for value, at in last_read.items():
            change[self.position[value] + 1] += value.type.nbytes
            change[at + 1] -= value.type.nbytes
        widths = np.cumsum(change)
        # A micro-batch reads the previous one's update of a buffer, so its uses share a stage.
        users = defaultdict(list)
        for at, needs in enumerate(self.needs):
            for value in needs.weights:
                users[value].append(at)
        for buffer, contents in self.body.program.writes.items():
            if span := [*users[buffer], self._home(contents)] if users[buffer] else None:
                widths[min(span) + 1 : max(span) + 1] = np.inf
        return widths

    def _home(self, value: Value) -> int:
        """The position of the backbone op whose stage computes this result."""
        sources = self._needs.get(value, Needs()).values
        return max((self.position[source] for source in sources), default=len(self.ops) - 1)

    def border(self, reader: int) -> int:
        """The position of the narrowest cut between parameter reads `reader - 1` and `reader`."""
        if not 0 < reader < len(self.readers):
            return len(self.ops) - 1 if reader else 0
        first, last = self.readers[reader - 1] + 1, self.readers[reader]
        return first + int(np.argmin(self.widths[first : last + 1]))

    def cut(self, borders: Sequence[int]) -> list[Stage]:
        program, spans = self.body.program, list(pairwise([0, *borders, len(self.ops)]))
        stage_at = [number for number, span in enumerate(spans) for _ in range(*span)]
        results: list[dict[int, Value]] = [{} for _ in spans]
        for i, value in enumerate([self._loss, *program.outputs[1:], *program.writes.values()]):
            results[stage_at[self._home(value)]][i] = value
        order = {op: at for at, op in enumerate(self._ops)}
        exports: list[list[Edge]] = [[] for _ in spans]
        stages = []
        for number, (start, end) in reversed(list(enumerate(spans))):
            own, loss = results[number], self._loss if end == len(self.ops) > start else None
            ops = sorted(
                self._with_floating(self.ops[start:end], own.values()), key=order.__getitem__
            )
            needs = [*self.needs[start:end], self._needs_of([*own.values()], [*own.values()])]
            data = frozenset().union(*(need.data for need in needs))
            earlier = {v for need in needs for v in need.values if self.position[v] < start}
            targets = [value for edge in exports[number] for value in edge.gradients]
            reached = self._reached(ops, [loss] if loss else targets)
            imports = []
            for source in sorted({stage_at[self.position[value]] for value in earlier}):
                made = [
                    v for op in self.ops[slice(*spans[source])] for v in op.defined if v in earlier
                ]
                sent, wanted = [v for v in made if v in data], [v for v in made if v in reached]
                imports.append(edge := Edge(source, number, sent, wanted))
                exports[source].insert(0, edge)
            hollow = sorted(earlier - data, key=self.position.__getitem__)
            stages.append(Stage(ops, imports, exports[number], hollow, own, loss))
        return stages[::-1]

    def _with_floating(self, ops: Sequence[Op], results: Iterable[Value]) -> set[Op]:
        found, pending = set(ops), [*results, *(value for op in ops for value in op.operands)]
        while pending:
            if (op := self._floating.get(pending.pop())) and op not in found:
                found.add(op)
                pending += op.operands
        return found

    def _reached(self, ops: Sequence[Op], targets: Sequence[Value]) -> set[Value]:
        reached = self.active.intersection(targets)
        for op in reversed(ops):
            if not reached.isdisjoint(op.defined):
                reached.update(self.active.intersection(op.gradient_operands))
        return reached


def _floats(op: Op, needs: Needs) -> bool:
    if op.operator.view_of:
        return True
    if needs.values or op.operator.mark:
        return False
    if needs.weights:
        return op.operator is operator("aten._to_copy")
    return multiplications(op) <= _CHEAP_MULTIPLICATIONS * sum(v.type.numel for v in op.defined)
