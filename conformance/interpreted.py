"""Runs fused regions op by op, as they are spelled for Inductor, which takes a second for each."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

from lowtide.compiler import fusing
from lowtide.fuse import building, kernels
from lowtide.ir import Program


@contextmanager
def interpreted() -> Iterator[list[Program]]:
    """Gives the regions that would have been compiled so far."""
    regions = []

    def build(waiting):
        for kernel in waiting:
            regions.append(kernel.region)
            kernel.holds_for, kernel.compiled = lambda sizes: True, None

    def interpret(kernel, *operands):
        result = kernel.spelled(kernel.region, kernel._viewed(operands))
        if kernel.overwritten is None:
            return kernel.region.outputs[0].type.empty().copy_(result)
        return operands[kernel.overwritten].copy_(result.clone())

    with (
        patch.object(kernels, "_operators", kernels.BoundedCache(1024)),
        patch.object(kernels, "_VERSION", "interpreted"),
        patch.object(kernels.Kernel, "__call__", interpret),
        patch.object(fusing.Fusing, "_has_failed", False),
        patch.object(building, "_build", build),
    ):
        yield regions
