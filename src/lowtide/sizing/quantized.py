"""A stand-in for a base model that bitsandbytes has quantised."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_BLOCK = 64
"""So many 4-bit weights share one float32 scale. 8-bit weights have one for each row."""


class _QuantizedLinear(nn.Linear):
    """Like the real layer, it makes a full-precision weight for a moment, each time it runs."""

    bits: int

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype), self.bias)


def quantize(model: nn.Module, bits: int) -> None:
    """Swap the frozen linear layers of a model on the meta device, but for its output layer."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    for module in model.modules():
        if type(module) is nn.Linear and module is not head and not module.weight.requires_grad:
            module.__class__, vars(module)["bits"] = _QuantizedLinear, bits
            module.weight = nn.Parameter(module.weight.to(torch.int8), requires_grad=False)


def stored_bytes(model: nn.Module) -> int:
    """The bytes of the weights and buffers, with the stand-ins counted as the real layers."""
    total = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    for layer in model.modules():
        if isinstance(layer, _QuantizedLinear):
            count = layer.weight.numel()
            total += 4 * len(layer.weight) if layer.bits == 8 else 4 * count // _BLOCK - count // 2
    return total
