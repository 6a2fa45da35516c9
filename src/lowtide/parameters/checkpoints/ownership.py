"""Operations on weights that are spread over ranks: syncing copies, clipping and gathering."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from lowtide import _torch
from lowtide.ir import TensorType
from lowtide.offload.absent import check_present
from lowtide.parameters.fsdp.weights import ShardedWeight
from lowtide.parameters.table import Weights
from lowtide.ranks.transport import Links


class Ownership:
    """The stages (`holders`) and ranks (`sharers`) of each weight. The first rank's copy leads."""

    def __init__(
        self,
        weights: Weights,
        holders: Sequence[Sequence[int]],
        placement: Sequence[int],
        links: Links,
        copies_agree: bool = False,
        sharded: Sequence[ShardedWeight] = (),
    ) -> None:
        """Of the `sharded` weights, `weights` has the shards. Each of the first replica's leads."""
        self.sharded = {id(weight.shard): weight for weight in sharded}
        self.weights, self.holders, self.placement, self.links = weights, holders, placement, links
        self._copies_agree = copies_agree
        positions = [sorted({self.placement[s] for s in stages}) for stages in self.holders]
        self.sharers = [[ranks[i] for ranks in links.grid for i in own] for own in positions]
        self.held = [number for number, ranks in enumerate(self.sharers) if links.rank in ranks]
        first_replica = sharded[0].grid()[0] if sharded else []

        def leaders(number: int) -> Sequence[int]:
            if id(tensor := weights.tensors[number]) in self.sharded:
                return first_replica
            is_own = sharded and tensor.requires_grad  # No rank averages its gradients.
            return self.sharers[number] if is_own else self.sharers[number][:1]

        self.led = [number for number in self.held if links.rank in leaders(number)]
        self._is_ready = False

    def make_ready(self) -> None:
        """Before the first use, make all copies of a weight or buffer equal, as DDP does."""
        if self._is_ready:
            return
        weights, links = self.weights, self.links
        own = {weights.names[n]: weights.tensors[n] for n in self.held} | weights.buffers()

        links.each("looking for its weights", lambda _: check_present(own.values()))
        if self._copies_agree:
            return
        with links.running(lambda: "copying shared weights"), _torch.plain_dispatch():
            for number in self.held:
                links.spread([weights.tensors[number]], self.sharers[number], "to copy a weight")
            # Skip placeholders: the step being recorded replaced those buffers and will share them.
            buffers = [
                t for t in weights.buffers().values() if type(t) is Tensor and not t.is_sparse
            ]
            links.spread(buffers, links.everyone, "to copy the buffers")
        self._is_ready = True

    def clip(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clip the gradients of every rank's `parameters` by the norm of them all."""
        chosen, tensors = set(map(id, parameters)), self.weights.tensors
        led, held = (
            [tensors[n] for n in own if id(tensors[n]) in chosen] for own in (self.led, self.held)
        )

        def own_norm(position: int) -> float | None:
            gradients = [tensor.grad for tensor in led if tensor.grad is not None]
            norms = [torch.linalg.vector_norm(each, norm_type).double().cpu() for each in gradients]
            return float(torch.linalg.vector_norm(torch.stack(norms), norm_type)) if norms else None

        norms = [
            each for each in self.links.each("clipping gradients", own_norm) if each is not None
        ]
        total = torch.linalg.vector_norm(
            torch.tensor(norms or [0.0], dtype=torch.float64), norm_type
        )
        torch.nn.utils.clip_grads_with_norm_(held, max_norm, total)
        return total.float()

    def gather(self) -> dict[str, Any]:
        self.make_ready()
        links, weights, first = self.links, self.weights, self.links.everyone[0]
        copies: dict[int, Tensor] = {}
        with links.running(lambda: "gathering the weights"), torch.no_grad():
            for tensor, (source, *_) in zip(weights.tensors, self.sharers):
                if links.rank in (first, source):
                    copy = (
                        TensorType.of(tensor).packed()._replace(device=torch.device("cpu")).empty()
                    )
                    if links.rank == source:
                        copy.copy_(tensor)
                    links.spread([copy], list(dict.fromkeys([source, first])), "to send a weight")
                    copies |= {id(tensor): copy} if links.rank == first else {}
        if links.rank != first:
            return {}
        for entry in weights.entries().values():
            if isinstance(entry, Tensor) and id(entry) not in copies:
                copies[id(entry)] = entry.detach().to("cpu", copy=True)
        return {name: copies.get(id(entry), entry) for name, entry in weights.entries().items()}
