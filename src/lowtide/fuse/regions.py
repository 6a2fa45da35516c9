"""Chooses the values that are never written to memory, and fuses their ops into regions.

A region is a root op plus the ops behind all the unwritten values that it needs. It has one result
and runs where its root did, so it cannot form a cycle. A value that several regions read is
computed in each, which lets the backward recompute activations inside the kernels that use them.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from lowtide.cost.estimate import likely
from lowtide.fuse.dialect import Dialect
from lowtide.fuse.kernels import region_key
from lowtide.fuse.members import Member, is_inner_view, members_of
from lowtide.fuse.order import hoist
from lowtide.ir import Op, Program, Value, primitives, values_in
from lowtide.split.axes import is_reshape
from lowtide.target import Target

_MOST_OPS = 48
_MOST_REPEATED_OPS = 16
_BROADCAST = 8
"""A value counts as broadcast if a reader has an operand this many times larger."""


class _Cone(NamedTuple):
    """The stored values and the number of ops that recomputing a value takes."""

    sources: frozenset[Value]
    ops: int
    is_slow: bool = False


def fuse(program: Program, least_gain: float, target: Target, dialect: Dialect) -> Program:
    """Fuse each set of equal regions that saves over `least_gain` of the program's time."""
    members = members_of(program.ops, target.device, dialect)
    return _Fusion(hoist(program, members), members, target).run(least_gain)


class _Fusion:
    def __init__(self, program: Program, members: dict[Op, Member], target: Target) -> None:
        self._rates = target.rates
        self._program, self._roots = program, program.storage_roots()
        self._producers = program.producers()
        self._position = {op: at for at, op in enumerate(program.ops)}
        self._kernels = [op for op in program.ops if not op.operator.view_of]
        self._members = {op: members[op] for op in self._kernels if op in members}
        self._readers = program.readers()
        self._results = {self._roots[value] for value in values_in(program.outputs)}
        self._written = set(self._results)
        self._stretch: dict[Op, int] = {}
        """A number shared by fusible ops that have no unfusible kernel between them."""
        stretch = 0
        for op in self._kernels:
            stretch += op not in self._members
            self._stretch[op] = stretch
            for value in op.data_operands:
                if op not in self._members or not all(map(is_inner_view, self._views(value))):
                    self._written.add(self._roots[value])

    def _views(self, value: Value) -> list[Op]:
        chain = []
        while value is not self._roots[value]:
            chain.append(op := self._producers[value])
            value = op.args[op.operator.view_of or ""]
        return chain[::-1]

    def run(self, least_gain: float) -> Program:
        regions = self._regions(self._repeatable())
        keys = {root: region_key(region) for root, region in regions.items()}
        counts, gains = Counter(keys.values()), dict[Hashable, float]()
        for root, key in keys.items():
            if key not in gains:
                gains[key] = counts[key] * self._gain(regions[root])
        least = least_gain * sum(likely(op).seconds for op in self._kernels)
        return self._replace({root: regions[root] for root in regions if gains[keys[root]] > least})

    def _may_vanish(self, op: Op) -> bool:
        (value,) = op.defined
        if value in self._written or not self._readers[value]:
            return False
        is_spread = any(1 < operand.type.numel < value.type.numel for operand in op.operands)
        return not (is_spread and any(self._members[r].keeps_rows for r in self._readers[value]))

    def _is_broadcast(self, value: Value, times: int = _BROADCAST) -> bool:
        """Whether fusing `value` into its readers would compute each element many times."""
        largest = max(operand.type.numel for op in self._readers[value] for operand in op.operands)
        return largest >= times * value.type.numel

    def _repeatable(self) -> set[Op]:
        """The ops that each reader recomputes: cheap ones that read little more than they write."""
        cones: dict[Value, _Cone] = {}
        for op, member in self._members.items():
            if member.reduces or not self._may_vanish(op):
                continue
            roots = {self._roots[value] for value in op.data_operands}
            parts = [cones.get(root) or _Cone(frozenset([root]), 0) for root in roots]
            sources = frozenset[Value]().union(*(part.sources for part in parts))
            (value,), count = op.defined, 1 + sum(part.ops for part in parts)
            is_lean = sum(source.type.nbytes for source in sources) < 1.5 * value.type.nbytes
            is_slow = member.is_slow or any(part.is_slow for part in parts)
            is_spread = sources and self._is_broadcast(value, 2 if is_slow else _BROADCAST)
            if is_lean and count <= _MOST_REPEATED_OPS and not is_spread:
                cones[value] = _Cone(sources, count, is_slow)
        return {self._producers[value] for value in cones}

    def _regions(self, repeatable: set[Op]) -> dict[Op, Program]:
        reduced: set[Value] = set()
        for op, member in self._members.items():
            sources = reduced.intersection(map(self._roots.__getitem__, op.operands))
            if member.reduces or any(v.type.numel == op.defined[0].type.numel for v in sources):
                reduced.update(op.defined)
        homes: dict[Op, set[Op]] = {}
        contents: dict[Op, list[Op]] = defaultdict(list)
        for op in reversed(self._members):
            (value,), own = op.defined, {op}
            if self._may_vanish(op):
                readers = set[Op]().union(*(homes[reader] for reader in self._readers[value]))
                root = next(iter(readers))
                is_near = len(readers) == 1 and self._stretch[root] == self._stretch[op]
                fits = value in reduced or not self._is_broadcast(value)
                if op in repeatable or (is_near and fits and len(contents[root]) < _MOST_OPS):
                    own = readers
            homes[op] = own
            for root in own:
                contents[root].append(op)
        return {root: self._region(ops) for root, ops in contents.items()}

    def _region(self, members: list[Op]) -> Program:
        """The region of `members`, the first of which is its root."""
        made, ops = {op.defined[0] for op in members}, set(members)
        inputs: dict[Value, None] = {}
        for value in (value for op in reversed(members) for value in op.operands):
            if self._roots[value] in made:
                ops.update(self._views(value))
            else:
                inputs[value] = None
        ordered = sorted(ops, key=self._position.__getitem__)
        return Program(tuple(inputs), ordered, members[0].results)

    def _gain(self, region: Program) -> float:
        kernels = [op for op in region.ops if op in self._members]
        apart = sum(self._members[op].passes * likely(op).seconds for op in kernels)
        if len(kernels) == 1 and self._members[kernels[0]].passes == 1:
            return 0.0
        moved = sum(value.type.nbytes for value in (*region.inputs, *region.outputs))
        return apart - moved * self._rates.per_byte

    def _last_readers(self, regions: dict[Op, Program]) -> dict[Value, Op | None]:
        last: dict[Value, Op | None] = dict.fromkeys(self._results)
        for op in reversed(self._kernels):
            if op.operator.effect or any(value in last for value in op.defined):
                for value in regions[op].inputs if op in regions else op.data_operands:
                    last.setdefault(self._roots[value], op)
        return last

    def _overwritten(self, region: Program, last: dict[Value, Op | None]) -> int | None:
        """The position of an input that dies here and can become the result."""
        root = region.ops[-1]
        for op in region.ops:  # Row buffers and non-reshape views need an extra buffer.
            if self._members[op].keeps_rows if op in self._members else not is_reshape(op):
                return None
        storages = [self._roots[value] for value in region.inputs]
        for at, (value, storage) in enumerate(zip(region.inputs, storages)):
            is_ours = storage in self._producers and not self._producers[storage].operator.effect
            is_alike = value.type == root.defined[0].type and value.type.is_dense
            is_all = storage.type.nbytes == value.type.nbytes and storages.count(storage) == 1
            if is_ours and is_alike and is_all and last.get(storage) is root:
                return at
        return None

    def _is_aligned(self, value: Value) -> bool:
        """What comes from the host, or from another library's op, may start anywhere."""
        maker = self._producers.get(self._roots[value])
        if not maker or maker.operator.effect:
            return False
        is_known = maker.operator.name.startswith(("aten.", "lowtide."))
        return is_known and all(map(is_reshape, self._views(value)))

    def _replace(self, regions: dict[Op, Program]) -> Program:
        """Replace each root with a fused op. Other members stay if something still reads them."""
        last, ops = self._last_readers(regions), []
        for op in self._program.ops:
            if region := regions.get(op):
                aligned = tuple(map(self._is_aligned, region.inputs))
                args = (region.inputs, region, self._overwritten(region, last), aligned)
                op = op.replace(primitives.fused, dict(zip(primitives.fused.slots, args)))
            ops.append(op)
        return self._program.with_ops(ops).pruned()


def worth_a_kernel(ops: Iterable[Op], program: Program, least_gain: float) -> list[Op]:
    """Selects the ops that, with their equals, cost enough to be decomposed and fused."""
    ops = list(ops)
    counts = Counter(op.signature for op in ops)
    least = least_gain * sum(likely(op).seconds for op in program.ops)
    return [op for op in ops if counts[op.signature] * likely(op).seconds > least]
