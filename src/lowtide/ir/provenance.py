"""Tells the numbers in a program that a family can predict from those that it cannot.

While a step is built, a number in an op's attributes is of a subclass of `int` or `float` if its
origin is known: it is the forward's, a product of sizes, or an answer of `assumptions.decided`.
Copying keeps that class and arithmetic loses it. So a number that a pass has worked out in any
other way shows, whatever its value, and the step then has no family.

Exempt are 0, 1 and -1, axes, and the sizes and strides of results, which a family infers again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import wraps
from operator import is_not
from typing import Any, TypeVar

from lowtide.ir.outline import inner_programs
from lowtide.ir.program import Program
from lowtide.ir.ssa import Op, Value

T = TypeVar("T")

AXES = frozenset(["dim", "dims", "axis", "axes", "joins"])
_EXEMPT = AXES | {"size", "shape", "stride", "split_sizes", "N", "count", "loop", "overwritten"}


class _Int(int):
    """An integer whose origin is known."""


class _Float(float):
    """A float whose origin is known."""


_KNOWN, _PLAIN = {int: _Int, float: _Float}, {_Int: int, _Float: float}


def product(*sizes: int) -> int:
    """A product of sizes and constants, as an attribute. A family's fit is exact for those."""
    return _Int(math.prod(sizes))


def with_origins(item: T) -> T:
    """A number, a tuple or a program, with the origin of each number in it taken as known."""
    return _converted(item, _KNOWN)


def without_origins(item: T) -> T:
    """A number, a tuple, an op or a program, with plain numbers again."""
    return _converted(item, _PLAIN)


def _converted(item: Any, classes: dict[type, type]) -> Any:
    """`item` itself if it has no number to convert."""
    kind = type(item)
    if kind in classes:
        return classes[kind](item)
    if kind is tuple:
        return _changed(item, tuple([_converted(member, classes) for member in item])) or item
    if isinstance(item, Program):
        ops = _changed(item.ops, [_converted(op, classes) for op in item.ops])
        return item.with_ops(ops) if ops else item
    if kind is not Op:
        return item
    args = {
        slot: arg if slot in _EXEMPT and classes is _KNOWN else _converted(arg, classes)
        for slot, arg in item.args.items()
    }
    if not _changed(item.args.values(), args.values()):
        return item
    return Op(item.operator, args, item.results, item.origin, item.scope, item.signature)


def _changed(old: Any, new: Any) -> Any:
    return new if any(map(is_not, old, new)) else None


class Audit:
    """Looks for a number without an origin in what each pass gives."""

    def __init__(self) -> None:
        self.finding = ""
        """The first such number, in words."""
        self._seen: set[Op] = set()

    def of(self, run: Callable[[Program], Program]) -> Callable[[Program], Program]:
        """The pass `run`, audited."""

        @wraps(run)
        def audited(program: Program) -> Program:
            program = run(program)
            if not self.finding and (found := next(self._unknown(program), None)):
                self.finding = f"the pass {run.__name__} computes {found}"
            return program

        return audited

    def _unknown(self, program: Program) -> Iterator[str]:
        for op in [op for op in program.ops if op not in self._seen]:
            self._seen.add(op)
            for slot, number in scalars_of(op):
                if type(number) in _KNOWN:
                    yield f"{slot}={number} for {op.operator.name}"
            for inner in inner_programs([op]):
                yield from self._unknown(inner)


def scalars_of(op: Op) -> Iterator[tuple[str, float]]:
    """The numbers in the op's attributes that are not exempt, each with its slot."""
    for slot, arg in op.args.items():
        if type(arg) is not Value and slot not in _EXEMPT:
            for item in arg if type(arg) is tuple else [arg]:
                if isinstance(item, (int, float)) and item not in (0, 1, -1):
                    yield slot, item
