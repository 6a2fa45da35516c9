"""Hugging Face's Trainer, with each training step planned by lowtide."""

from __future__ import annotations

from typing import Any

import torch
import transformers
from torch import Tensor, nn

from lowtide.driver.loss import default_loss
from lowtide.driver.options import Options
from lowtide.driver.plan import Plan
from lowtide.driver.step import TrainStep
from lowtide.errors import ArgumentError

__all__ = ["Trainer"]


class Trainer(transformers.Trainer):
    """Takes Trainer's arguments, and those of `lowtide.train_step` that are named here.

    To add it to a subclass: `class Lean(lowtide.hf.Trainer, SFTTrainer)`.
    """

    def __init__(
        self,
        *args: Any,
        memory: int | str = "auto",
        fuse: bool | str = "auto",
        exact: bool = False,
        find_nan: bool = False,
        **kwargs: Any,
    ) -> None:
        self._lowtide_options = Options(memory, fuse, exact, False, find_nan)
        self._lowtide_options.compiler(print)  # A bad option is named before anything loads.
        self._lowtide_step: TrainStep | None = None
        super().__init__(*args, **kwargs)
        unsupported = {
            "DeepSpeed": self.is_deepspeed_enabled,
            "FSDP": self.is_fsdp_enabled,
            "DataParallel; start one process for each GPU with torchrun": self.args.n_gpu > 1,
            "torch_compile=True": self.args.torch_compile,
            "an optimizer that runs the backward itself": "lomo" in self.args.optim,
        }
        for what in (what for what, is_on in unsupported.items() if is_on):
            raise ArgumentError(f"lowtide's Trainer does not work with {what}")

    @property
    def plan(self) -> Plan | None:
        """The plan last used."""
        return self._lowtide_step.plan if self._lowtide_step else None

    def training_step(
        self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None
    ) -> Tensor:
        step, scaler = self._lowtide_step, self.accelerator.scaler
        if step is None or step.model is not model:
            step = TrainStep(model, default_loss, None, self._lowtide_options, self._loss_of)
            self._lowtide_step = step
        model.train()
        if callable(to_training := getattr(self.optimizer, "train", None)):
            to_training()  # A schedule-free optimizer changes the weights here.
        step.loss_scale = 1 / self.accelerator.gradient_accumulation_steps
        if scaler is not None:
            step.loss_scale = scaler.scale(torch.tensor(step.loss_scale, device=self.args.device))
        return step(self._prepare_inputs(inputs), num_items_in_batch)

    def _loss_of(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any) -> Tensor:
        """Trainer's own step up to its backward, so that all its ways to scale a loss hold."""
        losses: list[Tensor] = []
        self.accelerator.backward = lambda loss, **_: losses.append(loss)
        try:
            super().training_step(model, inputs, num_items_in_batch)
        finally:
            del self.accelerator.backward
        if len(losses) != 1:
            raise ArgumentError(f"training_step must call backward once, not {len(losses)} times")
        return losses.pop()
