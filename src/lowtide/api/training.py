"""`train_step`, on one device or as a pipeline."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypedDict, Unpack, overload

import torch

from lowtide.api.step import TrainStep
from lowtide.compiler.options import Options
from lowtide.distributed.pipeline.options import Pipeline
from lowtide.errors import ArgumentError
from lowtide.runtime.loss import default_loss

if TYPE_CHECKING:
    from lowtide.api.pipelined_step import PipelinedStep


class _StepOptions(TypedDict, total=False):
    loss: Callable[[Any], Any] | None
    optimizer: torch.optim.Optimizer | None
    fuse: bool | str
    exact: bool
    static: bool
    find_nan: bool


@overload
def train_step(
    model: Callable[..., Any],
    memory: int | str = ...,
    *,
    pipeline: None = ...,
    **options: Unpack[_StepOptions],
) -> TrainStep: ...
@overload
def train_step(
    model: Callable[..., Any],
    memory: int | str = ...,
    *,
    pipeline: Pipeline,
    **options: Unpack[_StepOptions],
) -> PipelinedStep: ...
def train_step(
    model: Callable[..., Any],
    memory: int | str = "auto",
    *,
    loss: Callable[[Any], Any] | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    pipeline: Pipeline | None = None,
    fuse: bool | str = "auto",
    exact: bool = False,
    static: bool = False,
    find_nan: bool = False,
) -> TrainStep | PipelinedStep:
    """Make a step that runs `model` forward and backward within `memory`, and returns the loss.

    `loss` maps the model's output to a scalar, or to `(scalar, anything)`. By default it is the
    output itself if that is a scalar, else its `loss` entry. `static=True` promises that the
    model's Python does the same for arguments of the same shapes, so that it need not run again.
    With an `optimizer`, each parameter is updated, and its gradient freed, within the step. With a
    `pipeline`, the ranks share the model, and `memory` is for each. With `find_nan`, the first op
    to give a NaN raises an error that names it.
    """
    options, loss = Options(memory, fuse, exact, static, find_nan), loss or default_loss
    if not callable(loss):
        raise ArgumentError(f"loss= must be a function, not {type(loss).__name__}")
    if pipeline is None:
        return TrainStep(model, loss, optimizer, options)
    if not isinstance(pipeline, Pipeline):
        raise ArgumentError(f"pipeline= must be a lowtide.Pipeline, not {type(pipeline).__name__}")
    from lowtide.api import pipelined_step  # Its checkpoints take a second to import.

    return pipelined_step.PipelinedStep(model, loss, optimizer, options, pipeline)
