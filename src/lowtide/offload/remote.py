"""`Remote`, which stands for a whole weight while a step has only this rank's shard of it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lowtide import _torch
from lowtide.errors import ArgumentError
from lowtide.ir import TensorType, operator
from lowtide.offload.store import Source, store_of


class Remote(Tensor):
    """A tensor without data, which a step's plan loads from its `source`. A view has none."""

    source: Source | None
    records_as_plain = is_remote = True
    __torch_function__ = _torch.disabled_torch_function

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.ops.aten.detach.default:
            return remote(TensorType.of(args[0]), args[0].source)
        if operator(func).view_of and isinstance(base := args[0], Remote):
            blank = TensorType.of(base)._replace(device=torch.device("meta")).empty()
            views, layout = _torch.tree_flatten(func(blank, *args[1:], **kwargs or {}))
            kinds = (TensorType.of(each)._replace(device=base.device) for each in views)
            return _torch.tree_unflatten([remote(kind, None) for kind in kinds], layout)
        raise ArgumentError(
            f"{func} reads a sharded weight, or a view of one, that a step's forward has kept. "
            "It is whole only within the step: keep a clone of it instead."
        )

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Remote({TensorType.of(self)})"


def remote(kind: TensorType, source: Source | None) -> Remote:
    options = {"strides": kind.strides, "dtype": kind.dtype, "device": kind.device}
    tensor = _torch.make_wrapper(Remote, kind.shape, **options)
    tensor.source = source
    return tensor


def source_of(tensor: Tensor) -> Source | None:
    """Where a step loads `tensor` from, or None if it is on its device."""
    return tensor.source if isinstance(tensor, Remote) else store_of(tensor)
