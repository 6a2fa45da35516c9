"""Follows one axis through a program: the ops that can work in the same pieces."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

from lowtide.ir import Op, Value
from lowtide.split.cuts import Cut, OpCuts, op_cuts

Admits = Callable[[Op, OpCuts], bool]


@dataclass
class Region:
    """No path leads from a member through another op to a member, or from a reduced result."""

    first: int
    last: int
    """The positions of the first and the last member."""
    units: int
    members: dict[Op, OpCuts] = field(default_factory=dict)
    cuts: dict[Value, Cut | None] = field(default_factory=dict)
    """For each result of a member."""
    searched: int = 0
    """How many ops were looked at to find it."""

    def add(self, op: Op, way: OpCuts, at: int) -> None:
        self.members[op] = way
        self.cuts.update(zip(op.defined, way.results))
        self.first, self.last = min(self.first, at), max(self.last, at)

    def read_outside(self, reads: Counter[Value]) -> list[Value]:
        inside = Counter(value for op in self.members for value in op.operands)
        return [value for value in self.cuts if reads[value] > inside[value]]

    def needed_whole(self, span: Sequence[Op], read_outside: Iterable[Value]) -> set[Value]:
        """A view is not joined from pieces: it is taken anew from the whole of what it views."""
        needed = set(read_outside)
        for op in reversed(span):
            if op in self.members and op.operator.view_of and not needed.isdisjoint(op.defined):
                needed.update(op.operands)
        return needed


def find_region(
    ops: list[Op],
    inputs: Collection[Value],
    reads: Counter[Value],
    at: int,
    cut: Cut,
    admits: Admits,
) -> Region | None:
    """The region around that cut of `ops[at]`'s first result. `reads` counts each value's uses."""

    def way_through(op: Op, position: int, cut: Cut) -> OpCuts | None:
        way = op_cuts(op, position, cut)
        if way is None or not admits(op, way):
            return None
        lost = (value for value, each in zip(op.defined, way.results) if not each)
        return way if way.reduction or not any(reads[value] for value in lost) else None

    way = way_through(ops[at], len(ops[at].operands), cut)
    if way is None:
        return None
    region = Region(at, at, cut.units)
    region.add(ops[at], way, at)
    for _ in range(2):  # What joins on one side may have more to add on the other.
        _grow_upstream(ops, inputs, region, way_through)
        _grow_downstream(ops, reads, region, way_through)
    return region


WayThrough = Callable[[Op, int, Cut], OpCuts | None]


def _grow_upstream(
    ops: list[Op], inputs: Collection[Value], region: Region, way_through: WayThrough
) -> None:
    wanted: dict[Value, Cut | None] = {}
    """The values that members depend on. None is for one that is needed whole."""
    in_pieces: set[Value] = set()
    for at in range(region.last, -1, -1):
        if at < region.first and not in_pieces:
            return
        op = ops[at]
        region.searched += 1
        if (way := region.members.get(op)) is None and wanted.keys().isdisjoint(op.defined):
            continue
        demands = [(i, wanted[value]) for i, value in enumerate(op.defined) if value in wanted]
        in_pieces.difference_update(op.defined)
        if not way and (cut := demands[0][1]):
            way = way_through(op, len(op.operands) + demands[0][0], cut)
            if way and all(each and way.results[i] == each for i, each in demands):
                region.add(op, way, at)
            else:
                way = None
        for i, value in enumerate(op.operands):
            cut = way.operands[i] if way else None
            wanted[value] = cut = cut if wanted.get(value, cut) == cut else None
            # No op defines an input, so the search for one would go on to the first op.
            (in_pieces.add if cut and value not in inputs else in_pieces.discard)(value)


def _grow_downstream(
    ops: list[Op], reads: Counter[Value], region: Region, way_through: WayThrough
) -> None:
    late: set[Value] = set()
    """What exists only once all pieces do."""
    unread = sum(reads[value] for value in region.cuts)
    for at in range(region.first, len(ops)):
        op = ops[at]
        region.searched += 1
        inner = [(i, region.cuts[v]) for i, v in enumerate(op.operands) if v in region.cuts]
        unread -= len(inner)
        if op not in region.members:
            is_late = not late.isdisjoint(op.operands)
            way = None if is_late else _way_on(op, inner, way_through)
            if way:
                region.add(op, way, at)
                unread += sum(reads[value] for value in op.defined)
            elif inner or is_late:
                late.update(op.defined)
        if at >= region.last and not unread:
            return


def _way_on(op: Op, inner: list[tuple[int, Cut | None]], way_through: WayThrough) -> OpCuts | None:
    if inner and (cut := inner[0][1]):
        way = way_through(op, inner[0][0], cut)
        if way and all(each and way.operands[i] == each for i, each in inner):
            return way
    return None


def is_closed(ops: list[Op], region: Region) -> bool:
    """Whether every member gets what it needs from the others, piece by piece."""
    late: set[Value] = set()
    for op in ops[region.first : region.last + 1]:
        way = region.members.get(op)
        if way is None:
            if any(value in late or value in region.cuts for value in op.operands):
                late.update(op.defined)
            continue
        for value, cut in zip(op.operands, way.operands):
            if value in late or (value in region.cuts and (not cut or region.cuts[value] != cut)):
                return False
    return True
