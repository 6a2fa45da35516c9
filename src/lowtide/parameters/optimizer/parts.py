"""Updates parameters a part at a time: those that are large, and those that are not on the device.

Each part stands in for its parameter in the optimizer's state. While one is updated, the next are
on their way to the device and the last on their way back.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, MutableMapping
from contextlib import closing
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from lowtide.backends.cpu.resident import Gaps
from lowtide.ir import TensorType, kernels
from lowtide.offload import Mover, store_of
from lowtide.offload.arena import arena
from lowtide.offload.policy import LEAST_BYTES
from lowtide.offload.stored import backing_of

_AHEAD, _RING = 2, 4
MOST_TENSORS = 6
"""An elementwise update has a weight, a gradient, a master, and at most three tensors of state."""
MOST_IN_FLIGHT = (_RING + 1) * MOST_TENSORS
_WEIGHT, _GRADIENT = object(), object()

States = MutableMapping[Tensor, Any]


class Update:
    """One parameter's update, in parts of so many `elements`, or with None in one piece."""

    def __init__(
        self, parameter: Tensor, states: States, elements: int | None, is_on_host: bool = False
    ) -> None:
        assert parameter.grad is not None
        self.parameter, self.elements, self._is_on_host = parameter, elements, is_on_host
        self.before = dict(states.get(parameter, {}))
        self.after = dict(self.before)
        gradient, kind = parameter.grad, TensorType.of(parameter)
        if elements and not has_layout(gradient, kind):
            gradient = kernels.copy_as(gradient, kind._replace(dtype=gradient.dtype))
        self.tensors = {_WEIGHT: parameter.detach(), _GRADIENT: gradient}
        self.tensors |= {key: entry for key, entry in self.before.items() if is_elementwise(entry)}

    def starts(self) -> range:
        return range(0, self.parameter.numel(), self.elements) if self.elements else range(1)

    def part(self, whole: Tensor, start: int) -> Tensor:
        whole = backing_of(whole) if self._is_on_host else whole
        if not self.elements:
            return whole
        return whole.as_strided([whole.numel()], [1])[start : start + self.elements]

    def holder(self, key: Hashable, entry: Tensor) -> Tensor:
        """The tensor of the parameter's state that `entry` is a part of. It may be a new one."""
        like = TensorType.of(self.parameter if self.elements else entry)
        kind, old = like._replace(dtype=entry.dtype), self.after.get(key)
        if not (is_elementwise(old) and TensorType.of(old).same_layout(kind)):
            store = store_of(self.parameter)
            is_offloaded = store and kind.nbytes >= LEAST_BYTES and kind.device == store.device
            self.after[key] = store.empty(kind) if store and is_offloaded else kind.empty()
        return self.after[key]

    def own(self, entry: Any, part: Tensor) -> Any:
        """A part's copy of a counter, which must advance once for the whole parameter."""
        if not isinstance(entry, Tensor):
            return entry
        return entry.to(part.device if self._is_on_host else entry.device, copy=True)

    def keep(self, key: Hashable, entry: Any) -> None:
        is_misplaced = self._is_on_host and isinstance(entry, Tensor)
        self.after[key] = entry.to(self.parameter.device) if is_misplaced else entry


class _Part(NamedTuple):
    update: Update
    start: int
    turn: int
    views: dict[Any, Tensor]


def run_updates(
    updates: Iterable[Update], states: States, step: Callable[[Tensor, Tensor], None], size: int
) -> None:
    """Call `step(parameter, part)` on each part. No tensor of a part has more than `size` bytes."""
    with closing(Mover()) as mover:
        ring, waiting = _Ring(mover, states, step, size), deque[_Part]()
        for turn, (update, start) in enumerate(_starts(updates)):
            waiting.append(ring.fetch(update, start, turn % _RING))
            while len(waiting) > _AHEAD:
                ring.run(waiting.popleft())
        while waiting:
            ring.run(waiting.popleft())
        for turn in range(_RING):
            ring.wait_for_writes(turn)


def _starts(updates: Iterable[Update]) -> Iterator[tuple[Update, int]]:
    return ((update, start) for update in updates for start in update.starts())


class _Ring:
    def __init__(
        self, mover: Mover, states: States, step: Callable[[Tensor, Tensor], None], size: int
    ) -> None:
        self._mover, self._states, self._step, self._size = mover, states, step, size
        self._gaps = Gaps(MOST_IN_FLIGHT * size, arena.trim)
        self._writes: list[list[Hashable]] = [[] for _ in range(_RING)]

    def wait_for_writes(self, turn: int) -> None:
        while self._writes[turn]:
            self._mover.wait(self._writes[turn].pop())

    def fetch(self, update: Update, start: int, turn: int) -> _Part:
        self.wait_for_writes(turn)
        if self._size:  # The step has left free pages, and state that is new leaves gaps.
            self._gaps.watch(0, 0)
        views = {key: update.part(whole, start) for key, whole in update.tensors.items()}
        for at, view in enumerate(views.values()):
            if store_of(view):
                self._mover.load((turn, at), view)
        return _Part(update, start, turn, views)

    def run(self, fetched: _Part) -> None:
        update, start, turn, views = fetched
        given = {
            key: self._mover.wait((turn, at)) if store_of(view) else view
            for at, (key, view) in enumerate(views.items())
        }
        part = given[_WEIGHT].detach().requires_grad_()
        part.grad_dtype, part.grad = None, given[_GRADIENT]
        self._states[part] = {
            key: given[key] if key in given else update.own(entry, part)
            for key, entry in update.before.items()
        }
        try:
            self._step(update.parameter, part)
        finally:
            state, part.grad = self._states.pop(part), None
        self._put(turn, _WEIGHT, part.detach(), views[_WEIGHT])
        for key, entry in state.items():
            if is_elementwise(entry):
                self._put(turn, key, entry, update.part(update.holder(key, entry), start))
            else:
                update.keep(key, entry)
        if start == update.starts()[-1]:
            if update.after:
                self._states[update.parameter].update(update.after)
            update.parameter.grad = None
            torch.autograd.graph.increment_version(update.parameter)

    def _put(self, turn: int, key: Hashable, source: Tensor, target: Tensor) -> None:
        if store_of(target):
            self._writes[turn].append(slot := ("write", turn, key))
            self._mover.send(slot, source, target)
        elif source.data_ptr() != target.data_ptr():
            target.copy_(source)


def is_elementwise(entry: Any) -> TypeGuard[Tensor]:
    return isinstance(entry, Tensor) and entry.dim() > 0 and entry.layout is torch.strided


def has_layout(tensor: Tensor, kind: TensorType) -> bool:
    """Whether the elements of `tensor` lie in memory as those of `kind` do."""
    return TensorType.of(tensor)._replace(dtype=kind.dtype).same_layout(kind)
