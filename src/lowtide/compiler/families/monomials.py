"""Fits integers as products of powers of other integers, exactly, from a few samples."""

from __future__ import annotations

from collections import Counter
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

_TOLERANCE = 1e-9


class NoFit(Exception):
    """The samples do not tell what is asked of them."""


class Monomials:
    """Each target as a constant times powers of the atoms. Both have one row for each sample.

    Taking numbers apart into primes makes this linear, and gives an equation for each prime in each
    sample. So two samples tell a length from that length less one. Where several fits remain, a
    prediction is made only if all of them agree.
    """

    def __init__(self, atoms: ArrayLike, targets: ArrayLike) -> None:
        atoms, targets = np.array(atoms, dtype=np.int64), np.array(targets, dtype=np.int64)
        self._atoms, self._targets = atoms[-1], targets[-1]
        exponents = _exponents(np.concatenate([atoms, targets], axis=1))
        known, wanted = np.split(exponents, [atoms.shape[1]], axis=1)
        inverse = np.linalg.pinv(known, _TOLERANCE)
        self._powers, self._seen = inverse @ wanted, inverse @ known
        if np.abs(known @ self._powers - wanted).max(initial=0) > _TOLERANCE:
            raise NoFit("a number is no product of the forward's numbers")

    def at(self, atoms: ArrayLike) -> NDArray[np.int64]:
        change = np.log(np.array(atoms, dtype=np.int64) / self._atoms)
        if np.abs(change @ self._seen - change).max(initial=0) > _TOLERANCE:
            raise NoFit("the numbers vary in a way that they have not before")
        targets = self._targets * np.exp(change @ self._powers)
        nearest = np.rint(targets)
        if np.any(np.abs(targets - nearest) > 1e-13 * nearest + _TOLERANCE):
            raise NoFit("a number would not be whole")
        return nearest.astype(np.int64)


def _exponents(numbers: NDArray[np.int64]) -> NDArray[np.float64]:
    """For each earlier sample and each prime, its exponent in each number over the last's."""
    rows: dict[tuple[int, int], NDArray[np.float64]] = {}
    for sample, column in zip(*np.nonzero(numbers[:-1] != numbers[-1])):
        for number, sign in ((numbers[sample, column], 1), (numbers[-1, column], -1)):
            for prime, exponent in _factors(int(number)).items():
                row = rows.setdefault((sample, prime), np.zeros(numbers.shape[1]))
                row[column] += sign * exponent
    return np.array([np.zeros(numbers.shape[1]), *rows.values()])


@lru_cache(maxsize=4096)
def _factors(number: int) -> Counter[int]:
    found, divisor = Counter[int](), 2
    while divisor * divisor <= number:
        if number % divisor:
            divisor += 1
        else:
            found[divisor], number = found[divisor] + 1, number // divisor
    return found + Counter([number]) if number > 1 else found
