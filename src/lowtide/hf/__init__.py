"""Hugging Face's Trainer, and TRL's trainers, with each step planned by lowtide."""

from __future__ import annotations

import importlib
from functools import cache
from typing import Any

from lowtide.hf.trainer import OPTIONS, Trainer

__all__ = ["Trainer"]

_OF_TRL = ("SFTTrainer", "DPOTrainer", "GRPOTrainer")
"""These need TRL, and so are not in `__all__`."""


def __getattr__(name: str) -> Any:
    if name not in _OF_TRL:
        raise AttributeError(f"module 'lowtide.hf' has no attribute {name!r}")
    return _with_lowtide(name)


@cache
def _with_lowtide(name: str) -> type:
    """TRL's trainer of this name, with lowtide's mixed in."""
    theirs = getattr(importlib.import_module("trl"), name)

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        given = {option: kwargs.pop(option) for option in OPTIONS if option in kwargs}
        self.lowtide_options = self.lowtide_options | given
        theirs.__init__(self, *args, **kwargs)

    summary = f"`trl.{name}`, which also takes `memory`, `fuse`, `exact` and `find_nan`."
    members = {"__init__": __init__, "__doc__": summary, "__module__": "lowtide.hf"}
    return type(theirs)(name, (theirs, Trainer), members)
