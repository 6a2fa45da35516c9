"""Runs passes in order, checking and showing the program after each."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from lowtide.errors import ArgumentError, IRError
from lowtide.ir import Program, verifier
from lowtide.passes import cleanup
from lowtide.passes.decomposition import decompose
from lowtide.passes.placement import insert_copies

Pass = Callable[[Program], Program]

PASSES: dict[str, Pass] = {
    "dce": cleanup.eliminate_dead_code,
    "cse": cleanup.eliminate_common_subexpressions,
    "constants": cleanup.fold_constants,
    "decompose": decompose,
    "place": insert_copies,
}


def run_passes(
    program: Program,
    passes: Iterable[str | Pass],
    *,
    verify: bool = False,
    dump: Callable[[str, Program], object] | None = None,
) -> Program:
    """Apply `passes`, given by name or as functions. `dump` sees each name and result."""
    for name, run in [_resolve(given) for given in passes]:
        program = run(program)
        if dump:
            dump(name, program)
        if verify:
            try:
                verifier.verify(program)
            except IRError as error:
                raise IRError(f"after the pass {name}: {error}") from error
    return program


def _resolve(given: str | Pass) -> tuple[str, Pass]:
    if callable(given):
        return getattr(given, "__name__", repr(given)), given
    if given not in PASSES:
        raise ArgumentError(f"there is no pass {given!r}; choose from {', '.join(PASSES)}")
    return given, PASSES[given]
