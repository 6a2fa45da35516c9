"""Whole pages of the host's memory, which direct file access and pinning need."""

from __future__ import annotations

import ctypes
import mmap
from contextlib import suppress
from typing import Any

HUGE_PAGE = 2 << 20


def address_of(memory: Any) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def memory_at(address: int, nbytes: int) -> memoryview:
    return memoryview((ctypes.c_char * nbytes).from_address(address))


def new_pages(nbytes: int) -> memoryview:
    """Fresh memory outside the heap, in huge pages where it fills them."""
    whole = mmap.mmap(-1, nbytes + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    start = -address_of(whole) % HUGE_PAGE
    whole_pages = nbytes // HUGE_PAGE * HUGE_PAGE
    with suppress(OSError):  # The kernel may have none.
        whole.madvise(mmap.MADV_NOHUGEPAGE)
        whole.madvise(mmap.MADV_HUGEPAGE, start, whole_pages)
    return memoryview(whole)[start : start + nbytes]


def drop_pages(address: int, nbytes: int) -> None:
    """Take a range of a mapping out of the process's resident memory."""
    start = address - address % mmap.PAGESIZE
    span = ctypes.c_void_p(start), ctypes.c_size_t(address + nbytes - start)
    ctypes.CDLL(None).madvise(*span, mmap.MADV_DONTNEED)
