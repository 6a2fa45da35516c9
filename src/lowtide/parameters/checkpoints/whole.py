"""The state of a model that is no pipeline: in one process, under DDP, or sharded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lowtide.errors import ArgumentError
from lowtide.ir.placement import result_device
from lowtide.offload import store_of
from lowtide.offload.absent import check_present
from lowtide.offload.disk import check_sources
from lowtide.offload.stored import backing_of
from lowtide.parameters.checkpoints import loading, saving
from lowtide.parameters.checkpoints.ownership import Ownership
from lowtide.parameters.fsdp.weights import ShardedWeight
from lowtide.parameters.optimizer.in_step import InStepOptimizer
from lowtide.parameters.placement import Placement
from lowtide.parameters.table import Weights
from lowtide.ranks.transport import Links

_WAIT_SECONDS = 1800


class WholeState:
    """Saves and loads as a pipeline of one stage would, so that each opens the other's files."""

    def __init__(
        self,
        weights: Weights,
        optimizer: Optimizer | None,
        updates: InStepOptimizer | None,
        ranks: Sequence[int],
        sharded: Sequence[ShardedWeight] = (),
    ) -> None:
        """`optimizer` is saved or loaded, and `updates` is the step's own."""
        self._weights, self._optimizer, self._updates = weights, optimizer, updates
        groups = optimizer.param_groups if optimizer else []
        weights.include((), [parameter for group in groups for parameter in group["params"]])
        if not self._weights.roots:
            raise ArgumentError(
                "the model is a function, and no module that it calls is known yet: call "
                "step.prepare(...) with a batch first"
            )
        ranks = [rank for row in sharded[0].grid() for rank in row] if sharded else ranks
        links, self._sharded = Links([[rank] for rank in ranks], _WAIT_SECONDS), sharded
        holders = [[0]] * len(self._weights.names)
        self._ownership = Ownership(self._weights, holders, [0], links, True, sharded)

    def state_dict(self) -> dict[str, Any]:
        """Either all its tensors are the model's own, or all that can change are copies."""
        entries = self._weights.entries()
        tensors = {id(each): each for each in entries.values() if isinstance(each, Tensor)}
        links, sharded, on_host = self._ownership.links, self._ownership.sharded, {}
        if sharded:
            links.each("gathering the weights", lambda _: check_present(tensors.values(), False))
        check_sources(set(map(store_of, tensors.values())))
        is_live = not sharded and all(backing_of(tensor).is_cpu for tensor in tensors.values())
        for key, tensor in tensors.items():
            is_constant = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
            own = backing_of(tensor).detach().to("cpu", copy=not (is_live or is_constant))
            on_host[key] = self._gathered(sharded[key], own) if key in sharded else own
        if sharded and links.rank != links.everyone[0]:
            return {}
        return {name: on_host.get(id(each), each) for name, each in entries.items()}

    def _gathered(self, weight: ShardedWeight, shard: Tensor) -> Tensor:
        """The whole weight on the first rank, and nothing on the others."""
        links, layout, row = self._ownership.links, weight.layout, weight.grid()[0]
        what, shard = f"to gather {weight.name}", shard.contiguous()
        if links.rank != row[0]:
            links.spread([shard], [links.rank, row[0]] if links.rank in row else row[:1], what)
            return shard.new_empty(0)
        pieces = shard.expand(len(row), *shard.shape).contiguous()
        for rank, piece in zip(row[1:], pieces[1:]):
            links.spread([piece], [rank, row[0]], what)
        layout.unpack(pieces, whole := shard.new_empty(layout.whole.shape))
        return whole

    def save(self, path: Any, extra: Any) -> None:
        if any(tensor.is_meta for tensor in self._weights.tensors):
            raise ArgumentError("the model is on the meta device, and has no weights to save")
        saving.save(self._ownership, path, self._optimizer, extra, self._updates)

    def load(
        self,
        path: Any,
        device: torch.device | str | None,
        is_strict: bool,
        placement: Placement | None,
    ) -> Any:
        real = [tensor for tensor in self._weights.tensors if not tensor.is_meta]
        if self._sharded:
            device = self._sharded[0].managed.device
        elif device is None:
            accelerator = torch.accelerator.current_accelerator(check_available=True)
            device = result_device(real) if real else accelerator or "cpu"
        self._weights.leave_meta(device := torch.empty(0, device=device).device)  # With its index.
        if placement:
            placement.add(self._weights.roots.values())
            placement.settle(device)
        optimizers = self._optimizer, self._updates
        return loading.load(self._ownership, path, *optimizers, is_strict, placement)
