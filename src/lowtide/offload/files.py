"""Files that are read and written past the page cache, which a container would be charged for."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from mmap import PAGESIZE
from pathlib import Path

import numpy as np
import psutil

from lowtide.errors import ArgumentError, OffloadError
from lowtide.offload.pages import address_of, drop_pages, memory_at, new_pages
from lowtide.offload.store import Block, in_pages
from lowtide.support.sizes import format_size

_LEAST_SEGMENT, _LARGEST_WRITE_OF_ZEROS = 1 << 20, 8 << 20
_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs")
_PRESENT, _SWAPPED, _OF_A_FILE = 4, 2, 1
"""The top three bits of an entry in /proc/self/pagemap."""
_opened: weakref.WeakValueDictionary[object, MappedFile] = weakref.WeakValueDictionary()


class DirectFile:
    """A file opened with `O_DIRECT`. Addresses, positions and lengths are whole pages."""

    def __init__(self, path: str, flags: int, name: str) -> None:
        self._descriptor, self._name = os.open(path, flags | os.O_DIRECT), name
        weakref.finalize(self, os.close, self._descriptor)

    def read(self, address: int, position: int, nbytes: int) -> None:
        """Read `nbytes`, and whatever follows in their last page."""
        done = 0
        with self._failing_as("read"):
            while done < nbytes:
                rest = memory_at(address + done, in_pages(nbytes) - done)
                if not (count := os.preadv(self._descriptor, [rest], position + done)):
                    raise OSError(errno.EIO, "it ends too soon")
                done += count

    @contextmanager
    def _failing_as(self, what: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OffloadError(f"cannot {what} {self._name}: {error.strerror or error}") from error


class ScratchFile(DirectFile):
    """A growing file without a name, which is gone with the process, however that ends."""

    def __init__(self, folder: Path) -> None:
        try:
            _check_is_on_a_disk(folder)
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as file:
                path = f"/proc/self/fd/{file.fileno()}"
                super().__init__(path, os.O_RDWR, f"the scratch file in {folder}")
        except OSError as error:
            cause = "its file system has no direct access" if error.errno == errno.EINVAL else ""
            raise ArgumentError(
                f"Offload(disk=) cannot keep a scratch file in {folder}: {cause or error.strerror}"
            ) from None
        self._segments: list[tuple[int, mmap.mmap]] = []
        self._end = self._length = 0

    def new_block(self, size: int) -> Block:
        """The disk's space is taken now. Taken on first use, a lack of it would be a SIGBUS."""
        with self._failing_as(f"add {format_size(size)} to"):
            if self._end + size > self._length:
                self._add_segment(max(size, in_pages(self._length // 4), _LEAST_SEGMENT))
            if not _fallocate(self._descriptor, self._end, size):
                self._write_zeros(self._end, size)
        (start, segment), position = self._segments[-1], self._end
        memory = memoryview(segment)[position - start :][:size]
        self._end += size
        return Block(memory, address_of(memory), position)

    def _write_zeros(self, position: int, size: int) -> None:
        zeros = new_pages(min(size, _LARGEST_WRITE_OF_ZEROS))
        for done in range(0, size, len(zeros)):
            self.write(address_of(zeros), position + done, min(len(zeros), size - done))

    def _add_segment(self, size: int) -> None:
        os.ftruncate(self._descriptor, self._length + size)
        segment = mmap.mmap(self._descriptor, size, offset=self._length)
        self._segments.append((self._length, segment))
        self._end, self._length = self._length, self._length + size

    def free_block(self, block: Block) -> None:
        segment = block.memory.obj
        with self._failing_as("shrink"):
            segment.madvise(
                mmap.MADV_REMOVE, block.address - address_of(segment), len(block.memory)
            )

    def write(self, address: int, position: int, nbytes: int) -> None:
        done, nbytes = 0, in_pages(nbytes)
        with self._failing_as("write"):
            while done < nbytes:
                rest = memory_at(address + done, nbytes - done)
                done += os.pwritev(self._descriptor, [rest], position + done)

    def release(self) -> None:
        for _, segment in self._segments:
            segment.madvise(mmap.MADV_DONTNEED)
        os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def _fallocate(descriptor: int, position: int, size: int) -> bool:
    """False if the file system cannot. `posix_fallocate` would then write to each page apart."""
    library = ctypes.CDLL(None, use_errno=True)
    while library.fallocate64(descriptor, 0, ctypes.c_int64(position), ctypes.c_int64(size)):
        if (code := ctypes.get_errno()) == errno.EOPNOTSUPP:
            return False
        if code != errno.EINTR:
            raise OSError(code, os.strerror(code))
    return True


def _check_is_on_a_disk(folder: Path) -> None:
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    kind = max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""
    if kind in _IN_MEMORY:
        raise ArgumentError(
            f"Offload(disk=) needs a folder on a disk, and {folder} is in memory ({kind})"
        )


class MappedFile(DirectFile):
    """A user's file that the process has mapped privately, as safetensors does. It is only read."""

    def __init__(self, path: str) -> None:
        super().__init__(path, os.O_RDONLY, path)
        self._stamp = _stamp(os.fstat(self._descriptor))

    @classmethod
    def behind(cls, address: int, nbytes: int) -> tuple[MappedFile, int] | None:
        """The file that has the very bytes of this memory and their position, if there is one."""
        for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
            span, modes, offset, _, inode, *path = line.split(maxsplit=5)
            start, end = (int(bound, 16) for bound in span.split("-"))
            if start <= address and address + nbytes <= end and int(inode) and modes[-1] == "p":
                try:
                    stamp = _stamp(os.stat(path[0]))
                    if stamp[0] != int(inode) or has_own_pages(address, nbytes):
                        return None
                    file = _opened.get(stamp) or _opened.setdefault(stamp, cls(path[0]))
                except OSError:  # It was deleted, or allows no direct access.
                    return None
                return file, int(offset, 16) + address - start
        return None

    def read(self, address: int, position: int, nbytes: int) -> None:
        super().read(address, position, nbytes)
        self.check_unchanged()

    def check_unchanged(self) -> None:
        if _stamp(os.fstat(self._descriptor)) != self._stamp:
            raise OffloadError(
                f"{self._name} was overwritten while frozen weights were read from it. Load the "
                "model again, and save to another place."
            )


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_dev, status.st_size, status.st_mtime_ns


def has_own_pages(address: int, nbytes: int) -> bool:
    """Whether a range of a private mapping has been written, and so may differ from its file."""
    first, count = address // PAGESIZE, in_pages(address % PAGESIZE + nbytes) // PAGESIZE
    with open("/proc/self/pagemap", "rb", buffering=0) as table:
        flags = np.frombuffer(os.pread(table.fileno(), 8 * count, 8 * first), np.uint64) >> 61
    return bool(((flags & (_PRESENT | _SWAPPED) != 0) & (flags & _OF_A_FILE == 0)).any())


def release_mapped(address: int, nbytes: int) -> bool:
    """Drop a private mapping's pages, unless that would undo a write. Says whether it did."""
    if is_clean := not has_own_pages(address, nbytes):
        drop_pages(address, nbytes)
    return is_clean
