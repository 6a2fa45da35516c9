"""Puts a model back as it was, after a step that failed or was only planned."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

from lowtide import _torch

_MODULE_TABLES = frozenset([*_torch.MODULE_TABLES, *_torch.HOOK_TABLES])
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_ATOMS = (bool, int, float, str, type(None))
_DEPTH = 3
"""How far containers and plain objects are followed from a module or an argument."""
_LARGEST = 10_000
"""A container with more members is restored, but they are not followed."""


class Rollback:
    """Shallow copies of what a forward is apt to change, taken before it runs."""

    def __init__(self) -> None:
        self.modules: list[nn.Module] = []
        self._actions: list[Callable[[], object]] = []
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._watch_generator(random)
        self._watch_generator(np.random)

    def add(self, action: Callable[[], object]) -> None:
        self._actions.append(action)

    def watch_module(self, module: nn.Module) -> None:
        attributes = vars(module)
        if id(attributes) in self._copies:
            return
        self.modules.append(module)
        self._copies[id(attributes)] = (attributes, attributes.copy())
        for name, item in attributes.items():
            if name in _MODULE_TABLES:
                self._copies[id(item)] = (item, dict(item) if item else {})
            elif name not in _MODULE_INTERNALS and not isinstance(item, _ATOMS):
                self.watch([item])

    def watch(self, items: Iterable[Any], depth: int = _DEPTH, objects: bool = True) -> None:
        for item in items:
            if isinstance(item, (*_ATOMS, torch.Tensor, nn.Module)) or id(item) in self._copies:
                continue
            if isinstance(item, dict | list | set | deque | tuple):
                members = item.values() if isinstance(item, dict) else item
                if not isinstance(item, tuple):
                    self._copies[id(item)] = (
                        item,
                        dict(item) if isinstance(item, dict) else list(item),
                    )
                if depth and len(item) <= _LARGEST:
                    self.watch(members, depth - 1, objects)
            elif isinstance(item, random.Random | np.random.RandomState | np.random.Generator):
                self._watch_generator(item)
            elif objects and depth and hasattr(item, "__dict__") and not callable(item):
                # Objects held by objects tend to be shared machinery, such as loggers.
                self.watch([vars(item)], depth, objects=False)

    def _watch_generator(self, generator: Any) -> None:
        self._copies[id(generator)] = (None, None)
        if isinstance(generator, np.random.Generator):
            bits = generator.bit_generator
            state = bits.state
            self.add(lambda: setattr(bits, "state", state))
        elif hasattr(generator, "getstate"):
            state = generator.getstate()
            self.add(lambda: generator.setstate(state))
        else:
            state = generator.get_state()
            self.add(lambda: generator.set_state(state))

    def run(self) -> None:
        with _torch.plain_dispatch():
            while self._actions:
                self._actions.pop()()
        for container, copy in self._copies.values():
            if container is not None and not _unchanged(container, copy):
                container.clear()
                refill = (
                    container.extend if isinstance(container, list | deque) else container.update
                )
                refill(copy)
        self._copies = {}


def _unchanged(container: Any, copy: Any) -> bool:
    if len(container) != len(copy):
        return False
    if isinstance(container, dict):
        return all(key in container and container[key] is item for key, item in copy.items())
    return all(a is b for a, b in zip(container, copy))
