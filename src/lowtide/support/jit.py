"""Numba, for the few loops that NumPy cannot express."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba


def jit(function: Callable[..., Any], **options: Any) -> Any:
    try:
        return numba.njit(cache=True, nogil=True, **options)(function)
    except RuntimeError:  # No folder for its cache can be written.
        return numba.njit(nogil=True, **options)(function)
