"""Keeps Trainer's loop from waiting for a GPU, so that recording hides behind the last step."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import transformers
from accelerate.data_loader import DataLoaderShard
from torch import Tensor

from lowtide import _torch
from lowtide.support.patching import replaced

_SEE_THE_BATCH = ("training_step", "get_batch_samples", "_prepare_inputs", "_prepare_input")


class AsynchronousTrainer(transformers.Trainer):
    """Leaves batches on the host until the step, and filters losses on the device.

    It does neither if another class has a method that would see a batch or a loss on its way.
    """

    _is_training = False

    @property
    def _runs_ahead(self) -> bool:
        methods = (getattr(type(self), name) for name in _SEE_THE_BATCH)
        is_alone = all(m.__module__.startswith(("transformers.", "lowtide.")) for m in methods)
        return is_alone and self._is_training and self.args.device.type != "cpu"

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with replaced(self, "_is_training", True):
            return super().train(*args, **kwargs)

    def get_train_dataloader(self) -> Any:
        loader = super().get_train_dataloader()
        if self._runs_ahead and isinstance(loader, DataLoaderShard):
            loader.device = None
        return loader

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        if self._runs_ahead:
            batch_samples = [
                {key: moved(item, device) if "labels" in key else item for key, item in b.items()}
                for b in batch_samples
            ]
        return super()._get_num_items_in_batch(batch_samples, device)

    def _before_the_step(self, inputs: Any) -> Any:
        """`_prepare_inputs`. Integers stay on the host, where the model's checks can read them."""
        if not (self._runs_ahead and inputs):
            return self._prepare_inputs(inputs)
        return moved(inputs, self.args.device, floats_only=True)

    def _in_the_step(self, inputs: Any) -> Any:
        return moved(inputs, self.args.device) if self._runs_ahead else inputs

    def _for_the_log(self, loss: Tensor) -> Tensor:
        if not (self._runs_ahead and self.args.logging_nan_inf_filter):
            return loss
        filtered = loss.as_subclass(_FilteredLoss)
        filtered.steps = 1 + self.state.global_step - self._globalstep_last_logged
        return filtered


def moved(data: Any, device: torch.device, floats_only: bool = False) -> Any:
    if isinstance(data, Mapping):
        kind: Any = type(data)
        return kind({key: moved(item, device, floats_only) for key, item in data.items()})
    if isinstance(data, tuple | list):
        return type(data)(moved(item, device, floats_only) for item in data)
    if isinstance(data, Tensor) and (data.is_floating_point() or not floats_only):
        return data.to(device, non_blocking=True)
    return data


class _FilteredLoss(Tensor):
    """A loss that passes Trainer's check for NaN unread. Adding it applies the same filter."""

    steps: int
    """Since the last log, this one included."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.isnan, torch.isinf):
            return False
        with _torch.no_subclass_functions():
            if func in (Tensor.add, Tensor.add_) and isinstance(loss := args[1], cls):
                return func(args[0], torch.where(loss.isfinite(), loss, args[0] / loss.steps))
            return func(*args, **kwargs or {})
