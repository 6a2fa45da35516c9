"""Compiles the kernels of fused regions in parallel, and caches their source on disk."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from lowtide import _torch
from lowtide._torch import inductor
from lowtide.errors import LowtideError
from lowtide.fuse.kernels import Kernel
from lowtide.ir import Op
from lowtide.support import disk
from lowtide.support.progress import progress

_lock = threading.Lock()


class CompilerFailure(LowtideError):
    """Inductor, or the compiler behind it, is missing or failed."""


def build_kernels(ops: Iterable[Op]) -> None:
    build(kernel for op in ops if isinstance(kernel := op.operator.kernel, Kernel))


def build(wanted: Iterable[Kernel]) -> None:
    kernels = [kernel for kernel in dict.fromkeys(wanted) if not kernel.is_built]
    if not kernels:
        return
    try:
        with _lock, _torch.plain_dispatch():
            _build(kernels)
    except Exception as error:
        cause = "".join(str(error).strip().splitlines()[:1])
        raise CompilerFailure(
            f"cannot compile fused kernels: {type(error).__name__}: {cause}"
        ) from error


def _build(kernels: list[Kernel]) -> None:
    """Generate the sources one at a time, while a thread pool compiles the finished ones."""
    loadings: list[Future[None]] = []
    with (
        progress("compiling fused kernels", len(kernels)) as advance,
        ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="lowtide-compile") as pool,
    ):

        def load(kernel: Kernel, source: str) -> None:
            if kernel is not kernels[0]:
                loadings[0].result()  # The first load sets Inductor up, which is not thread-safe.
            kernel.holds_for = inductor.inductor_guard(source)
            kernel.compiled = inductor.load_inductor_source(source)
            advance()

        inductor.import_inductor()
        for kernel in kernels:
            loadings.append(pool.submit(load, kernel, _source(kernel)))
        for loading in loadings:
            loading.result()


def _source(kernel: Kernel) -> str:
    path = disk.path_for("region", (kernel.digest, kernel.target.identity))
    if (source := disk.read(path)) is None:
        disk.write(path, source := kernel.source())
    return source
