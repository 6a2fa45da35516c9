"""Carries out the transfers of one run."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from torch import Tensor

from lowtide.ir import TensorType
from lowtide.offload.remote import source_of
from lowtide.offload.store import Source, Store, Wait, store_of
from lowtide.offload.stored import backing_of, stored


class Mover:
    """Starts and ends copies, each under the key of its *slot*. Generated code calls it."""

    def __init__(self, spills: Mapping[Store, int] | None = None) -> None:
        """`spills` has the bytes that the run will spill to each store."""
        self._sources: set[Source] = set(spills or ())
        self._areas = {store: store.area(size) for store, size in (spills or {}).items()}
        self._filled = dict.fromkeys(self._areas, 0)
        self._open: dict[Hashable, tuple[Tensor, Wait]] = {}
        self._spilled: dict[Hashable, tuple[int, Tensor]] = {}

    def load(self, slot: Hashable, tensor: Tensor) -> None:
        """Start to copy a tensor that is offloaded to the device."""
        source = source_of(tensor)
        assert source
        self._sources.add(source)
        self._open[slot] = source.read(tensor)

    def send(self, slot: Hashable, source: Tensor, tensor: Tensor) -> None:
        """Start to copy `source` into a tensor that is offloaded."""
        store = store_of(tensor)
        assert store
        self._sources.add(store)
        self._open[slot] = source, store.write(tensor, source)

    def wait(self, slot: Hashable) -> Tensor:
        """End the slot's copy. Returns its tensor on the device."""
        tensor, wait = self._open[slot]
        wait()
        del self._open[slot]
        return tensor

    def spill(self, slot: Hashable, source: Tensor, route: str) -> None:
        """Start to copy `source` to the run's own area. A loop's rounds share one place."""
        store, kind = next(s for s in self._areas if s.route.name == route), TensorType.of(source)
        if slot not in self._spilled:
            self._filled[store] += store.taken_by(kind.nbytes)
        start = self._spilled[slot][0] if slot in self._spilled else self._filled[store]
        first = start - store.taken_by(kind.nbytes) + store.offset_for(source)
        place = backing_of(self._areas[store])[first : first + kind.nbytes].view(kind.dtype)
        backing = place.as_strided(kind.shape, kind.strides)
        self._spilled[slot] = start, stored(backing, store.device)
        self.send(slot, source, self._spilled[slot][1])

    def reload(self, slot: Hashable) -> None:
        self.load(slot, self._spilled[slot][1])

    def close(self) -> None:
        """Block until all copies have ended, so that the host may read the backings."""
        for source in self._sources:
            source.drain()
        for table in (self._sources, self._areas, self._open, self._spilled):
            table.clear()
