"""What lowtide needs of `torch.distributed` that is private, or named differently by version."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_C: Any = torch._C


def ddp_begin(wrapper: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    args, kwargs = wrapper._pre_forward(*args, **kwargs)
    return args, kwargs


def ddp_end(wrapper: Any, output: Tensor) -> Tensor:
    return wrapper._post_forward(output)


def process_group(named: Any) -> Any:
    """The group for its name, or for what the dispatcher passes."""
    if isinstance(named, str):
        return _C._distributed_c10d._resolve_process_group(named)
    return named if isinstance(named, dist.ProcessGroup) else dist.ProcessGroup.unbox(named)


def reduction_name(given: Any) -> str:
    """The `ReduceOp` that the dispatcher passes, or that a functional collective spells."""
    return given.upper() if isinstance(given, str) else dist.ReduceOp.RedOpType(given.op()).name


def finished_work(result: Any) -> Any:
    """A `Work` that need not be waited for, as a dispatched op returns it."""
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return _C._distributed_c10d._create_work_from_future(future).boxed()


def all_gather_single(*args: Any) -> None:
    getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(*args)


def reduce_scatter_single(*args: Any) -> None:
    getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(*args)


def start_all_gather(backend: Any, result: Tensor, own: Tensor) -> Any:
    return backend._allgather_base(result, own)


def start_reduce_scatter(backend: Any, result: Tensor, terms: Tensor) -> Any:
    return backend._reduce_scatter_base(result, terms)


def timeout_seconds(group: Any, device: torch.device) -> float:
    """The `timeout` that a process group was made with."""
    try:
        return group._get_backend(device).options._timeout.total_seconds()
    except (AttributeError, RuntimeError):  # A backend written in Python has no options.
        return dist.default_pg_timeout.total_seconds()
