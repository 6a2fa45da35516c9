"""The process-wide settings that hold while any thread records."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from lowtide.collector import collection_paused

_lock = threading.Lock()
_threads: set[int] = set()
_settings = ExitStack()


def is_recording() -> bool:
    return threading.get_ident() in _threads


@contextmanager
def recording_settings() -> Iterator[None]:
    try:
        with _lock:
            _threads.add(threading.get_ident())
            if len(_threads) == 1:
                _apply(_settings)
        yield
    finally:
        with _lock:
            _threads.discard(threading.get_ident())
            if not _threads:
                _settings.close()


def _apply(stack: ExitStack) -> None:
    # With collection off, all of a recording's garbage is young, and quick to collect at its end.
    stack.enter_context(collection_paused())
    # Compiled parts of a model, and `torch.cond`, run as the Python that they are.
    stack.enter_context(torch.compiler.set_stance("force_eager"))
    # Reentrant checkpointing calls backward() inside its backward, which no plan could see into.
    CheckpointFunction.apply = _plain_call_or(CheckpointFunction.apply)  # type: ignore[method-assign]
    stack.callback(delattr, CheckpointFunction, "apply")


def _plain_call_or(checkpointed: Callable[..., Any]) -> Any:
    def apply(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        if not is_recording():
            return checkpointed(function, preserve_rng_state, *args)
        wanted = any(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args)
        with torch.set_grad_enabled(wanted and torch.is_grad_enabled()):
            return function(*args)

    return staticmethod(apply)
