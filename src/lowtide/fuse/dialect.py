"""What fusion does differently on each kind of device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lowtide.ir import Op, Operator, Program, Value


@dataclass(frozen=True, eq=False)
class Dialect:
    """How regions are written for one backend's compiler. The defaults suit any device."""

    channels_last_dtypes: tuple[torch.dtype, ...] = ()
    """The dtypes in which convolutions are faster with the channels last."""
    spellings: Mapping[Operator, Callable[..., Tensor]] = field(default_factory=dict)
    """Faster implementations of some fusible ops. Each takes the op's arguments by name."""
    admits: Callable[[Op], bool] = lambda op: True
    """Whether the backend compiles this op correctly, so that it may be fused."""
    read_as: Callable[[Program, Value], torch.dtype | None] = lambda region, value: None
    """Another dtype under which a region's kernel should load this input, if any."""
    assumes_alignment: bool = True
    """Whether a kernel is compiled for operands that begin where their storages do."""
