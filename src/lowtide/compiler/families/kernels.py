"""Fused kernels that take their sizes as arguments, and so serve a whole family."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from lowtide.compiler.families.monomials import NoFit
from lowtide.compiler.families.numbers import Numbers, Table
from lowtide.compiler.families.sample import KernelSpan
from lowtide.fuse.building import CompilerFailure, build
from lowtide.fuse.kernels import Kernel, Symbolic, operator_of
from lowtide.ir import Op, Program, Value

_MOST_FACTORS = 3
_MOST_VERSIONS = 4
"""A kernel holds only for some sizes, such as those whose indices fit 32 bits."""


class _Formula(NamedTuple):
    """A number, as a constant times some of the sizes."""

    constant: int
    factors: tuple[int, ...]

    def of(self, sizes: Sequence[Any]) -> Any:
        return math.prod([sizes[at] for at in self.factors], start=self.constant)


class _Dynamic:
    """One region whose numbers vary, and the kernels that have been compiled for it."""

    def __init__(self, kernel: Kernel, classes: Sequence[int], table: Table) -> None:
        self._base, self.classes = kernel, classes
        self._numbers = [Numbers.of(table.models[-1][number]) for number in classes]
        columns = [tuple(c) for number in classes for c in table.columns(number)[0].T.tolist()]
        symbols: list[tuple[int, ...]] = []
        formulas = {c: _formula(c, symbols) for c in sorted(set(columns), key=lambda c: c[::-1])}
        self._formulas = [formulas[column] for column in columns]
        self._places = [columns.index(symbol) for symbol in symbols]
        self._versions: list[Kernel] = []

    def wanted(self, ops: Sequence[Op]) -> tuple[list[int], Program]:
        """The sizes and the region, given an op of each class."""
        models = [ops[number] for number in self.classes]
        found = [Numbers.of(op) for op in models]
        integers = [n for numbered in found for n in numbered.integers]
        sizes = [integers[at] for at in self._places]
        if integers != [formula.of(sizes) for formula in self._formulas] or any(
            new.floats != old.floats for new, old in zip(found, self._numbers)
        ):
            raise NoFit("a fused kernel would have other constants")
        return sizes, self._like_base(models)

    def kernel(self, sizes: list[int], region: Program) -> Kernel | None:
        return next(filter(None, (version.at(sizes, region) for version in self._versions)), None)

    def new_version(self, sizes: list[int]) -> Kernel:
        """A kernel to `add` once it is built."""
        if len(self._versions) == _MOST_VERSIONS:
            raise NoFit("a fused kernel holds for too few sizes")
        return self._base.dynamic(Symbolic(self._region, repr(self._formulas), sizes))

    def add(self, version: Kernel) -> None:
        self._versions.append(version)

    def _region(self, sizes: Sequence[Any]) -> Program:
        integers = (formula.of(sizes) for formula in self._formulas)
        filled = (n._replace(integers=[next(integers) for _ in n.integers]) for n in self._numbers)
        return self._like_base([form.op() for form in filled])

    def _like_base(self, models: Sequence[Op]) -> Program:
        base, types = self._base.region, (op.defined[0].type for op in models)
        new = {value: Value(next(types)) for value in base.values()}
        ops = [
            model.applied([new[value] for value in op.operands], [new[op.defined[0]]], op)
            for op, model in zip(base.ops, models[len(base.inputs) :])
        ]
        return Program(tuple(new[value] for value in base.inputs), ops, (new[base.outputs[0]],))


def _formula(column: tuple[int, ...], symbols: list[tuple[int, ...]]) -> _Formula:
    """`column` in terms of `symbols`, to which it is added if it has no other formula."""
    for count in range(_MOST_FACTORS + 1):
        for factors in itertools.combinations_with_replacement(range(len(symbols)), count):
            products = [math.prod(symbols[at][i] for at in factors) for i in range(len(column))]
            if tuple(column[0] // products[0] * product for product in products) == column:
                return _Formula(column[0] // products[0], factors)
    symbols.append(column)
    return _Formula(1, (len(symbols) - 1,))


class FamilyKernels:
    """Gives a family's fused ops their kernels at any size."""

    def __init__(self, regions: Sequence[KernelSpan], table: Table, calls: dict[int, Op]) -> None:
        """`calls` has the base's fused op for each class of those."""
        classes, varying = table.classes.tolist(), set(table.varying)
        self._calls, self._has_failed = calls, False
        self._dynamic = {
            kernel: _Dynamic(kernel, classes[first:end], table)
            for kernel, _, first, end in regions
            if not varying.isdisjoint(classes[first:end])
        }

    def of_base(self, ops: Sequence[Op]) -> list[Op]:
        return [self._calls.get(number, op) for number, op in enumerate(ops)]

    def at(self, ops: Sequence[Op]) -> list[Op]:
        """`ops`, one of each class, with calls of kernels in place of the `lowtide.fused` ops."""
        if self._has_failed:
            raise NoFit("kernels with dynamic sizes have failed to compile")
        wanted = {dynamic: dynamic.wanted(ops) for dynamic in self._dynamic.values()}
        kernels = {dynamic: dynamic.kernel(*wanted[dynamic]) for dynamic in wanted}
        new = {
            dynamic: dynamic.new_version(wanted[dynamic][0])
            for dynamic in wanted
            if not kernels[dynamic]
        }
        try:
            build(new.values())
        except CompilerFailure as failure:
            self._has_failed = True
            raise NoFit(str(failure)) from failure
        for changed, version in new.items():
            changed.add(version)
            kernels[changed] = changed.kernel(*wanted[changed])
        found = list(ops)
        for number, call in self._calls.items():
            operator = call.operator
            if dynamic := self._dynamic.get(operator.kernel):  # type: ignore[call-overload]
                if not (kernel := kernels[dynamic]):
                    raise NoFit("a fused kernel does not hold for its own sizes")
                operator = operator_of(kernel)
            found[number] = ops[number].replace(
                operator, dict(zip(call.args, ops[number].operands))
            )
        return found
