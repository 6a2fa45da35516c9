"""Accounts for the workspaces that cuBLAS and cuDNN allocate beside a step's tensors."""

from __future__ import annotations

import re
import threading
import warnings
from collections.abc import Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext

import torch

from lowtide import _torch
from lowtide.ir import Op
from lowtide.ir.metering import unprofiled

_NO_BLAS = re.compile(
    r"aten\.(?!.*(mm|mv|dot|linalg|cdist|trilinear|cholesky|solve|conv))|lowtide\."
)


def without_cudnn_search() -> AbstractContextManager[None]:
    """Turn off `cudnn.benchmark`, whose search tries workspaces as large as all free memory."""
    if not torch.backends.cudnn.benchmark:
        return nullcontext()
    warnings.warn(
        "torch.backends.cudnn.benchmark is off within a lowtide step, as its search would exceed "
        "the budget",
        stacklevel=1,
    )
    return _torch.cudnn_setting("benchmark", False)


def uses_blas(ops: Iterable[Op]) -> bool:
    return not all(_NO_BLAS.match(op.operator.name) for op in ops)


def allocate_blas(device: torch.device, on_autograd: bool, done: set[Hashable]) -> int:
    """Make cuBLAS allocate the workspaces that a step will use, and return the new bytes.

    cuBLAS keeps one for each thread and stream that has run a matmul. The size depends on the GPU
    and on settings, so this runs a tiny matmul and measures what stays allocated.
    """
    stream = torch.accelerator.current_stream(device).stream_id
    key = (device, stream, threading.get_ident(), on_autograd, _torch.is_profiled())
    if key in done:
        return 0
    done.add(key)
    with _torch.plain_dispatch():
        # Autograd's thread frees tensors late, so allocate its tensor before measuring.
        leaf = torch.ones((), device=device, requires_grad=True)
        before = torch.accelerator.memory_allocated(device)
        _multiply(device)
        if on_autograd:
            with torch.enable_grad():
                leaf.register_hook(lambda _: _multiply(device))
                torch.autograd.grad(leaf.view(()), leaf, leaf.detach())
        unprofiled(lambda: _multiply(device), device)
    return max(torch.accelerator.memory_allocated(device) - before, 0)


def _multiply(device: torch.device) -> None:
    """Run tiny matmuls. The one with a bias uses cuBLASLt, which may have its own workspace."""
    square = torch.ones(2, 2, device=device)
    torch.addmm(square[0], square, square @ square)
