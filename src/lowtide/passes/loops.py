"""Closes open loops: gathers each body's ops into a `loop` op. See `ir.loops`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from lowtide.errors import IRError
from lowtide.ir import Builder, Op, Program, Value, loops
from lowtide.ir.loops import ENTRIES, EXITS, Loop
from lowtide.ir.ssa import NEVER_AGAIN, in_dependency_order


def close_loops(program: Program, forward: Collection[Value]) -> Program:
    """Close all loops. `forward` holds the values of the forward pass.

    A loop's forward and backward become one loop if the backward needs no loop's result. Otherwise
    the backward gets its own, which recomputes what it needs of each round's forward.
    """
    if not any(op.operator in EXITS for op in program.ops):
        return program
    return program.with_ops(_Level(program.ops, forward).closed()).pruned()


class _Level:
    """Closes the outermost loops among some ops."""

    def __init__(self, ops: Sequence[Op], forward: Collection[Value]) -> None:
        self._forward = forward
        self._position = {op: at for at, op in enumerate(ops)}
        self._producers = {value: op for op in ops for value in op.defined}
        self._open: dict[Value, frozenset[int]] = {}
        """The loops in whose rounds each value varies, if there are any."""
        self._late: set[Value] = set()
        """The values that wait for the end of a loop, or for the host."""
        self._outer: list[Op] = []
        self._exits: dict[int, tuple[list[Op], list[Op]]] = defaultdict(lambda: ([], []))
        """Each loop's exits in the forward, and in the backward."""
        for op in ops:
            self._place(op)

    def _place(self, op: Op) -> None:
        around: frozenset[int] = frozenset()
        for value in op.operands:
            if (own := self._open.get(value)) and own is not around:
                around = own if own >= around else own | around
        if op.operator in ENTRIES:
            around |= {op.args["loop"]}
        elif op.operator in EXITS:
            around -= {op.args["loop"]}
        if around:
            self._open.update(dict.fromkeys(op.defined, around))
            return
        self._outer.append(op)
        if is_exit := op.operator in EXITS:
            self._exits[op.args["loop"]][op.defined[0] not in self._forward].append(op)
        if is_exit or op.operator.effect or not self._late.isdisjoint(op.operands):
            self._late.update(op.defined)

    def closed(self) -> list[Op]:
        try:
            return self._with_a_loop_for_each(self._fewest_groups())
        except IRError:  # Two loops each need a result of the other's.
            return self._with_a_loop_for_each(self._groups_by_depth())

    def _with_a_loop_for_each(self, groups: Iterable[list[Op]]) -> list[Op]:
        closing: dict[Op, Op] = {}
        for exits in filter(None, groups):
            closing |= dict.fromkeys(exits, self._loop(exits))
        return in_dependency_order([closing.get(op, op) for op in self._outer])

    def _fewest_groups(self) -> Iterator[list[Op]]:
        for forward, backward in self._exits.values():
            waits_for = self._late.intersection(self._cone(backward)[1].values())
            can_merge = waits_for.issubset(self._cone(forward)[1].values())
            yield from [forward + backward] if can_merge else [forward, backward]

    def _groups_by_depth(self) -> Iterable[list[Op]]:
        """A loop's exits, apart by how many loops must have ended before each. None can then wait
        for itself, but each group computes again what it shares with another."""
        depths: dict[Value, int] = {}
        groups: dict[tuple[int, bool, int], list[Op]] = defaultdict(list)
        exits = {op for both in self._exits.values() for exits in both for op in exits}
        for op in self._position:
            depth = max((depths.get(value, 0) for value in op.operands), default=0)
            if op in exits:
                groups[op.args["loop"], op.defined[0] in self._forward, depth].append(op)
            depths.update(dict.fromkeys(op.defined, depth + (op in exits)))
        return groups.values()

    def _cone(self, exits: Sequence[Op]) -> tuple[list[Op], dict[Value, Value]]:
        """The ops of the body behind `exits`, and for each value that enters it, its source."""
        pending = [op.operands[0] for op in exits]
        ops: set[Op] = set()
        sources: dict[Value, Value] = {}
        while pending:
            op = self._producers.get(value := pending.pop())
            if op and op.operator in ENTRIES and op.args["loop"] == exits[0].args["loop"]:
                sources[value] = op.operands[0]
            elif not op or (value not in self._open and (op.operands or op.operator.effect)):
                sources[value] = value
            elif op not in ops:  # Constants come along, so that none is held for the whole loop.
                ops.add(op)
                pending += op.operands
        return sorted(ops, key=self._position.__getitem__), sources

    def _loop(self, exits: Sequence[Op]) -> Op:
        ops, sources = self._cone(exits)
        builder = Builder(ops)
        outputs = [op.operands[0] for op in exits]
        outputs = [builder.call("aten.alias", v) if v in sources else v for v in outputs]
        body = Program(tuple(sources), builder.ops, tuple(outputs))
        entries = (value in self._open and self._producers[value] for value in sources)
        args = Loop(
            operands=tuple(sources.values()),
            axes=tuple(entry.args.get("dim") if entry else None for entry in entries),
            totals=(),
            joins=tuple(op.args.get("dim") for op in exits),
            count=exits[0].args["count"],
            body=close_loops(body, self._forward),
        )
        results = tuple(op.defined[0] for op in exits)
        token, scope = Value(loops.TOKEN), exits[0].scope
        if results[-1] not in self._forward:
            scope = scope._replace(region=NEVER_AGAIN)
        return Op(loops.loop, args._asdict(), (results, token), exits[0].origin, scope)
