"""What Trainer needs for a model that its user has put under `fully_shard`."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.trainer import OPTIMIZER_NAME

from lowtide._torch import fsdp
from lowtide.api.step import TrainStep
from lowtide.errors import ArgumentError
from lowtide.runtime.loss import default_loss
from lowtide.runtime.step import Step
from lowtide.support.patching import replaced

_FOLDER = "lowtide"
"""In a checkpoint: the shards of the weights and of the optimizer's state."""


class ShardedTrainer(transformers.Trainer):
    """Keeps Accelerate from wrapping such a model in DDP, and saves and resumes it.

    A model that Accelerate or Transformers has sharded is left to them in both respects.
    """

    model: Any
    _lowtide: Step

    @property
    def _is_sharded_by_hand(self) -> bool:
        is_theirs = getattr(self, "is_distributed_loading_by_transformers", False)
        return bool(fsdp.units_among(self.model.modules())) and not (
            is_theirs or self.is_fsdp_enabled
        )

    def _adopt_sharded_model(self) -> None:
        self._lowtide.add([self.model, getattr(self, "ref_model", None)])
        if not self._is_sharded_by_hand:
            return
        if self.args.save_on_each_node:
            raise ArgumentError(
                "a sharded model is saved to one shared disk: drop save_on_each_node"
            )
        self._lowtide.takeover.reshard()  # An optimizer must get the DTensors.
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad and not fsdp.is_dtensor(parameter):
                raise ArgumentError(
                    f"{name} is trained but not sharded, so no rank would average its gradients. "
                    "Call fully_shard on the root module, after adding any adapters."
                )
        prepare = self.accelerator.prepare_model
        self.accelerator.prepare_model = partial(_unwrapped, prepare)

    def _state(self) -> TrainStep:
        return TrainStep(self._lowtide, self.model, default_loss)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        save: Callable[..., None] = self._save
        if _internal_call and output_dir and self.args.should_save:  # An earlier run's, if any.
            shutil.rmtree(Path(output_dir, _FOLDER), ignore_errors=True)
        if self._is_sharded_by_hand:
            save = partial(save, state_dict=self._state().state_dict())
        with replaced(self, "_save", save):
            super().save_model(output_dir, _internal_call)
        is_loaded_later = self.args.save_only_model and self.args.load_best_model_at_end
        if self._is_sharded_by_hand and is_loaded_later and _internal_call and output_dir:
            # The other file may be an adapter's.
            self._state().save(Path(output_dir, _FOLDER), weights_only=True)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._is_sharded_by_hand:
            return super()._save_optimizer_and_scheduler(output_dir)
        self._state().save(Path(output_dir, _FOLDER), unwrapped_optimizer(self))
        with replaced(self.optimizer, "state_dict", dict):
            return super()._save_optimizer_and_scheduler(output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        if not self._is_sharded_by_hand:
            return super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)
        shards = Path(resume_from_checkpoint, _FOLDER)
        self._state().load(shards if shards.is_dir() else resume_from_checkpoint, weights_only=True)
        return None

    def _load_best_model(self) -> None:
        if not self._is_sharded_by_hand:
            return super()._load_best_model()
        return self._load_from_checkpoint(str(self.state.best_model_checkpoint))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if not (checkpoint and Path(checkpoint, OPTIMIZER_NAME).exists()):
            return super()._load_optimizer_and_scheduler(checkpoint)
        if (shards := Path(checkpoint, _FOLDER)).is_dir() and _is_empty(checkpoint):
            self._state().load(shards, unwrapped_optimizer(self))
            with replaced(self.optimizer, "load_state_dict", lambda _: None):
                return super()._load_optimizer_and_scheduler(checkpoint)
        if self._is_sharded_by_hand:
            raise ArgumentError(
                f"the optimizer state in {checkpoint} is of a model that was not sharded. To start "
                "from its weights, load them before fully_shard, and do not resume."
            )
        return super()._load_optimizer_and_scheduler(checkpoint)


def _is_empty(checkpoint: str) -> bool:
    """Whether Trainer's own file leaves the optimizer's state to the shards beside it."""
    return not torch.load(Path(checkpoint, OPTIMIZER_NAME), "meta", weights_only=True, mmap=True)


def unwrapped_optimizer(trainer: transformers.Trainer) -> Any:
    return getattr(trainer.optimizer, "optimizer", trainer.optimizer)


def _unwrapped(
    prepare: Callable[..., nn.Module], model: nn.Module, *args: Any, **kwargs: Any
) -> nn.Module:
    """Accelerate's `prepare_model`. In evaluation mode it only adds autocast."""
    if fsdp.units_among(model.modules()):
        return prepare(model, device_placement=False, evaluation_mode=True)
    return prepare(model, *args, **kwargs)
