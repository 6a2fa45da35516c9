"""Supports models wrapped in `DistributedDataParallel`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lowtide._torch import c10d


class Replicas:
    """Runs a DDP wrapper's work before and after the recorded forward. False without a wrapper.

    DDP's hooks then see each gradient arrive in `.grad`, and reduce it while the backward goes on.
    """

    def __init__(self, model: Any) -> None:
        self._wrapper = model if isinstance(model, DistributedDataParallel) else None
        self.module = model.module if self._wrapper else model

    def __bool__(self) -> bool:
        return self._wrapper is not None

    @property
    def ranks(self) -> list[int]:
        return dist.get_process_group_ranks(self._wrapper.process_group) if self._wrapper else [0]

    def no_sync(self) -> AbstractContextManager[None]:
        return self._wrapper.no_sync() if self._wrapper else nullcontext()

    def begin(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        return c10d.ddp_begin(self._wrapper, args, kwargs) if self._wrapper else (args, kwargs)

    def expect_backward(self, loss: Tensor) -> Tensor:
        return c10d.ddp_end(self._wrapper, loss) if self._wrapper else loss
