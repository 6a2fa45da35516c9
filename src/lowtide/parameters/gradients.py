"""Sends gradients to where their weights live."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from lowtide.ir import TensorType
from lowtide.ir.requests import Send
from lowtide.offload import Mover, store_of


class Sender:
    """Serves the `Send` requests of one step. It notes any `norms` by their weights' ids."""

    def __init__(self, receivers: Sequence[Tensor], norms: dict[int, Tensor] | None) -> None:
        self._receivers, self._norms = receivers, norms
        self._sent: list[tuple[Tensor, Tensor]] = []

    def send(
        self, mover: Mover, request: Send, gradient: Tensor, total: Tensor | None = None
    ) -> None:
        weight = self._receivers[request.receiver]
        if total is None:
            store = store_of(weight)
            assert store
            backing = store.empty(TensorType.of(weight), source=gradient)
        else:
            gradient, backing = total.add_(gradient), weight.grad  # type: ignore[assignment]
        if self._norms is not None:
            self._norms[id(weight)] = torch.linalg.vector_norm(gradient)
        mover.send(request, gradient, backing)
        self._sent.append((weight, backing))

    def finish(self) -> None:
        """Set each `.grad`, once all have arrived."""
        for weight, backing in self._sent:
            weight.grad = backing
        self._sent.clear()
