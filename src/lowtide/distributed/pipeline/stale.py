"""Frees a rank's copies of other ranks' weights once those change, so that no old value is read."""

from __future__ import annotations

from contextlib import suppress
from functools import cache
from weakref import WeakSet

from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from lowtide import _torch
from lowtide.errors import ArgumentError
from lowtide.ir import TensorType
from lowtide.offload.absent import absent, has_data
from lowtide.offload.stored import become
from lowtide.parameters.table import Parameters


class Copies:
    """The weights that only other ranks hold. They are taken to change when this rank's own do."""

    def __init__(self, table: Parameters) -> None:
        self._table = table
        self._others = [p.tensor for p in table.params if not (table.holds(p) or p.sharded)]
        self._own = {id(param.tensor): param.tensor for param in table.held()}
        self._versions: list[int] = []
        _watched().add(self)

    def drop(self, frozen_too: bool = False) -> None:
        """With `frozen_too` it also frees shards, and must be called while the step has them."""
        table = self._table
        shards = [p.stored for p in table.params if frozen_too and p.sharded and not table.holds(p)]
        for tensor in (*self._others, *shards):
            if (tensor.requires_grad or frozen_too) and has_data(tensor):
                tensor.grad = None
                with suppress(ArgumentError):  # A profiler holds it. The next update tries again.
                    become(tensor, absent(TensorType.of(tensor)))

    def drop_if_written(self) -> None:
        """Notice an update that went through no optimizer."""
        versions = [_torch.version(tensor) for tensor in self._own.values()]
        if self._versions and versions != self._versions:
            self.drop()
        self._versions = versions

    def after_step(self, optimizer: Optimizer) -> None:
        if any(id(p) in self._own for group in optimizer.param_groups for p in group["params"]):
            self.drop()


@cache
def _watched() -> WeakSet[Copies]:
    watched = WeakSet[Copies]()

    def after_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
        for copies in list(watched):
            copies.after_step(optimizer)

    register_optimizer_step_post_hook(after_step)
    return watched
