"""The collectives of the IR. A model's calls of `torch.distributed` are recorded as these.

Each names its process group, and waits for its result. It sends contiguous tensors, since ranks
plan apart and may lay one value out differently. For the same reason its `turn` fixes its place in
the step's order, whatever the passes do.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from lowtide._torch import c10d
from lowtide.ir.operators import Effect, Operator
from lowtide.ir.registry import primitive
from lowtide.ir.ssa import Op
from lowtide.ir.types import TensorType
from lowtide.target import allocated

Turn = tuple[int, int]
"""The pass that a collective belongs to, and its number."""
FORWARD, BACKWARD = range(2)


class Collective(NamedTuple):
    """What ranks must agree on about one call: its operator's name, and its process group's."""

    name: str
    group: str


def is_collective(op: Op) -> bool:
    return op.operator.effect is Effect.COLLECTIVE


def workspace(op: Op) -> int:
    """Room for a contiguous operand, and for gloo's own copies of the operand and the result."""
    kinds = [value.type.packed() for value in (*op.operands, *op.operands, *op.defined)]
    return sum(allocated(kind.nbytes, kind.device) for kind in kinds)


def _collective(rows: Callable[..., int] | None = None) -> Callable[..., Operator]:
    """Declare a collective whose result is like its operand, but for the number of `rows`."""

    def result_types(tensor: Any, **args: Any) -> tuple[TensorType]:
        kind = tensor.type
        first, *rest = kind.shape or (1,)
        shape = (rows(first, **args), *rest) if rows else kind.shape
        return (TensorType.contiguous(shape, kind.dtype, kind.device),)

    return primitive(effect=Effect.COLLECTIVE, gradient_slots=(), result_types=result_types)


def _packed(tensor: Tensor) -> Tensor:
    return tensor.resolve_conj().resolve_neg().contiguous()


def _rows_like(tensor: Tensor, rows: int) -> Tensor:
    return tensor.new_empty(rows, *tensor.shape[1:])


@_collective()
def all_reduce(tensor: Tensor, reduction: str, group: str, turn: Turn) -> Tensor:
    """The ranks' tensors, combined by the `ReduceOp` of that name."""
    result = tensor.new_empty(tensor.shape).copy_(tensor)
    dist.all_reduce(result, getattr(dist.ReduceOp, reduction), c10d.process_group(group))
    return result


@_collective()
def broadcast(tensor: Tensor, root: int, group: str, turn: Turn) -> Tensor:
    """The tensor of the group's rank `root`."""
    result = tensor.new_empty(tensor.shape).copy_(tensor)
    dist.broadcast(result, group=c10d.process_group(group), group_src=root)
    return result


@_collective(lambda rows, ranks, **_: rows * ranks)
def all_gather(tensor: Tensor, ranks: int, group: str, turn: Turn) -> Tensor:
    """The ranks' tensors, concatenated."""
    tensor = _packed(tensor).view(tensor.shape or 1)
    result = _rows_like(tensor, len(tensor) * ranks)
    c10d.all_gather_single(result, tensor, c10d.process_group(group))
    return result


@_collective(lambda rows, ranks, **_: rows // ranks)
def reduce_scatter(tensor: Tensor, reduction: str, ranks: int, group: str, turn: Turn) -> Tensor:
    """This rank's rows of what `all_reduce` gives."""
    result, combine = _rows_like(tensor, len(tensor) // ranks), getattr(dist.ReduceOp, reduction)
    c10d.reduce_scatter_single(result, _packed(tensor), combine, c10d.process_group(group))
    return result


@_collective(lambda rows, received, **_: sum(received))
def all_to_all(
    tensor: Tensor, received: Sequence[int], sent: Sequence[int], group: str, turn: Turn
) -> Tensor:
    """Sends so many rows to each rank, and concatenates those received."""
    result, peers = _rows_like(tensor, sum(received)), c10d.process_group(group)
    dist.all_to_all_single(result, _packed(tensor), list(received), list(sent), peers)
    return result


@_collective(lambda rows, **_: 0)
def barrier(tensor: Tensor, group: str, turn: Turn) -> Tensor:
    """Waits for all ranks. The result is empty."""
    dist.barrier(c10d.process_group(group))
    return _rows_like(tensor, 0)
