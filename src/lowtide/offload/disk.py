"""A disk as a store, with one worker thread for each direction."""

from __future__ import annotations

import ctypes
import math
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from contextlib import suppress
from functools import partial
from mmap import PAGESIZE

import torch
from torch import Tensor

from lowtide.ir import TensorType
from lowtide.ir.types import CPU
from lowtide.offload.arena import arena
from lowtide.offload.files import DirectFile, MappedFile, ScratchFile, has_own_pages, release_mapped
from lowtide.offload.host import pinned
from lowtide.offload.pages import address_of, new_pages
from lowtide.offload.store import Block, Store, Wait, extent_of, in_pages, raw_bytes, typed
from lowtide.offload.stored import backing_of
from lowtide.planner.traffic import Route

_ALIGNMENT = 64
"""That of PyTorch's own tensors. Some kernels round differently at other addresses."""
_PROBE_BYTES = 4 << 20


class Disk(Store):
    """A scratch file, and the files of frozen weights. Backings are mappings of them.

    A step never touches the mappings. The disk copies straight to and from the CPU's tensors, and
    through a pinned buffer of `staging` bytes for each direction to and from an accelerator's.
    """

    def __init__(self, device: torch.device, route: Route, file: ScratchFile, staging: int) -> None:
        super().__init__(device, route)
        self._file, self._is_direct = file, device == CPU
        self._inward, self._outward = _Lane(device, staging), _Lane(device, staging)
        self._borrowed: weakref.WeakKeyDictionary[torch.UntypedStorage, MappedFile]
        self._borrowed = weakref.WeakKeyDictionary()
        self.route = route._replace(slowness=self._slowness())

    def _slowness(self) -> int:
        """By what power of two this disk is slower than its route says, as a network's may be."""
        tensor = self.empty(TensorType.contiguous([_PROBE_BYTES], torch.uint8))
        address, seconds = address_of(memory := new_pages(_PROBE_BYTES)), []
        _, position = self._place(tensor)
        for _ in range(3):
            start = time.perf_counter()
            self._file.write(address, position, len(memory))
            self._file.read(address, position, len(memory))
            seconds.append((time.perf_counter() - start) / 2)
        return 1 << max(int(math.log2(min(seconds) / self.route.seconds(_PROBE_BYTES))), 0)

    def taken_by(self, nbytes: int) -> int:
        return in_pages(nbytes) + PAGESIZE * self._is_direct

    def offset_for(self, source: Tensor | None) -> int:
        return source.data_ptr() % PAGESIZE if source is not None and self._is_direct else 0

    def _new_block(self, size: int) -> Block:
        return self._file.new_block(size)

    def _free_block(self, block: Block) -> None:
        self._file.free_block(block)

    def borrow(self, contents: Tensor) -> Tensor | None:
        """`contents` as a tensor that is read from its own file, if it is a mapping of one."""
        kind, address = TensorType.of(contents), contents.data_ptr()
        if kind.device != CPU or not (found := MappedFile.behind(address, kind.nbytes)):
            return None
        start = int(contents.storage_offset()) * contents.itemsize
        storage = contents.untyped_storage()[start : start + kind.nbytes]
        self._borrowed[storage] = found[0]
        release_mapped(address, kind.nbytes)
        return self._claim(typed(storage, kind), Block(None, address, found[1]))

    def borrowed_files(self) -> set[MappedFile]:
        return set(self._borrowed.values())

    def is_borrowed(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._borrowed

    def is_changed(self, tensor: Tensor) -> bool:
        """Whether a borrowed tensor has been written. The change is in the host's memory alone."""
        return self.is_borrowed(tensor) and has_own_pages(
            tensor.data_ptr(), TensorType.of(tensor).nbytes
        )

    def release(self) -> None:
        self._file.release()
        for storage in list(self._borrowed):
            release_mapped(storage.data_ptr(), storage.nbytes())

    def fill(self, tensor: Tensor, contents: Tensor) -> None:
        kinds = [TensorType.of(side)._replace(device=CPU) for side in (tensor, contents)]
        if kinds[0] == kinds[1] and not extent_of(contents) and tensor.data_ptr() % PAGESIZE == 0:
            self.write(tensor, contents)()
        else:
            super().fill(tensor, contents)
            self.release()
        if kinds[1] == TensorType.of(contents):  # It may be a mapping that other tensors keep.
            with suppress(OSError):
                release_mapped(contents.data_ptr(), kinds[1].nbytes)

    def _place(self, tensor: Tensor) -> tuple[DirectFile, int]:
        extent = extent_of(tensor)
        assert extent
        position = extent.block.position + tensor.data_ptr() - extent.block.address
        return self._borrowed.get(tensor.untyped_storage(), self._file), position

    def read(self, tensor: Tensor) -> tuple[Tensor, Wait]:
        (file, position), kind = self._place(tensor), TensorType.of(tensor)
        if self.is_changed(tensor):
            raw_bytes(copy := kind.empty()).copy_(raw_bytes(backing_of(tensor)))
            return copy, lambda: None
        if not self._is_direct:
            copy = kind.empty()
            return copy, self._inward.read(file, position, raw_bytes(copy), tensor)
        buffer, skew = arena.pages(self.taken_by(kind.nbytes)), position % PAGESIZE
        address, start = buffer.data_ptr(), skew if skew % _ALIGNMENT == 0 else 0
        copy = typed(buffer.untyped_storage()[start : start + kind.nbytes], kind)

        def read() -> None:
            file.read(address, position - skew, skew + kind.nbytes)
            if start != skew:
                ctypes.memmove(address, address + skew, kind.nbytes)

        return copy, self._inward.start(read, buffer, tensor)

    def write(self, tensor: Tensor, source: Tensor) -> Wait:
        position, data = self._place(tensor)[1], raw_bytes(source)
        skew = position % PAGESIZE
        if self.is_borrowed(tensor):
            raw_bytes(backing_of(tensor)).copy_(data)
            return lambda: None
        if _shares_a_page(tensor, position):
            return self._outward.write(self._file, position, data, tensor, keeps_edges=True)
        if data.device != CPU or data.data_ptr() % PAGESIZE != skew:
            return self._outward.write(self._file, position, data, tensor)
        write = partial(self._file.write, data.data_ptr() - skew, position - skew, skew + len(data))
        return self._outward.start(write, data, tensor)

    def drain(self) -> None:
        self._inward.drain()
        self._outward.drain()


def _shares_a_page(tensor: Tensor, position: int) -> bool:
    """Whether `tensor`, at this position in the file, has a page with more of its storage."""
    start, nbytes = int(tensor.storage_offset()) * tensor.itemsize, TensorType.of(tensor).nbytes
    ends_early = start + nbytes < tensor.untyped_storage().nbytes()
    return bool((start and position % PAGESIZE) or (ends_early and (position + nbytes) % PAGESIZE))


class _Lane:
    """One direction: a thread, and a buffer for the copies that the disk cannot make directly."""

    def __init__(self, device: torch.device, staging: int) -> None:
        self._worker = futures.ThreadPoolExecutor(1, thread_name_prefix="lowtide-disk")
        self._memory = new_pages(staging) if device == CPU else pinned(staging, device)
        self._staging = torch.frombuffer(self._memory, dtype=torch.uint8)
        self._stream = None if device == CPU else torch.Stream(device)
        self._open: dict[futures.Future[None], tuple[Tensor, ...]] = {}
        """The tensors of each copy. Jobs have only addresses, so that the caller's thread frees."""

    def start(self, job: Callable[[], None], *tensors: Tensor) -> Wait:
        # Listed before it can run, so that no Ctrl-C frees memory that a thread still fills.
        self._open[future := futures.Future[None]()] = tensors
        self._worker.submit(_settle, future, job)

        def wait() -> None:
            future.result()
            self._open.pop(future, None)

        return wait

    def drain(self) -> None:
        futures.wait([future for future in self._open if not future.cancel()])
        self._open.clear()

    def read(self, file: DirectFile, position: int, data: Tensor, tensor: Tensor) -> Wait:
        def read(data: Tensor) -> None:
            for part, at, staged in self._pieces(data, position):
                skew = at % PAGESIZE
                file.read(self._staging.data_ptr(), at - skew, skew + len(part))
                self._copy(part, staged)

        return self._start_staged(read, data, tensor)

    def write(
        self,
        file: ScratchFile,
        position: int,
        data: Tensor,
        tensor: Tensor,
        keeps_edges: bool = False,
    ) -> Wait:
        """The disk takes whole pages. With `keeps_edges`, the first and the last are read first."""

        def write(data: Tensor) -> None:
            for part, at, staged in self._pieces(data, position):
                skew = at % PAGESIZE
                for page in {0, in_pages(skew + len(part)) - PAGESIZE} if keeps_edges else ():
                    file.read(self._staging.data_ptr() + page, at - skew + page, PAGESIZE)
                self._copy(staged, part)
                file.write(self._staging.data_ptr(), at - skew, skew + len(part))

        return self._start_staged(write, data, tensor)

    def _start_staged(self, job: Callable[[Tensor], None], data: Tensor, tensor: Tensor) -> Wait:
        ready = None
        if self._stream and data.device != CPU:  # Earlier kernels may still use the memory.
            ready = torch.accelerator.current_stream(data.device).record_event()
        borrowed = [data]

        def run() -> None:
            if self._stream and ready:
                self._stream.wait_event(ready)
            job(borrowed.pop())

        return self.start(run, data, tensor)

    def _pieces(self, data: Tensor, position: int) -> Iterator[tuple[Tensor, int, Tensor]]:
        """Parts of `data` that end with the file's pages: each, its position, and its stage."""
        done = 0
        while done < len(data):
            staged = self._staging[(position + done) % PAGESIZE :][: len(data) - done]
            yield data[done : done + len(staged)], position + done, staged
            done += len(staged)

    def _copy(self, target: Tensor, source: Tensor) -> None:
        if self._stream is None or target.device == source.device:
            ctypes.memmove(target.data_ptr(), source.data_ptr(), len(source))
            return
        with self._stream:
            target.copy_(source, non_blocking=True)
        self._stream.synchronize()


def _settle(future: futures.Future[None], job: Callable[[], None]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            job()
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(None)


def check_sources(stores: Iterable[Store | None]) -> None:
    """Raise if a file whose mapping stands for frozen weights has been overwritten."""
    for disk in (store for store in stores if isinstance(store, Disk)):
        for file in disk.borrowed_files():
            file.check_unchanged()
