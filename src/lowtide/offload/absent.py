"""`Absent`, which stands for a weight that has no data yet, or none on this rank."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from lowtide import _torch
from lowtide.errors import ArgumentError
from lowtide.ir import TensorType


class Absent(Tensor):
    """A meta tensor's stand-in. It has no data, but reports a real device so it can be recorded."""

    plain_class: type[Tensor] = Tensor
    records_as_plain = True
    __torch_function__ = _torch.disabled_torch_function

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        aten = torch.ops.aten
        if func is aten.detach.default or (
            func is aten.view.default and args[0].shape == (*args[1],)
        ):
            return absent(TensorType.of(args[0]))
        raise _without_data(f"{func} reads")

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise _without_data("cannot save")

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Absent({TensorType.of(self)})"


def _without_data(what: str) -> ArgumentError:
    return ArgumentError(
        f"{what} a model tensor that has no data on this rank. Either it was built on the meta "
        "device and step.load has not run yet, or it belongs to another rank of a pipeline: use "
        "step.evaluate, step.state_dict and step.save."
    )


def absent(kind: TensorType) -> Absent:
    options = {"strides": kind.strides, "dtype": kind.dtype, "device": kind.device}
    return _torch.make_wrapper(Absent, kind.shape, **options)


def has_data(tensor: Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, Absent))


def check_present(tensors: Collection[Tensor], allows_meta: bool = True) -> None:
    """Refuse to train on tensors without data. A dry run, with all of them on meta, may go on."""
    on_meta = sum(tensor.is_meta for tensor in tensors)
    is_dry_run = allows_meta and on_meta == len(tensors)
    if any(isinstance(t, Absent) for t in tensors) or (on_meta and not is_dry_run):
        raise ArgumentError(
            "the model was built on the meta device and has no weights yet: call "
            "step.load(path), which in a pipeline comes after step.prepare. Or an earlier pipeline "
            "has freed other ranks' weights: load what that step has saved"
        )
