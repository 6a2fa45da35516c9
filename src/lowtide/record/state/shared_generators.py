"""Python's and NumPy's global generators, which a loader's thread may share with the model.

Setting one back would make that thread repeat its numbers. So it is set back only if the recording
thread accounts for all that has happened to it: by being alone, or by the draws that it was seen to
make through the functions of `random` and `numpy.random`.
"""

from __future__ import annotations

import pickle
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from types import ModuleType
from typing import Any

import numpy as np

_STATE_FUNCTIONS: dict[ModuleType, tuple[Callable[[], Any], Callable[[Any], None]]] = {
    random: (random.getstate, random.setstate),
    np.random: (np.random.get_state, np.random.set_state),
}


class SharedGenerator:
    """One of the two, from the start of a recording until that is undone."""

    def __init__(self, module: ModuleType) -> None:
        self._module, (self._get, self._put) = module, _STATE_FUNCTIONS[module]
        self._first = self._own = self._get()
        self._is_shared = False

    def follow_draws(self) -> None:
        """From now on, tell this thread's draws from those of any others."""
        self._is_shared = threading.active_count() > 1
        _current.generators[self._module] = self

    def draw(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_accounted_for = self._is_shared and self._is_at(self._own)
        try:
            return function(*args, **kwargs)
        finally:
            if is_accounted_for:
                self._own = self._get()

    def has_changed(self) -> bool:
        return not self._is_at(self._first)

    def undo(self) -> None:
        if not self._is_shared or self._is_at(self._own):
            self._put(self._first)

    def _is_at(self, state: object) -> bool:
        return pickle.dumps(self._get()) == pickle.dumps(state)


class _Current(threading.local):
    def __init__(self) -> None:
        self.generators: dict[ModuleType, SharedGenerator] = {}


_current = _Current()


def followed_generators() -> list[SharedGenerator]:
    generators = [SharedGenerator(module) for module in _STATE_FUNCTIONS]
    for generator in generators:
        generator.follow_draws()
    return generators


@contextmanager
def draws_announced(is_recording: Callable[[], bool]) -> Iterator[None]:
    """Have the modules' functions tell a recording thread's generators of its draws."""
    replacements = {module: _announcing(module, is_recording) for module in _STATE_FUNCTIONS}
    before = {m: {name: vars(m)[name] for name in new} for m, new in replacements.items()}
    for module, new in replacements.items():
        vars(module).update({k: f for k, f in new.items() if f.__wrapped__ is before[module][k]})
    try:
        yield
    finally:
        for module, old in before.items():
            vars(module).update(old)


@cache
def _announcing(module: ModuleType, is_recording: Callable[[], bool]) -> dict[str, Any]:
    def announced(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def draw(*args: Any, **kwargs: Any) -> Any:
            if is_recording():
                return _current.generators[module].draw(function, *args, **kwargs)
            return function(*args, **kwargs)

        return draw

    public = {name: vars(module).get(name) for name in module.__all__}
    return {name: announced(f) for name, f in public.items() if callable(f) and name.islower()}
