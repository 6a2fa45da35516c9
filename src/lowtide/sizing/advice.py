"""The smallest change with which a model that does not fit would."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from lowtide.errors import ArgumentError
from lowtide.sizing.forecast import Forecast, Setup, fits
from lowtide.sizing.subjects import Subject

_USUAL_RANK = 16
_SHORTER = 4


def smallest_change(
    subject: Subject, setup: Setup, result: Forecast, load: Callable[..., Subject], asked: Any
) -> str | None:
    """The options to add, of those that change training least. Each is planned first.

    `load` makes the subject again with other options. `asked` has those of the command line.
    """
    if result.largest_batch:
        return f"--batch {result.largest_batch}"
    for changes in _changes(subject, asked) if setup.stages == 1 and not setup.routes() else ():
        own = {name: value for name, value in changes.items() if name != "optimizer"}
        try:
            changed = load(**own) if own else subject
        except ArgumentError:  # Such as adapters on a model that has no linear layer.
            continue
        if fits(changed, setup._replace(optimizer=changes.get("optimizer", setup.optimizer))):
            return " ".join(f"--{name} {value}" for name, value in changes.items())
    gradients = sum(p.nbytes for p in subject.model.parameters() if p.requires_grad)
    if result.step_bytes is None or result.step_bytes <= gradients:  # It was not planned.
        return None
    return f"--memory {result.weight_bytes + result.optimizer_bytes + result.step_bytes}B"


def _changes(subject: Subject, asked: Any) -> Iterator[dict[str, Any]]:
    changes: dict[str, Any] = {}
    if asked.optimizer == "adamw" and not asked.lora:
        yield (changes := {"optimizer": "adamw8bit"})
    if max(subject.model.parameters(), key=torch.numel).dtype == torch.float32:
        changes = changes | {"dtype": "bfloat16"}
        yield changes
    changes = {name: value for name, value in changes.items() if name != "optimizer"}
    if not asked.lora:
        yield (changes := changes | {"lora": _USUAL_RANK})
    for base in {None: ("8bit", "4bit"), "8bit": ("4bit",)}.get(asked.base, ()):
        yield (changes := changes | {"base": base})
    if subject.tokens and subject.length:
        yield changes | {"batch": 1, "length": -(-subject.length // _SHORTER)}
