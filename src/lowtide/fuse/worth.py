"""Picks the ops that are worth spelling out for regions, which the spelling needs to be fast."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from lowtide.cost.estimate import likely
from lowtide.ir import Op, Program


def worth_a_kernel(ops: Iterable[Op], program: Program, least_gain: float) -> list[Op]:
    """Those of `ops` that, with their equals, take over `least_gain` of the program's time."""
    ops = list(ops)
    counts = Counter(op.signature for op in ops)
    least = least_gain * sum(likely(op).seconds for op in program.ops)
    return [op for op in ops if counts[op.signature] * likely(op).seconds > least]
