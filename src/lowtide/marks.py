"""Manual control: parts of a model that are always, or never, recomputed."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, TypeVar, overload

from torch import nn

from lowtide.errors import ArgumentError

M = TypeVar("M", bound=nn.Module)


class Mark(NamedTuple):
    """One entry into a region that is always, or never, recomputed."""

    always: bool
    identity: object


class _Open(threading.local):
    def __init__(self) -> None:
        self.regions: list[Mark] = []


_open = _Open()


@overload
def always_recompute(module: M) -> M: ...
@overload
def always_recompute() -> AbstractContextManager[None]: ...
def always_recompute(module: Any = None) -> Any:
    """Mark `module`, or a `with` block, so that the backward recomputes its inner activations."""
    return _region(True) if module is None else _mark(module, True)


@overload
def never_recompute(module: M) -> M: ...
@overload
def never_recompute() -> AbstractContextManager[None]: ...
def never_recompute(module: Any = None) -> Any:
    """Mark `module`, or a `with` block, so that a step runs each of its ops only once."""
    return _region(False) if module is None else _mark(module, False)


def current_mark() -> Mark | None:
    """The mark of the innermost open region, if any."""
    return _open.regions[-1] if _open.regions else None


@contextmanager
def _region(always: bool) -> Iterator[None]:
    _open.regions.append(Mark(always, object()))
    try:
        yield
    finally:
        _open.regions.pop()


@contextmanager
def own_marks() -> Iterator[None]:
    """Restore the open regions on exit, since Ctrl-C skips the hook that closes a module's."""
    outer = list(_open.regions)
    try:
        yield
    finally:
        _open.regions = outer


def _mark(module: Any, always: bool) -> Any:
    if not isinstance(module, nn.Module):
        raise ArgumentError(
            f"only a module can be marked, not a {type(module).__name__}; use a `with` block"
        )
    if "_lowtide_always" not in vars(module):
        module.register_forward_pre_hook(_enter, prepend=True)
        module.register_forward_hook(_leave, always_call=True)
    vars(module)["_lowtide_always"] = always
    return module


def _enter(module: nn.Module, args: object) -> None:
    _open.regions.append(Mark(vars(module)["_lowtide_always"], object()))


def _leave(module: nn.Module, args: object, output: object) -> None:
    del _open.regions[-1:]
