"""Takes the sizes and scalars out of ops, and puts others in."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lowtide import _torch
from lowtide.compiler.families.monomials import NoFit
from lowtide.ir import Op, Operator, Program, TensorType, Value
from lowtide.ir.outline import Outline
from lowtide.ir.provenance import AXES

_LARGEST = 1 << 40


class Numbers(NamedTuple):
    """An op as a skeleton, and the numbers that fill it."""

    skeleton: Any
    """It keeps what most passes branch on: axes, modes, zeros, ones, integers' signs."""
    integers: list[int]
    floats: list[float]

    @staticmethod
    def of(op: Op) -> Numbers:
        integers, floats = list[int](), list[float]()

        def strip(item: Any) -> Any:
            kind = type(item)
            if kind is int and 1 < abs(item) < _LARGEST:
                integers.append(abs(item))
                return _POSITIVE if item > 0 else _NEGATIVE
            if kind is float and math.isfinite(item) and item not in (0, 1):
                floats.append(item)
                return _FLOAT
            if kind is Value:
                return Value, strip(item.type)
            if kind is TensorType:
                skeleton, numbers = _stripped(item)
                integers.extend(numbers)
                return skeleton
            if kind is tuple:
                return tuple, *[strip(member) for member in item]
            return _Fixed(None if kind is Program else item, kind in (float, bool) and repr(item))

        fixed = _fixed_slots(op.operator)
        args = [(k, _Fixed(v, repr(v)) if k in fixed else strip(v)) for k, v in op.args.items()]
        return Numbers((op.operator, tuple(args), strip(op.results)), integers, floats)

    def op(self) -> Op:
        integers, floats = iter(self.integers), iter(self.floats)
        operator, args, results = self.skeleton
        filled = {slot: _fill(arg, integers, floats) for slot, arg in args}
        return Op(operator, filled, _fill(results, integers, floats))


_POSITIVE, _NEGATIVE, _FLOAT = object(), object(), object()


class _Fixed(NamedTuple):
    item: Any
    spelling: object
    """Tells 1 from 1.0 and True, and 0.0 from -0.0."""


class _Type(NamedTuple):
    """The skeleton of a type. None stands for each number."""

    sizes: tuple[int | None, ...]
    """The shape, the strides, and the bytes if it is sparse."""
    rank: int
    rest: tuple[Any, ...]
    layout: tuple[Any, ...]
    """What follows from comparing strides: the order of the axes, and whether they overlap."""


@lru_cache(maxsize=1024)
def _stripped(kind: TensorType) -> tuple[_Type, list[int]]:
    sizes = (*kind.shape, *kind.strides, *([kind.sparse_bytes or 0] if kind.is_sparse else []))
    skeleton = tuple([None if size > 1 else size for size in sizes])
    axes = [axis for axis, size in enumerate(kind.shape) if size > 1]
    layout = (*sorted(axes, key=kind.strides.__getitem__), kind.overlaps)
    numbers = [size for size in sizes if size > 1]
    return _Type(skeleton, len(kind.shape), kind[2:-1], layout), numbers


def _fill(part: Any, integers: Iterator[int], floats: Iterator[float]) -> Any:
    if part is _POSITIVE:
        return next(integers)
    if type(part) is _Fixed:
        return part.item
    if type(part) is _Type:
        sizes = tuple([next(integers) if size is None else size for size in part.sizes])
        rank = part.rank
        return TensorType(sizes[:rank], sizes[rank : 2 * rank], *part.rest, *sizes[2 * rank :])
    if type(part) is not tuple:
        return next(floats) if part is _FLOAT else -next(integers)
    members = [_fill(member, integers, floats) for member in part[1:]]
    return tuple(members) if part[0] is tuple else part[0](*members)


@cache
def _fixed_slots(operator: Operator) -> frozenset[str]:
    """The slots for axes and modes. A schema gives a size or a scalar another type than `int`."""
    arguments = _torch.schema(operator.overload).arguments if operator.overload else ()
    return AXES.union(a.name for a in arguments if "int" in a.real_type.str())


class Table:
    """The numbers of some lists of ops that agree in all else: a row for each, the base last.

    Its classes are the ops that are equal in every one of the lists.
    """

    def __init__(self, outlines: Sequence[Outline]) -> None:
        joint = np.stack([outline.classes for outline in outlines])
        own, self.firsts, classes = np.unique(joint, True, True, axis=1)
        self.classes = classes.reshape(-1)
        """The class of each op. `firsts` gives the first op of each class."""
        self.models = [
            [outline.models[at] for at in row] for outline, row in zip(outlines, own.tolist())
        ]
        """For each list, an op of each class."""
        rows = [_numbers(outline.models, row) for outline, row in zip(outlines, own.tolist())]
        self._base = rows[-1]
        for row in rows:
            self._check(row)
        self.integers = np.array([[n for op in row for n in op.integers] for row in rows], np.int64)
        self.floats = np.array([[n for op in row for n in op.floats] for row in rows])
        self.varying = [
            at for at, base in enumerate(self._base) if any(row[at] != base for row in rows)
        ]
        """The classes whose numbers differ between the lists."""
        self._starts = np.cumsum(
            [(0, 0), *[(len(n.integers), len(n.floats)) for n in self._base]], 0
        )

    def _check(self, row: Sequence[Numbers]) -> None:
        if any(new.skeleton != old.skeleton for new, old in zip(row, self._base)):
            raise NoFit("an op differs in more than its numbers")

    def numbers_of(self, outline: Outline) -> tuple[list[int], list[float]]:
        """The row for another list."""
        own = outline.classes[self.firsts]
        if not np.array_equal(own[self.classes], outline.classes):
            raise NoFit("ops that have always been equal are not")
        self._check(row := _numbers(outline.models, own.tolist()))
        return [n for op in row for n in op.integers], [n for op in row for n in op.floats]

    def columns(self, number: int) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The integers and the floats of one class."""
        (i, f), (j, g) = self._starts[number : number + 2]
        return self.integers[:, i:j], self.floats[:, f:g]

    def ops_with(self, integers: list[int], floats: list[float]) -> list[Op]:
        """An op of each class, for another row."""
        if min(integers, default=2) < 2:
            raise NoFit("a size would be one")
        ops, starts = list(self.models[-1]), self._starts.tolist()
        for at in self.varying:
            (i, f), (j, g) = starts[at : at + 2]
            ops[at] = Numbers(self._base[at].skeleton, integers[i:j], floats[f:g]).op()
        return ops


def _numbers(models: Sequence[Op], picks: Sequence[int]) -> list[Numbers]:
    distinct = [Numbers.of(op) for op in models]
    return [distinct[at] for at in picks]


def is_alike(first: Outline, second: Outline) -> bool:
    """Whether two lists of ops differ only in their numbers."""
    try:
        return len(first.classes) == len(second.classes) and bool(Table([first, second]))
    except NoFit:
        return False
