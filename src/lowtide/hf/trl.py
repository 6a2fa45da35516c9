"""For TRL's trainers: an output layer that can be planned."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from importlib.metadata import version
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lowtide import _torch
from lowtide.record.recorder import note_lost_saving
from lowtide.support.patching import replaced

_STATISTICS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
_OUTPUTS = ("log_probs", *_STATISTICS)
_UNDERSTOOD = frozenset(
    [
        *("ctx", "hidden", "weight", "bias", "targets", "temperature", "chunk_size"),
        *("final_logit_softcapping", "logit_scale", "outputs", "vocab_size"),
    ]
)
"""The arguments of TRL's function that `_token_statistics` follows."""


@contextmanager
def plain_output_layer() -> Iterator[None]:
    """Have TRL compute its log-probabilities in plain ops, which lowtide tiles to fit the budget.

    TRL's own function works in tiles of a fixed size, which it overwrites, so nothing can split it.
    Where the plain ops might not do what it does, it is recorded as it is, and the plan says so.
    """
    chunked: Any = getattr(sys.modules.get("trl.kernels"), "ChunkedLogProbFunction", None)
    if not chunked:
        yield
        return
    with replaced(chunked, "apply", partial(_apply, chunked, chunked.apply, _agrees(chunked))):
        yield


def scoring_all_positions() -> AbstractContextManager[None]:
    """Have TRL mask the positions without a label, as it does where there is no Triton.

    Otherwise it picks out the others, and waits for the device to say how many they are.
    """
    utils = sys.modules.get("trl.trainer.utils")
    is_chosen_there = hasattr(utils, "_use_triton")
    return replaced(utils, "_use_triton", lambda _: False) if is_chosen_there else nullcontext()


def _apply(chunked: Any, theirs: Any, agrees: bool, *args: Any, **kwargs: Any) -> Any:
    signature = inspect.signature(chunked.forward)
    given = signature.bind(None, *args, **kwargs)
    given.apply_defaults()
    others = [
        name
        for name, item in given.arguments.items()
        if name not in _UNDERSTOOD and item is not signature.parameters[name].default
    ]
    if agrees:
        others += [name for name in given.arguments["outputs"] if name not in _OUTPUTS]
    if agrees and not others:
        return _token_statistics(**given.arguments)
    reason = (
        f"it is given {others[0]}" if agrees else "it computes something that is new to lowtide"
    )
    note_lost_saving(
        f"the output layer is not tiled, but left to TRL {version('trl')}, as {reason}"
    )
    return theirs(*args, **kwargs)


@cache
def _agrees(chunked: Any) -> bool:
    """Whether TRL's function gives the plain ops' results and gradients, with each option on."""
    with _torch.plain_dispatch(), torch.enable_grad():
        ramp = torch.arange(44.0, dtype=torch.float32, device="cpu").square().sin()
        parts = [part.clone().requires_grad_() for part in ramp.split([12, 24, 8])]
        tensors = {"hidden": parts[0].view(4, 3), "weight": parts[1].view(8, 3), "bias": parts[2]}
        options = {"temperature": 0.7, "chunk_size": 3, "final_logit_softcapping": 1.5}
        options |= {"logit_scale": 1.3, "targets": torch.arange(4, device="cpu")}  # type: ignore[dict-item]
        given: dict[str, Any] = {**tensors, **options, "outputs": _OUTPUTS, "vocab_size": 7}

        def outcome(results: Sequence[Any]) -> list[Any]:
            return [*results, *torch.autograd.grad((results[0] + 0.3 * results[1]).sum(), parts)]

        try:
            signature = inspect.signature(chunked.forward)
            known = {name: item for name, item in given.items() if name in signature.parameters}
            bound = signature.bind(None, **known)
            bound.apply_defaults()
            theirs, ours = chunked.apply(*bound.args[1:]), _token_statistics(**bound.arguments)
            torch.testing.assert_close(outcome(ours), outcome(theirs), rtol=1e-4, atol=1e-5)
        except Exception:  # Whatever has changed, its own function can still be recorded.
            return False
    return True


def _token_statistics(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    final_logit_softcapping: float | None,
    logit_scale: float,
    outputs: tuple[str, ...],
    vocab_size: int | None = None,
    **_: Any,
) -> tuple[Tensor | None, ...]:
    """For each token: its target's log-probability, and the statistics named in `outputs`."""
    if vocab_size not in (None, len(weight)):
        weight, bias = weight[:vocab_size], None if bias is None else bias[:vocab_size]
    cast = None if torch.is_autocast_enabled(hidden.device.type) else hidden.dtype
    logits = F.linear(hidden, weight.to(cast), None if bias is None else bias.to(cast))
    logits, softcap = logits.float() * logit_scale, final_logit_softcapping
    logits = (logits if softcap is None else softcap * torch.tanh(logits / softcap)) / temperature
    log_probs, fixed = logits.log_softmax(-1), logits.detach()
    statistics = {
        "entropy": lambda: -(log_probs.exp() * log_probs).sum(-1),
        "log_sum_sq_probs": lambda: (2 * log_probs.detach()).logsumexp(-1),
        "mean_logits": lambda: fixed.mean(-1),
        "is_top1": lambda: fixed.argmax(-1) == targets,
    }
    chosen = -F.nll_loss(log_probs, targets, reduction="none")
    return chosen, *(statistics[name]() if name in outputs else None for name in _STATISTICS), None
