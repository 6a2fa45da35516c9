"""Compiles with Numba the few loops that NumPy cannot express."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba


def jit(function: Callable[..., Any], **options: Any) -> Any:
    try:
        return numba.njit(cache=True, nogil=True, **options)(function)
    except RuntimeError:  # Numba found no writable cache folder.
        return numba.njit(nogil=True, **options)(function)
