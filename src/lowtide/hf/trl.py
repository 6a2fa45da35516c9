"""For TRL's trainers: classes that take `memory=`, and an output layer that can be planned."""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lowtide.hf.patching import replaced

_KNOWN_ARGUMENTS = (
    *("ctx", "hidden", "weight", "bias", "targets", "temperature", "chunk_size"),
    *("final_logit_softcapping", "logit_scale", "outputs", "support_ids", "score_ids"),
)


def with_lowtide(name: str) -> type:
    """TRL's trainer of this name, with lowtide's mixed in."""
    from lowtide.hf.trainer import OPTIONS, Trainer

    theirs = getattr(importlib.import_module("trl"), name)

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        given = {option: kwargs.pop(option) for option in OPTIONS if option in kwargs}
        self.lowtide_options = self.lowtide_options | given
        theirs.__init__(self, *args, **kwargs)

    summary = f"`trl.{name}`, which also takes `memory`, `fuse`, `exact` and `find_nan`."
    members = {"__init__": __init__, "__doc__": summary, "__module__": "lowtide.hf"}
    return type(theirs)(name, (theirs, Trainer), members)


@contextmanager
def plain_output_layer() -> Iterator[None]:
    """Have TRL compute its log-probabilities in plain ops, which lowtide tiles to fit the budget.

    TRL's own function works in tiles of a fixed size, which it overwrites, so nothing can split it.
    A version of it with other arguments is recorded as it is.
    """
    chunked: Any = getattr(sys.modules.get("trl.kernels"), "ChunkedLogProbFunction", None)
    is_known = chunked and (*inspect.signature(chunked.forward).parameters,) == _KNOWN_ARGUMENTS
    with (
        replaced(chunked, "apply", partial(_apply, chunked, chunked.apply))
        if is_known
        else nullcontext()
    ):
        yield


def _apply(chunked: Any, theirs: Any, *args: Any) -> Any:
    given = inspect.signature(chunked.forward).bind(None, *args)
    given.apply_defaults()
    if any(given.arguments[name] is not None for name in ("support_ids", "score_ids")):
        return theirs(*args)
    return _token_statistics(*given.args[1:-2])


def _token_statistics(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    softcap: float | None,
    scale: float,
    wanted: tuple[str, ...],
) -> tuple[Tensor | None, ...]:
    """For each token: its target's log-probability, and the `wanted` statistics of the logits."""
    cast = None if torch.is_autocast_enabled(hidden.device.type) else hidden.dtype
    logits = (
        F.linear(hidden, weight.to(cast), None if bias is None else bias.to(cast)).float() * scale
    )
    logits = (logits if softcap is None else softcap * torch.tanh(logits / softcap)) / temperature
    log_probs, fixed = logits.log_softmax(-1), logits.detach()
    statistics = {
        "entropy": lambda: -(log_probs.exp() * log_probs).sum(-1),
        "log_sum_sq_probs": lambda: (2 * log_probs.detach()).logsumexp(-1),
        "mean_logits": lambda: fixed.mean(-1),
        "is_top1": lambda: fixed.argmax(-1) == targets,
    }
    chosen = -F.nll_loss(log_probs, targets, reduction="none")
    return (
        chosen,
        *(compute() if name in wanted else None for name, compute in statistics.items()),
        None,
    )
