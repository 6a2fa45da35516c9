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
from contextlib import ExitStack, contextmanager
from functools import cache, partial, wraps
from types import ModuleType
from typing import Any

import numpy as np

_STATE_FUNCTIONS: dict[ModuleType, tuple[Callable[[], Any], Callable[[Any], None]]] = {
    random: (random.getstate, random.setstate),
    np.random: (np.random.get_state, np.random.set_state),
}


class SharedGenerator:
    """One of the two, from some moment until it may be set back to that."""

    def __init__(self, module: ModuleType) -> None:
        self.module, (self._get, self._put) = module, _STATE_FUNCTIONS[module]
        self._first = self._own = self._get()
        self.is_shared = self._has_drawn = False

    def draw(self, function: Callable[[], Any]) -> Any:
        is_accounted_for, self._has_drawn = self.is_shared and self._is_at(self._own), True
        try:
            return function()
        finally:
            if is_accounted_for:
                self._own = self._get()

    def has_changed(self) -> bool:
        return not self._is_at(self._first)

    def has_own_change(self) -> bool:
        return (self._has_drawn or not self.is_shared) and self.has_changed()

    def undo(self) -> None:
        if not self.is_shared or self._is_at(self._own):
            self._put(self._first)

    def _is_at(self, state: object) -> bool:
        return pickle.dumps(self._get()) == pickle.dumps(state)


def shared_generators() -> list[SharedGenerator]:
    return [SharedGenerator(module) for module in _STATE_FUNCTIONS]


_lock, _patches = threading.Lock(), ExitStack()
_followed: dict[int, list[SharedGenerator]] = {}
"""By thread."""


@contextmanager
def draws_followed(generators: list[SharedGenerator]) -> Iterator[list[SharedGenerator]]:
    """In the block, these generators tell this thread's draws from those of any others."""
    for generator in generators:
        generator.is_shared = threading.active_count() > 1
    outer = _followed.get(thread := threading.get_ident())
    try:
        with _lock:
            for module in () if _followed else _STATE_FUNCTIONS:
                _announce_draws(module)
            _followed[thread] = [*(outer or ()), *generators]
        yield generators
    finally:
        with _lock:
            _followed.pop(thread, None)
            if outer:
                _followed[thread] = outer
            if not _followed:
                _patches.close()


def _announce_draws(module: ModuleType) -> None:
    members, new = vars(module), _announcing(module)
    _patches.callback(members.update, {name: members[name] for name in new})
    members.update({name: f for name, f in new.items() if f.__wrapped__ is members[name]})


@cache
def _announcing(module: ModuleType) -> dict[str, Any]:
    def announced(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def draw(*args: Any, **kwargs: Any) -> Any:
            call = partial(function, *args, **kwargs)
            for generator in _followed.get(threading.get_ident(), ()):
                if generator.module is module:
                    call = partial(generator.draw, call)
            return call()

        return draw

    public = {name: vars(module).get(name) for name in module.__all__}
    return {name: announced(f) for name, f in public.items() if callable(f) and name.islower()}
