"""Tells whether a tensor has changed between a forward and its backward."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from weakref import WeakSet

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from lowtide import _torch
from lowtide.support.caching import BoundedCache

Stamp = tuple[object, ...]

_MOVED = "_lowtide_moved"
_writes: BoundedCache[int] = BoundedCache(1 << 14)
"""By storage, the number of the last write that bumped no version."""
_write_numbers = itertools.count(1)


def stamp(tensor: Tensor) -> Stamp:
    """A value that changes when the tensor's version, storage, strides or last write do."""
    now = _own_stamp(tensor)
    after, before = vars(tensor.untyped_storage()).get(_MOVED, (None, None))
    return before if now == after else now


def _own_stamp(tensor: Tensor) -> Stamp:
    storage = _torch.storage_id(tensor)
    return _torch.version(tensor), storage, tensor.stride(), _writes.get(storage)


@contextmanager
def stamp_kept(tensor: Tensor) -> Iterator[None]:
    """Around a move to other memory, which changes no value."""
    before = stamp(tensor)
    yield
    vars(tensor.untyped_storage())[_MOVED] = _own_stamp(tensor), before


def write_back(target: Tensor, contents: Tensor) -> None:
    """Copy `contents` into `target` without a version bump: recording did any that eager would."""
    with _torch.below_autograd():
        target.copy_(contents)
    _note_write(target)


def _note_write(tensor: Tensor) -> None:
    _writes.put(_torch.storage_id(tensor), next(_write_numbers))


@cache
def watchers_of_updates() -> WeakSet[object]:
    """While this has a member, an optimizer's step changes stamps. A fused one bumps no version."""
    watchers = WeakSet[object]()

    def after_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
        for group in optimizer.param_groups if watchers else ():
            for weight in group["params"]:
                if weight.grad is not None:
                    _note_write(weight)

    register_optimizer_step_post_hook(after_step)
    return watchers
