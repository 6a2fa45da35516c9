"""Hugging Face's Trainer, with each training step planned by lowtide."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial, wraps
from typing import Any, ClassVar, cast

import torch
import transformers
from torch import Tensor, nn

from lowtide._torch import fsdp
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
from lowtide.hf.waiting import AsynchronousTrainer
from lowtide.parameters.optimizer.in_step import InStepOptimizer
from lowtide.record.external.sending import Sending
from lowtide.record.state.process import is_recording
from lowtide.runtime import immediate
from lowtide.runtime.loss import default_loss
from lowtide.runtime.step import Step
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


class Trainer(ShardedTrainer, AsynchronousTrainer):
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
        bases = type(self).__mro__
        for base in bases[bases.index(Trainer) + 1 : bases.index(transformers.Trainer)]:
            if "training_step" in vars(base):  # It would find no gradients after its backward.
                raise ArgumentError(
                    f"{base.__name__} overrides training_step, and so must come first: "
                    f"class {type(self).__name__}({base.__name__}, lowtide.hf.Trainer)"
                )
        self._lowtide = Step(type(self), Options(**options))
        self._lowtide_wants_outputs = True
        self._lowtide_step: TrainStep | None = None
        self._lowtide_optimizer: object = None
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
        step, scaler, shared = self._lowtide_step, self.accelerator.scaler, self._lowtide
        if (optimizer := unwrapped_optimizer(self)) is not self._lowtide_optimizer:
            step, self._lowtide_optimizer = None, optimizer
            shared.add([model])
            shared.optimizer = self._streamed_updates(optimizer)
        shared.table.add([model, getattr(self, "ref_model", None)])
        shared.table.optimizer = optimizer if shared.memory.counts else None
        if step is None or step.model is not model:
            step = self._lowtide_step = TrainStep(shared, model, default_loss, self._loss_of)
        model.train()
        if callable(to_training := getattr(self.optimizer, "train", None)):
            to_training()  # A schedule-free optimizer changes the weights here.
        step.loss_scale = 1 / self.accelerator.gradient_accumulation_steps
        if scaler is not None:
            step.loss_scale = scaler.scale(torch.tensor(step.loss_scale, device=self.args.device))
        inputs = self._before_the_step(inputs)
        with (
            without_checkpointing(model),
            without_offloaded_activations(self.args),
            plain_output_layer(),
            gathering_at_once(self.accelerator, shared),
            self._without_waits(),
        ):
            return self._for_the_log(step(inputs, num_items_in_batch))

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """With `offload`, only what fits goes to the device."""
        if fsdp.units_among(model.modules()):
            return
        if not self._lowtide.memory.placement:
            super()._move_model_to_device(model, device)
            return
        if self.args.world_size > 1 or self.args.fp16:
            self._lowtide.memory.keep_trained()
        self._lowtide.table.add([model])
        self._lowtide.memory.settle(torch.empty(0, device=device).device)

    def _streamed_updates(self, optimizer: Any) -> InStepOptimizer | None:
        """With `offload`, have Trainer's own clipping and update bring in a part at a time."""
        shared, table = self._lowtide, self._lowtide.table
        if not shared.memory.placement or optimizer is None:
            return None
        updates, own_step = InStepOptimizer(table, optimizer), optimizer.step
        needs_them_all = not table.sharded and (updates.coupling or self.args.world_size > 1)
        if shared.memory.placement.keeps_trained or self.accelerator.scaler or needs_them_all:
            shared.memory.keep_trained()
            return None
        updates.caller_updates, updates.updates.is_exact = True, shared.compiler.context.exact

        def clip(parameters: Iterable[Tensor], max_norm: float) -> Tensor:
            with shared.takeover.as_shards(optimizer):
                chosen = updates.parameters() if table.sharded else list(parameters)
                norm = updates.clipping.clip(chosen, max_norm)
                if any(map(_looks_before_the_update, self.callback_handler.callbacks)):
                    updates.clipping.scale_now(chosen)
                return norm

        @wraps(own_step)  # A scheduler looks for its own marks there.
        def step(closure: None = None) -> None:
            with replaced(optimizer, "step", own_step), shared.takeover.as_shards(optimizer):
                updates.refresh()
                updates.update(updates.parameters())

        self.accelerator.clip_grad_norm_, optimizer.step = clip, step
        return updates

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        inherited: Any = super().prediction_step
        if inherited.__func__ is transformers.Trainer.prediction_step and not self._has_loss(
            inputs
        ):
            model = cast(nn.Module, partial(self._without_gradients, model, True))
        with replaced(self, "_lowtide_wants_outputs", not prediction_loss_only):
            return inherited(model, inputs, prediction_loss_only, *args, **kwargs)

    def _has_loss(self, inputs: Any) -> bool:
        """Whether Trainer's `prediction_step` goes through `compute_loss`."""
        if self.label_names:
            return all(inputs.get(name) is not None for name in self.label_names)
        return bool(
            self.can_return_loss if inputs.get("return_loss") is None else inputs["return_loss"]
        )

    def _without_gradients(
        self, function: Callable[..., Any], may_leave: bool, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Call `function` within the budget. Results that `may_leave` one GPU go to the CPU."""
        shared = self._lowtide

        def run() -> Any:
            call = shared.record(function, function, args, kwargs, Sending.AS_READ)
            immediate.evaluate(shared, call, may_leave and self.args.world_size == 1)
            return call.bindings.result

        with (
            torch.inference_mode(False),
            torch.no_grad(),
            plain_output_layer(),
            gathering_at_once(self.accelerator, shared),
        ):
            return shared.enter(run)

    def _loss_of(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any) -> Tensor:
        """Run Trainer's own step up to its backward, so that its loss scaling still applies."""
        losses: list[Tensor] = []
        with (
            replaced(self.accelerator, "backward", lambda loss, **_: losses.append(loss)),
            # Already run, outside the recording, since an override may generate or mix samples.
            replaced(self, "_prepare_inputs", self._in_the_step),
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
        if is_tracked or is_recording():
            return theirs(*args, **kwargs)

        def forward(*args: Any, **kwargs: Any) -> Any:
            result = theirs(*args, **kwargs)
            is_unwanted = kwargs.get("return_outputs") and not self._lowtide_wants_outputs
            return (result[0], {}) if is_unwanted else result

        return self._without_gradients(forward, bool(kwargs.get("return_outputs")), *args, **kwargs)

    return method


_keep_passes_within_the_budget(Trainer)
