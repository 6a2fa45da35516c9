"""Hugging Face's Trainer, with each training step planned by lowtide."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor, nn

from lowtide.api.step import TrainStep
from lowtide.compiler.options import Options
from lowtide.compiler.plan import Plan
from lowtide.errors import ArgumentError
from lowtide.runtime.loss import default_loss

__all__ = ["Trainer"]

_DEFAULTS: dict[str, Any] = {"memory": "auto", "fuse": "auto", "exact": False, "find_nan": False}


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` that also takes `memory`, `fuse`, `exact` and `find_nan`.

    A class that overrides `training_step` must come before this one among the bases. If it does
    not pass these arguments on, set `lowtide_options` instead.
    """

    lowtide_options: ClassVar[dict[str, Any]] = {}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options = _DEFAULTS | self.lowtide_options
        options |= {name: kwargs.pop(name) for name in _DEFAULTS if name in kwargs}
        self._lowtide_options = Options(static=False, **options)
        bases = type(self).__mro__
        for base in bases[bases.index(Trainer) + 1 : bases.index(transformers.Trainer)]:
            if "training_step" in vars(base):  # It would find no gradients after its backward.
                raise ArgumentError(
                    f"{base.__name__} overrides training_step, and so must come first: "
                    f"class {type(self).__name__}({base.__name__}, lowtide.hf.Trainer)"
                )
        self._lowtide_options.compiler(print)  # Rejects bad options before anything loads.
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
        """The plan of the latest step, or None before the first."""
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
        """Run Trainer's own step up to its backward, so that its loss scaling still applies."""
        losses: list[Tensor] = []
        with (
            _replaced(self.accelerator, "backward", lambda loss, **_: losses.append(loss)),
            # Already run, outside the recording, since an override may generate or mix samples.
            _replaced(self, "_prepare_inputs", lambda prepared: prepared),
        ):
            super().training_step(model, inputs, num_items_in_batch)
        return losses.pop()


@contextmanager
def _replaced(owner: object, name: str, method: Callable[..., Any]) -> Iterator[None]:
    attributes = vars(owner)
    own = {name: attributes[name]} if name in attributes else {}
    attributes[name] = method
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(own)
