"""The floor under a step's time: its products, convolutions and attention, whole and run once."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.peers import Step
from benchmarks.workloads import Workload

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "_grouped_mm", "convolution", "convolution_backward")


class _Collector(TorchDispatchMode):
    """Lists eager's heavy calls. Those with operands of the same types share one set of them."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], object]] = []
        self._known: dict[Hashable, Callable[[], object]] = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name in _PRODUCTS or "scaled_dot_product" in name:
            leaves = tree_leaves((args, kwargs))
            key = (func, *((x.shape, x.stride()) if torch.is_tensor(x) else x for x in leaves))
            if key not in self._known:
                own_args, own_kwargs = tree_map_only(torch.Tensor, torch.detach, (args, kwargs))
                self._known[key] = partial(func, *own_args, **own_kwargs)
            self.calls.append(self._known[key])
        return func(*args, **kwargs)


def floor(workload: Workload) -> Step:
    with _Collector() as collector:
        workload.step()
    workload.model.zero_grad()

    def step() -> None:
        for call in collector.calls:
            call()

    return step
