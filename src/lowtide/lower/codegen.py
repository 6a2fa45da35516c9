"""Writes a schedule as Python that frees each value at its last use."""

from __future__ import annotations

import keyword
import math
from collections import defaultdict
from collections.abc import Callable
from itertools import groupby
from typing import Any

import numpy as np

from lowtide.backends.cpu.resident import STRIDE, Gaps
from lowtide.ir import Op, Operator, TensorType, Value, kernels, loops, values_in
from lowtide.ir.in_place import overwriting
from lowtide.ir.operators import RNG
from lowtide.ir.placement import device_of
from lowtide.ir.requests import REQUESTS
from lowtide.lower.calling import binding, gives_its_type
from lowtide.lower.code import Code
from lowtide.lower.loops import begin_loop, end_loop
from lowtide.lower.storage import StepGraph, StorageGraph
from lowtide.planner.schedule import Timeline

NAN_CHECK_BYTES = 4 << 10


def generate(
    storage: StorageGraph,
    graph: StepGraph,
    order: np.ndarray,
    find_nan: bool = False,
    resident: int | None = None,
) -> Code:
    """Generate the code for `order`. `resident` roughly caps the growth of resident memory."""
    life = Timeline(graph, order)
    dying: dict[int, list[Value]] = defaultdict(list)
    program = storage.program
    returned = {storage.roots[v] for v in (*values_in(program.outputs), *program.writes.values())}
    for buffer, step in zip(life.buffer.tolist(), life.last_read.tolist()):
        if (value := graph.buffers[buffer]) and value not in returned:
            dying[step].append(value)
    writer, gaps, unwatched = _Writer(storage, find_nan), Gaps(resident or 0), 0
    if resident and graph.size.sum() > STRIDE:
        writer.call(gaps.begin)
    for step, (node, in_place) in enumerate(zip(order.tolist(), life.in_place.tolist())):
        op = storage.nodes[node]
        if resident and not in_place:
            new = int(graph.workspace[node]) + sum(value.type.nbytes for value in op.defined)
            if (unwatched := unwatched + new) > STRIDE:
                writer.call(gaps.watch, max(int(life.memory[step]) - new, 0), new)
                unwatched = 0
        writer.run(op, graph.overwritten.get(op) if in_place else None, dying[step])
    return writer.finish()


def _only_restrides(view: Op) -> bool:
    return view.operator.restrides and not view.operands[0].type.is_sparse


class _Writer:
    def __init__(self, storage: StorageGraph, find_nan: bool) -> None:
        self._storage, self._find_nan = storage, find_nan
        self._unset: set[Value] = set()
        """The storages that may be partly uninitialised, which the NaN check skips."""
        program = storage.program
        self._names = {value: f"v{i}" for i, value in enumerate(program.values())}
        self._used = {value for op in program.ops for value in op.data_operands} | storage.kept
        self._at_hand = set(inputs := values_in(program.inputs))
        self._views: dict[Value, list[Value]] = defaultdict(list)
        """For each storage, its views that are currently bound to a variable."""
        self._constants: dict[Any, str] = {}
        self._lines = ["def step(inputs):", f"    [{self._list(inputs)}] = inputs"]
        self._ops: list[Op | None] = [None, None]
        """The op behind each line."""
        self._before_loops: list[set[Value]] = []
        """For each loop that has begun and not ended, what was at hand when it began."""

    def finish(self) -> Code:
        program = self._storage.program
        results = (program.outputs, tuple(program.writes.values()))
        for value in (*values_in(program.outputs), *program.writes.values()):
            self._make_views(value)
        self._line(f"yield None, {self._term(results)}", None)
        helpers = (
            kernels.copy_as,
            kernels.draw,
            kernels.laid_out,
            kernels.stand_in,
            kernels.refuse_nan,
        )
        namespace: dict[str, Any] = {helper.__name__: helper for helper in helpers} | REQUESTS
        for item, name in self._constants.items():
            namespace[name] = item.kernel if isinstance(item, Operator) else item[-1]
        return Code("\n".join(self._lines) + "\n", namespace, self._ops, self._storage.device)

    def run(self, op: Op, overwritten: str | None, dying: list[Value]) -> None:
        if op.operator is end_loop:
            self._end_loop(op)
        for value in op.data_operands:
            self._make_views(value)
        if op.request:
            request = f"yield {op.request!r}, {self._term(op.args['operands'])}"
            self._line(f"{self._target(op.results[0])} = {request}" if op.defined else request, op)
        elif overwritten:
            self._kernel(overwriting(op, overwritten), op.args[overwritten])
        else:
            self._kernel(op, None)
        if self._find_nan:
            self._look_for_nan(op)
        self._at_hand.update(op.defined)
        freed = [value for root in dying for value in (root, *self._views.pop(root, ()))]
        if freed:
            self._at_hand.difference_update(freed)
            self._line(f"del {self._list(freed)}", op)
        if op.operator is begin_loop:
            self._line(f"for i{op.args['loop']} in range({op.args['count']}):", op)
            self._before_loops.append(set(self._at_hand))

    def _end_loop(self, op: Op) -> None:
        """Leave the loop, and drop the views made in it, which are of its last round."""
        made = self._at_hand - self._before_loops.pop()
        stale = {value for value in made if value in self._storage.views}
        self._at_hand -= stale
        for root in {self._storage.roots[value] for value in stale}:
            self._views[root] = [view for view in self._views[root] if view not in stale]
        if stale:
            self._line(f"del {', '.join(sorted(map(self._names.__getitem__, stale)))}", op)

    def call(self, function: Callable[..., None], *numbers: int) -> None:
        name = function.__qualname__.replace(".", "_")
        self._line(f"{self._constant(function, name)}{numbers}", None)

    def _look_for_nan(self, op: Op) -> None:
        written = values_in(op.args[slot] for slot in op.operator.written_slots(op.args))
        kept = {self._storage.roots[value] for value in written if value in op.data_operands}
        if op.operator.leaves_unset or not self._unset.isdisjoint(kept):
            self._unset.update(op.defined)
        for value in op.defined:
            if value.type.is_inexact and value in self._used and value not in self._unset:
                self._line(f"refuse_nan({self._names[value]})", op)

    def _make_views(self, value: Value) -> None:
        """Emit the views behind `value`. A chain that keeps the offset becomes one `as_strided`."""
        chain = self._storage.view_chain(value, self._at_hand)
        for is_one_call, run in groupby(chain, _only_restrides):
            views = list(run)
            if is_one_call:
                base, kind = views[0].operands[0], views[-1].defined[0].type
                change = f".as_strided({kind.shape}, {kind.strides})" * (kind != base.type)
                calls = {views[-1]: self._names[base] + change}
            else:
                calls = {view: self._call(view, {}) for view in views}
            for view, call in calls.items():
                self._line(f"{self._target(view.results[0])} = {call}", view)
                self._at_hand.update(view.defined)
                self._views[self._storage.roots[value]] += view.defined

    def _kernel(self, op: Op, reused: Value | None) -> None:
        operator = op.operator
        unread, written = operator.shape_slots(op.args), operator.written_slots(op.args)
        new = op.results[: sum(slot is None for slot in operator.returned_slots)]
        spelled = {slot: f"stand_in({self._constant(op.args[slot].type)})" for slot in unread}
        resized = []
        for slot, result in zip(written, op.results[len(new) :]):
            for old, value in zip(values_in([op.args[slot]]), values_in([result])):
                if value.type != old.type:
                    resized.append(value)
                if slot in unread:
                    source = f"{self._constant(old.type)}.empty()"
                elif old is reused:
                    source = self._names[old]
                else:
                    source = f"copy_as({self._names[old]}, {self._constant(old.type)})"
                self._line(f"{self._names[value]} = {source}", op)
            spelled[slot] = self._term(result)

        call, unchecked = self._call(op, spelled), values_in(new)
        fresh = iter(new)
        targets = ["_" if slot else self._target(next(fresh)) for slot in operator.returned_slots]
        target = targets[0] if len(targets) == 1 else f"({', '.join(targets)})" if targets else "_"
        if RNG in op.args:
            target += f", {self._target(op.results[-1])}"
        elif len(targets) == 1 and unchecked == list(new):
            is_open = unchecked and not gives_its_type(op)
            call, unchecked = self._checked(call, unchecked[0]) if is_open else call, []
        self._line(call if target == "_" else f"{target} = {call}", op)
        if target != "_" and "_" in target:
            self._line("del _", op)
        reserve = None if operator.reserve is None else op.results[operator.reserve]
        for value in (*unchecked, *resized):
            if value in self._used and value is not reserve:
                self._line(f"{self._names[value]} = {self._checked(self._names[value], value)}", op)

    def _checked(self, expression: str, value: Value) -> str:
        return f"laid_out({expression}, {self._constant(value.type)})"

    def _call(self, op: Op, spelled: dict[str, str]) -> str:
        if op.operator is loops.part:
            whole, dim, _, loop = map(op.arg, loops.part.slots)
            length = op.defined[0].type.shape[dim]
            return f"{self._names[whole]}.narrow({dim}, i{loop} * {length}, {length})"
        terms = {slot: spelled.get(slot) or self._term(arg) for slot, arg in op.args.items()}
        ordered, named = op.operator.split(terms)
        kernel = op.operator.name.replace(".", "_")
        if function := binding(op):
            kernel = self._constant(function, function.__name__)
        else:
            self._constants.setdefault(op.operator, kernel)
        if RNG in named:
            operator = self._constant(op.operator, f"{kernel}_operator")
            kernel, ordered = (
                "draw",
                [operator, self._constant(device_of(op)), named.pop(RNG), *ordered],
            )
        pairs = [
            f"**{{{k!r}: {v}}}" if keyword.iskeyword(k) else f"{k}={v}" for k, v in named.items()
        ]
        return f"{kernel}({', '.join([*ordered, *pairs])})"

    def _term(self, item: Any) -> str:
        kind = type(item)
        if kind is Value:
            return self._names[item]
        if kind is tuple:
            members = ", ".join([self._term(each) for each in item])
            return f"({members},)" if len(item) == 1 else f"({members})"
        if item is None or kind in (int, bool, str) or (kind is float and math.isfinite(item)):
            return repr(item)
        return self._constant(item)

    def _target(self, result: Any) -> str:
        if type(result) is tuple:
            return f"[{', '.join(map(self._target, result))}]"
        return self._names[result] if type(result) is Value else "_"

    def _list(self, values: list[Value]) -> str:
        return ", ".join([self._names[value] for value in values])

    def _constant(self, item: Any, name: str = "") -> str:
        key = (repr(item) if isinstance(item, float | complex) else "", item)
        if key not in self._constants:
            stem = "T" if type(item) is TensorType else type(item).__name__
            self._constants[key] = name or f"{stem}{len(self._constants)}"
        return self._constants[key]

    def _line(self, text: str, op: Op | None) -> None:
        self._lines.append("    " * (1 + len(self._before_loops)) + text)
        self._ops.append(op)
