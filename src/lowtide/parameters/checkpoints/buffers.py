"""Rebuilds the buffers of a meta-device model that no checkpoint holds, such as rotary tables."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from lowtide import _torch
from lowtide.errors import ArgumentError
from lowtide.ir import TensorType
from lowtide.offload.absent import Absent
from lowtide.offload.stored import become
from lowtide.parameters.table import Parameters


def rebuild_buffers(table: Parameters, stored: Collection[int]) -> None:
    """Fill absent buffers that are not `stored`, by `_init_weights` or `reset_parameters`."""
    for prefix, root in table.roots.items():
        for path, module in root.named_modules():
            own = dict(module.named_buffers(recurse=False))
            lost = {k: t for k, t in own.items() if isinstance(t, Absent) and id(t) not in stored}
            if not lost:
                continue
            parents = [
                root.get_submodule(path.rsplit(".", i)[0]) for i in range(path.count(".") + 1)
            ]
            setters = [
                owner._init_weights for owner in (*parents, root) if hasattr(owner, "_init_weights")
            ]
            # Initialise from zeros and from ones: a buffer that was really set comes out equal.
            outcomes = [_set(module, lost, setters[:1], flag) for flag in (False, True)]
            for name, tensor in lost.items():
                first, second = (outcome[name] for outcome in outcomes)
                if not torch.equal(first, second):
                    full_name = prefix + f"{path}.{name}".lstrip(".")
                    raise ArgumentError(
                        f"the buffer {full_name} was built on the meta device and is not "
                        "in the checkpoint. Give its module a reset_parameters() that sets it, or "
                        "build that buffer on a real device."
                    )
                become(tensor, first)


def _set(
    module: Any, lost: Mapping[str, Tensor], setters: list[Any], flag: bool
) -> dict[str, Tensor]:
    """What the module's initialisation leaves in the `lost` buffers."""
    stand_in = _blank(module, flag)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        if setters:
            setters[0](stand_in)
        elif hasattr(stand_in, "reset_parameters"):
            stand_in.reset_parameters()
    made = {name: getattr(stand_in, name) for name in lost}
    return {name: TensorType.of(t).empty().copy_(made[name]) for name, t in lost.items()}


def _blank(module: Any, flag: bool) -> Any:
    """A copy of `module` that is safe to initialise. Its buffers are filled with `flag`."""
    vars(stand_in := object.__new__(type(module))).update(vars(module))
    for table in _torch.MODULE_TABLES:
        vars(stand_in)[table] = dict(vars(module)[table])
    for name, child in module.named_children():
        setattr(stand_in, name, _blank(child, flag))
    for name, parameter in module.named_parameters(recurse=False):
        setattr(stand_in, name, torch.nn.Parameter(torch.empty(parameter.shape, device="meta")))
    for name, buffer in module.named_buffers(recurse=False):
        setattr(stand_in, name, TensorType.of(buffer).empty().fill_(flag))
    return stand_in
