"""Finds and validates the scalar loss that a step differentiates."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lowtide.errors import ArgumentError


def default_loss(output: Any) -> Tensor:
    if isinstance(output, Tensor):
        return output
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is None:
        raise ArgumentError(
            f"the model returned a {type(output).__name__} with no `loss` entry. Pass it labels, "
            "or pass loss=, a function from its output to a scalar."
        )
    return loss


def scalar_in(result: Any) -> Any:
    return result[0] if type(result) is tuple and result else result


def checked(result: Any) -> Any:
    """Validate a loss function's result, and return it with the loss as a fresh alias."""
    loss = scalar_in(result)
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
        is_tensor = isinstance(loss, Tensor)
        found = f"{loss.dtype} {list(loss.shape)}" if is_tensor else type(loss).__name__
        raise ArgumentError(
            f"the loss must be a real scalar tensor, not {found}. Pass loss=, a function from "
            "the model's output to a scalar."
        )
    if torch.is_grad_enabled() and not loss.requires_grad:
        raise ArgumentError(
            "nothing is trainable: the loss depends on no tensor that requires a gradient"
        )
    own = loss.view_as(loss)
    return (own, *result[1:]) if type(result) is tuple else own


def checked_scale(scale: Any, has_optimizer: bool) -> float | Tensor:
    if not isinstance(scale, int | float) and not (torch.is_tensor(scale) and scale.numel() == 1):
        raise ArgumentError(f"loss_scale must be a number, not {scale!r}")
    if has_optimizer and isinstance(scale, Tensor):
        raise ArgumentError(
            "optimizer= cannot honour a GradScaler: it checks all gradients before any is used"
        )
    return scale
