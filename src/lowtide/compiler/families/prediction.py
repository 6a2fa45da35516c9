"""Predicts the finished program's distinct ops at a new size, and checks them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from lowtide.compiler.families.monomials import Monomials, NoFit
from lowtide.compiler.families.numbers import Table
from lowtide.compiler.families.sample import Evidence, Sample
from lowtide.ir import Op, Value, primitives
from lowtide.ir.assumptions import Assumption
from lowtide.ir.infer import infer
from lowtide.ir.outline import GIVEN, Outline, key_of
from lowtide.ir.ssa import map_values
from lowtide.split.pieces import even_pieces
from lowtide.split.recipe import Piece

_MORE_PIECES = 16
"""How many more pieces than it needs a split may get, so that it keeps its form."""
_UNTYPED = (GIVEN, primitives.fused)
"""The first has no operands, and the second's region is typed op by op."""


class Predictor:
    """A fit to `samples`, the last of which is the base. Raises `NoFit`."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        if unexplained := next(filter(None, (sample.unexplained for sample in samples)), None):
            raise NoFit(unexplained)
        self._forward = Table([sample.forward for sample in samples])
        self.table = Table([sample.compiled for sample in samples])
        _, self._atoms, self._copies = np.unique(self._forward.integers, True, True, axis=1)
        atoms = self._forward.integers[:, self._atoms]
        splits = list(zip(*(sample.pieces for sample in samples)))
        self._splits: dict[tuple[Piece, ...], _Split] = {}
        for pieces in splits:
            if (sizes := _sizes(pieces)) not in self._splits:
                self._splits[sizes] = _Split(pieces, atoms)
                atoms = np.concatenate([atoms, self._splits[sizes].atoms], axis=1)
        self._origins = [(pieces[-1].origin, _sizes(pieces)) for pieces in splits]
        distinct, self._targets = np.unique(self.table.integers, return_inverse=True, axis=1)
        self._integers = Monomials(atoms, distinct)

        columns = [tuple(column) for column in self._forward.floats.T]
        source = {column: at for at, column in enumerate(columns)}
        self._equal_floats = [source[column] for column in columns]
        self._fixed_floats = {at: c[0] for at, c in enumerate(columns) if len(set(c)) == 1}
        self._floats: list[tuple[int | None, float]] = []
        for column in map(tuple, self.table.floats.T):
            if len(set(column)) > 1 and column not in source:
                raise NoFit("a scalar changes, and is none of the forward's")
            self._floats.append((source.get(column), float(column[0])))
        base = self.table.models[-1]
        self._to_type = [n for n in self.table.varying if base[n].operator not in _UNTYPED]
        self._assumptions = self._worth_checking(samples[-1].evidence)

    def _worth_checking(self, evidence: Sequence[Evidence]) -> list[tuple[Assumption, list[int]]]:
        """The distinct assumptions whose ops vary, each with the classes of those."""
        classes, varying = self.table.classes.tolist(), set(self.table.varying)
        found = ((assumption, classes[first:end]) for assumption, first, end in evidence)
        distinct = {
            (assumption.holds, *assumption.arguments, *own): (assumption, own)
            for assumption, own in found
        }

        def may_fail(assumption: Assumption, own: list[int]) -> bool:
            if assumption.is_of_scalars:
                return len({_attributes(row[own[0]]) for row in self.table.models}) > 1
            return not varying.isdisjoint(own)

        return [pair for pair in distinct.values() if may_fail(*pair)]

    def at(self, forward: Outline) -> tuple[list[Op], list[Piece]]:
        """For this forward, an op of each of the table's classes, and the pieces of the split."""
        integers, floats = self._forward.numbers_of(forward)
        atoms = np.array(integers, np.int64)[self._atoms]
        if (
            not np.array_equal(atoms[self._copies.reshape(-1)], integers)
            or floats != [floats[at] for at in self._equal_floats]
            or any(floats[at] != fixed for at, fixed in self._fixed_floats.items())
        ):
            raise NoFit("numbers that have always been equal are not")
        pieces = {}
        for sizes, split in self._splits.items():
            pieces[sizes] = split.at(atoms)
            atoms = np.concatenate([atoms, _atoms(pieces[sizes])])
        ops = self.table.ops_with(
            self._integers.at(atoms)[self._targets.reshape(-1)].tolist(),
            [fixed if at is None else floats[at] for at, fixed in self._floats],
        )
        recorded = set(forward.keys)
        for number in self._to_type:
            if key_of(ops[number]) not in recorded:
                _check_types(ops[number])
        for (holds, arguments, *_), own in self._assumptions:
            if not holds(*arguments, [ops[number] for number in own]):
                raise NoFit(f"a pass would treat {ops[own[0]].operator.name} otherwise")
        return ops, [pieces[sizes]._replace(origin=origin) for origin, sizes in self._origins]


class _Split:
    """One region's pieces in each sample. Their sizes are atoms too: rounding is no product."""

    def __init__(self, pieces: Sequence[Piece], atoms: np.ndarray) -> None:
        self._base = pieces[-1]
        self._sizes = Monomials(atoms, [(piece.units, piece.elements) for piece in pieces])
        self.atoms = np.array([_atoms(piece) for piece in pieces], np.int64)
        self._is_fixed = (self.atoms == self.atoms[-1]).all(axis=0)

    def at(self, atoms: np.ndarray) -> Piece:
        """Pieces no larger than the base's, if there are any that divide the units as it does."""
        base, (units, elements) = self._base, self._sizes.at(atoms).tolist()
        wanted = math.ceil(base.pieces * elements / base.elements)
        for count in (*range(wanted, wanted + _MORE_PIECES), base.pieces):
            parts = even_pieces(units, count)
            piece = Piece(None, sum(n for _, n in parts), units, elements)
            is_kept = np.array_equal(self.atoms[-1, self._is_fixed], _atoms(piece)[self._is_fixed])
            if is_kept and _form(piece) == _form(base):
                return piece
        raise NoFit("the pieces would have another form")


def _sizes(pieces: Sequence[Piece]) -> tuple[Piece, ...]:
    return tuple(piece._replace(origin=None) for piece in pieces)


def _form(piece: Piece) -> list[tuple[bool, bool]]:
    return [(units > 1, count > 1) for units, count in even_pieces(piece.units, piece.pieces)]


def _atoms(piece: Piece) -> np.ndarray:
    """The units of a usual piece, the count of those, and the units of an odd last one."""
    (units, count), *odd = even_pieces(piece.units, piece.pieces)
    return np.array([units, count, odd[0][0] if odd else 1], np.int64)


def _attributes(op: Op) -> str:
    return repr([arg for arg in op.args.values() if type(arg) is not Value])


def _check_types(op: Op) -> None:
    try:
        types = infer(op.operator, op.args, op.signature).types
    except Exception as error:
        raise NoFit(f"{op.operator.name} cannot be typed") from error
    if types != map_values(lambda value: value.type, op.results):
        raise NoFit(f"{op.operator.name} has other results")
