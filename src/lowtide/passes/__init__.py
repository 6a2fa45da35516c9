"""Passes that clean up a program or cut its memory. Each returns a rewritten program."""

from lowtide.passes.cleanup import (
    eliminate_common_subexpressions,
    eliminate_dead_code,
    fold_constants,
    strip_marks,
)
from lowtide.passes.decomposition import decompose
from lowtide.passes.placement import insert_copies
from lowtide.passes.runner import PASSES, run_passes

__all__ = [
    "PASSES",
    "decompose",
    "eliminate_common_subexpressions",
    "eliminate_dead_code",
    "fold_constants",
    "insert_copies",
    "run_passes",
    "strip_marks",
]
