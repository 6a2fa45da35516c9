"""Hugging Face's Trainer, and TRL's trainers, with each step planned by lowtide."""

from __future__ import annotations

from functools import cache
from typing import Any

from lowtide.hf.trainer import Trainer

__all__ = ["Trainer"]

_OF_TRL = ("SFTTrainer", "DPOTrainer", "GRPOTrainer")
"""These need TRL, and so are not in `__all__`."""


def __getattr__(name: str) -> Any:
    if name not in _OF_TRL:
        raise AttributeError(f"module 'lowtide.hf' has no attribute {name!r}")
    return _ready(name)


@cache
def _ready(name: str) -> type:
    from lowtide.hf.trl import with_lowtide

    return with_lowtide(name)
