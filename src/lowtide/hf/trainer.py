"""Hugging Face's Trainer, with each training step planned by lowtide."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial, wraps
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor, nn

from lowtide._torch import fsdp
from lowtide.api.forward import without_gradients
from lowtide.api.step import TrainStep
from lowtide.compiler.options import Options
from lowtide.compiler.plan import Plan
from lowtide.errors import ArgumentError
from lowtide.hf.patching import (
    gathering_at_once,
    without_checkpointing,
    without_offloaded_activations,
)
from lowtide.hf.sharded import ShardedTrainer, unwrapped_optimizer
from lowtide.hf.trl import plain_output_layer
from lowtide.parameters.fsdp.takeover import Sharding
from lowtide.parameters.optimizer.in_step import InStepOptimizer
from lowtide.parameters.placement import Placement, residents_for
from lowtide.record.state.process import is_recording
from lowtide.runtime.loss import default_loss
from lowtide.support.interrupts import cleanly_interruptible
from lowtide.support.patching import replaced

OPTIONS: dict[str, Any] = {
    "memory": "auto",
    "device_memory": None,
    "offload": None,
    "fuse": "auto",
    "exact": False,
    "find_nan": False,
}
_PASSES = ("compute_loss", "compute_ref_log_probs", "_get_per_token_logps_and_entropies")
"""The methods of Trainer and of TRL's trainers that run a model, at times without gradients."""


class Trainer(ShardedTrainer):
    """A `transformers.Trainer` that also takes these options of `train_step`: `memory`,
    `device_memory`, `offload`, `fuse`, `exact` and `find_nan`.

    A class that overrides `training_step` must come before this one among the bases. If it does
    not pass these arguments on, set `lowtide_options` instead.
    """

    lowtide_options: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _keep_passes_within_the_budget(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options = OPTIONS | self.lowtide_options
        options |= {name: kwargs.pop(name) for name in OPTIONS if name in kwargs}
        device_memory, offload = options.pop("device_memory"), options.pop("offload")
        bases = type(self).__mro__
        for base in bases[bases.index(Trainer) + 1 : bases.index(transformers.Trainer)]:
            if "training_step" in vars(base):  # It would find no gradients after its backward.
                raise ArgumentError(
                    f"{base.__name__} overrides training_step, and so must come first: "
                    f"class {type(self).__name__}({base.__name__}, lowtide.hf.Trainer)"
                )
        self._lowtide_compiler = compiler = Options(static=False, **options).compiler(print)
        self._lowtide_residents = residents_for(compiler, device_memory, offload)
        self._lowtide_sharding = Sharding(compiler)
        self._lowtide_wants_outputs = True
        self._lowtide_step: TrainStep | None = None
        self._lowtide_optimizer: object = None
        self._lowtide_updates: InStepOptimizer | None = None
        super().__init__(*args, **kwargs)
        unsupported = {
            "DeepSpeed": self.is_deepspeed_enabled,
            "the first FSDP; use version 2": self.is_fsdp_enabled and not self.accelerator.is_fsdp2,
            "DataParallel; start one process for each GPU with torchrun": self.args.n_gpu > 1,
            "torch_compile=True": self.args.torch_compile,
            "an optimizer that runs the backward itself": "lomo" in self.args.optim,
        }
        for what in (what for what, is_on in unsupported.items() if is_on):
            raise ArgumentError(f"lowtide's Trainer does not work with {what}")
        self._adopt_sharded_model()

    @property
    def plan(self) -> Plan | None:
        """The plan of the latest step, or None before the first."""
        return self._lowtide_step.plan if self._lowtide_step else None

    @cleanly_interruptible
    def training_step(
        self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None
    ) -> Tensor:
        step, scaler = self._lowtide_step, self.accelerator.scaler
        optimizer, sharding = unwrapped_optimizer(self), self._lowtide_sharding
        if residents := self._lowtide_residents:
            residents.add([model, getattr(self, "ref_model", None)])
            residents.use(optimizer)
        if optimizer is not self._lowtide_optimizer:
            step, self._lowtide_optimizer = None, optimizer
            sharding.add([model])
            self._lowtide_updates = self._streamed_updates(optimizer)
        if step is None or step.model is not model:
            updates, compiler = self._lowtide_updates, self._lowtide_compiler
            step = TrainStep(model, default_loss, updates, compiler, self._loss_of, sharding)
            self._lowtide_step = step
        model.train()
        if callable(to_training := getattr(self.optimizer, "train", None)):
            to_training()  # A schedule-free optimizer changes the weights here.
        step.loss_scale = 1 / self.accelerator.gradient_accumulation_steps
        if scaler is not None:
            step.loss_scale = scaler.scale(torch.tensor(step.loss_scale, device=self.args.device))
        inputs = self._prepare_inputs(inputs)
        with (
            without_checkpointing(model),
            without_offloaded_activations(self.args),
            plain_output_layer(),
            gathering_at_once(self.accelerator, self._lowtide_compiler),
        ):
            return step(inputs, num_items_in_batch)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """With `offload`, only what fits goes to the device."""
        placement = self._lowtide_residents
        if fsdp.units_among(model.modules()):
            return
        if not isinstance(placement, Placement):
            super()._move_model_to_device(model, device)
            return
        placement.keeps_trained = self.args.world_size > 1 or self.args.fp16
        placement.add([model])
        placement.settle(torch.empty(0, device=device).device)

    def _streamed_updates(self, optimizer: Any) -> InStepOptimizer | None:
        """With `offload`, have Trainer's own clipping and update bring in a part at a time."""
        placement = self._lowtide_residents
        if not isinstance(placement, Placement) or optimizer is None:
            return None
        sharding = self._lowtide_sharding
        is_replicated = self.args.world_size > 1 and not sharding
        if placement.keeps_trained or self.accelerator.scaler or is_replicated:
            placement.keeps_trained = True
            return None
        updates = InStepOptimizer(optimizer)
        if updates.coupling and not sharding:
            placement.keeps_trained = True
            return None
        updates.caller_updates, updates.is_exact = True, self._lowtide_compiler.context.exact
        own_step = optimizer.step

        def clip(parameters: Iterable[Tensor], max_norm: float) -> Tensor:
            with sharding.as_shards(optimizer):
                norm = updates.clip(updates.parameters() if sharding else parameters, max_norm)
                if any(map(_looks_before_the_update, self.callback_handler.callbacks)):
                    updates.scale_now()
                return norm

        @wraps(own_step)  # A scheduler looks for its own marks there.
        def step(closure: None = None) -> None:
            with replaced(optimizer, "step", own_step), sharding.as_shards(optimizer):
                updates.refresh()
                updates.update(updates.parameters())

        self.accelerator.clip_grad_norm_, optimizer.step = clip, step
        return updates

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        with replaced(self, "_lowtide_wants_outputs", not prediction_loss_only):
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)

    def _loss_of(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any) -> Tensor:
        """Run Trainer's own step up to its backward, so that its loss scaling still applies."""
        losses: list[Tensor] = []
        with (
            replaced(self.accelerator, "backward", lambda loss, **_: losses.append(loss)),
            # Already run, outside the recording, since an override may generate or mix samples.
            replaced(self, "_prepare_inputs", lambda prepared: prepared),
        ):
            super().training_step(model, inputs, num_items_in_batch)
        return losses.pop()


def _looks_before_the_update(callback: Any) -> bool:
    usual = transformers.TrainerCallback.on_pre_optimizer_step
    return getattr(callback.on_pre_optimizer_step, "__func__", None) is not usual


def _keep_passes_within_the_budget(kind: type[Trainer]) -> None:
    """Wrap the class's methods. Those of a trainer that is mixed in come before lowtide's own."""
    for name in _PASSES:
        if hasattr(kind, name):
            setattr(kind, name, _planned(kind, name))


def _planned(kind: type[Trainer], name: str) -> Callable[..., Any]:
    own = vars(kind).get(name)

    @wraps(getattr(kind, name))
    def method(self: Trainer, /, *args: Any, **kwargs: Any) -> Any:
        theirs = own.__get__(self) if own else getattr(super(kind, self), name)
        is_tracked = torch.is_grad_enabled() and name != "compute_ref_log_probs"
        if is_tracked or torch.is_inference_mode_enabled() or is_recording():
            return theirs(*args, **kwargs)

        def forward(*args: Any, **kwargs: Any) -> Any:
            result = theirs(*args, **kwargs)
            is_unwanted = kwargs.get("return_outputs") and not self._lowtide_wants_outputs
            return (result[0], {}) if is_unwanted else result

        compiler = self._lowtide_compiler
        # Trainer gathers the ranks' predictions on their devices.
        may_leave = bool(kwargs.get("return_outputs")) and self.args.world_size == 1
        with torch.no_grad(), plain_output_layer(), gathering_at_once(self.accelerator, compiler):
            return self._lowtide_sharding.around(
                partial(without_gradients, compiler, forward, args, kwargs, may_leave)
            )

    return method


_keep_passes_within_the_budget(Trainer)
