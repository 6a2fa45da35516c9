"""Process-wide patches and settings that are active while any thread records."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.utils.checkpoint import CheckpointFunction, noop_context_fn

from lowtide import _torch
from lowtide.ir import TensorType
from lowtide.record.autograd import saved_hooks
from lowtide.record.external.launches import launchers, recorded
from lowtide.record.origins import refusal
from lowtide.record.state.watching import before_unseen, watching
from lowtide.support.collector import collection_paused
from lowtide.support.patching import replaced

_lock = threading.Lock()
_threads: set[int] = set()
_settings = ExitStack()

RESULT_TYPES = "_lowtide_result_types"
"""Attribute of a Function's node: the type of each of several results (None if no tensor)."""
MATERIALIZES = "_lowtide_materializes"
"""Attribute of a Function's node: the value passed to `set_materialize_grads`."""
UNPACKED = "_lowtide_unpacked"
"""Attribute of a Function's node, while a tape runs its backward: the saved tensors."""
_SAVED_AS = "_lowtide_saved_as"
"""Attribute of a Function's node: for each saved tensor, its first place and its attributes."""
OWN_ATTRIBUTES = ("binding", "owner")
"""Those of a placeholder that are not the user's."""

_SAVE_FOR_BACKWARD = FunctionCtx.save_for_backward
_SAVED_TENSORS = inspect.getattr_static(_torch.PythonNode, "saved_tensors")
_MATERIALIZE_GRADS = inspect.getattr_static(_torch.PythonNode, "materialize_grads")
_DISABLE_HOOKS = torch.autograd.graph.disable_saved_tensors_hooks
_CLEAR_CASTS = torch.clear_autocast_cache
_RESIZE_STORAGE, _SET = torch.UntypedStorage.resize_, Tensor.set_


class _Expected(threading.local):
    node: Any = None
    """The node of the Function whose forward is about to run."""


_expected = _Expected()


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
    def patch(owner: Any, name: str, replacement: Any) -> None:
        stack.enter_context(replaced(owner, name, replacement))

    # With collection off, all of a recording's garbage is young, and quick to collect at its end.
    stack.enter_context(collection_paused())
    # Compiled parts of a model, and `torch.cond`, run as plain Python.
    stack.enter_context(torch.compiler.set_stance("force_eager"))
    # Reentrant checkpointing calls backward() inside its backward, which no plan could see into.
    patch(CheckpointFunction, "apply", _plain_call_or(CheckpointFunction.apply))
    steps = _torch.CHECKPOINT_STEPS  # The other kind would only hide what autograd saves.
    patch(torch.utils.checkpoint, steps, _no_steps_or(getattr(torch.utils.checkpoint, steps)))
    for base in _torch.FUNCTION_BASES:
        patch(base, "apply", _offered_to_the_watcher(inspect.getattr_static(base, "apply")))
    # A Function's node does not say what its backward is given for a result without a gradient.
    patch(_torch.PythonNode, "__init__", _expect_forward)
    patch(_torch.PythonNode, "materialize_grads", property(None, _note_materializing))
    patch(_torch.PythonNode, "saved_tensors", property(saved_tensors))
    patch(FunctionCtx, "save_for_backward", _save_for_backward)
    patch(torch.autograd.graph, "disable_saved_tensors_hooks", _disable_hooks_but_ours)
    patch(torch.autograd.graph.saved_tensors_hooks, "__enter__", _announced(saved_hooks.enter))
    patch(Tensor, "set_", _set_through_modes)
    patch(torch.UntypedStorage, "resize_", _resize_unless_recording)
    for launcher in launchers():
        patch(launcher, "run", recorded(launcher.run))
    for owner, name in _torch.UNSEEN_BY_FUNCTION_MODES:
        patch(owner, name, _announced(getattr(owner, name)))
    patch(torch, "clear_autocast_cache", _clear_casts)


def _announced(function: Callable[..., Any]) -> Callable[..., Any]:
    def announce_and_call(*args: Any, **kwargs: Any) -> Any:
        before_unseen()
        return function(*args, **kwargs)

    return announce_and_call


def _offered_to_the_watcher(apply: Any) -> Any:
    def offer(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        watcher = watching.watcher
        result = watcher.apply(function, args) if watcher and not kwargs else NotImplemented
        if result is not NotImplemented:
            return result
        before_unseen()
        return apply.__get__(None, function)(*args, **kwargs)

    return classmethod(offer)


def _clear_casts() -> None:
    _CLEAR_CASTS()
    if watcher := watching.watcher:
        watcher.after_clearing_casts()


def _expect_forward(node: Any) -> None:
    """Every `apply` makes its node first. It may have been looked up earlier, and be compiled."""
    if not is_recording():
        return
    function, _expected.node = _torch.function_of(node), node
    with _lock:
        if not isinstance(forward := inspect.getattr_static(function, "forward"), _NotingForward):
            _settings.enter_context(replaced(function, "forward", _NotingForward(forward)))


class _NotingForward:
    """Stands in for a Function's `forward`, which may be a class method that others inherit."""

    def __init__(self, forward: Any) -> None:
        self._forward = forward if hasattr(forward, "__get__") else staticmethod(forward)

    def __get__(self, instance: object, owner: type) -> Callable[..., Any]:
        return _noting_results(self._forward.__get__(instance, owner))


def _noting_results(forward: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        node, _expected.node = _expected.node, None
        before_unseen((args, kwargs))
        returned = forward(*args, **kwargs)
        if node is not None and isinstance(returned, tuple):
            with _torch.no_torch_function():
                vars(node)[RESULT_TYPES] = [
                    TensorType.of(result).packed() if isinstance(result, Tensor) else None
                    for result in returned
                ]
        return returned

    return call


def _save_for_backward(node: Any, *tensors: Any) -> None:
    _SAVE_FOR_BACKWARD(node, *tensors)
    if is_recording():
        ids, members = [*map(id, tensors)], (getattr(t, "__dict__", {}) for t in tensors)
        theirs = ({k: v for k, v in own.items() if k not in OWN_ATTRIBUTES} for own in members)
        vars(node)[_SAVED_AS] = [(ids.index(key), own) for key, own in zip(ids, theirs)]


def saved_tensors(node: Any) -> tuple[Any, ...]:
    """As in eager, they have their attributes, and one that was saved twice is one object."""
    tensors = vars(node)[UNPACKED] if UNPACKED in vars(node) else unpacked(node)
    if len(notes := vars(node).get(_SAVED_AS, ())) != len(tensors):
        return tensors
    for tensor, (_, attributes) in zip(tensors, notes):
        for name in attributes.keys() - vars(tensor).keys() if attributes else ():
            vars(tensor)[name] = attributes[name]
    return tuple(tensors[first] for first, _ in notes)


def unpacked(node: Any) -> tuple[Any, ...]:
    """A node's saved tensors. As in eager, a weight comes back as itself."""
    saved, recorder = _SAVED_TENSORS.__get__(node), _torch.innermost_dispatch_mode()
    original = getattr(recorder, "original", None) if is_recording() else None
    return tuple(map(original, saved)) if original else saved


def _note_materializing(node: Any, materializes: bool) -> None:
    _MATERIALIZE_GRADS.__set__(node, materializes)
    vars(node)[MATERIALIZES] = materializes


@contextmanager
def _disable_hooks_but_ours(error_message: str) -> Iterator[None]:
    """Also suspend the recorder's saved-tensor hooks, since `torch.func.grad` allows none."""
    with _torch.without_mode_hooks(), _DISABLE_HOOKS(error_message):
        yield


def _set_through_modes(tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's `set_` tells no function mode."""
    if is_recording() and torch.overrides.has_torch_function_unary(tensor):
        return torch.overrides.handle_torch_function(_SET, (tensor,), tensor, *args, **kwargs)
    return _SET(tensor, *args, **kwargs)


def _resize_unless_recording(storage: torch.UntypedStorage, size: int) -> Any:
    if is_recording():
        raise refusal(
            "a storage that is resized by hand, as reversible layers do to free their input",
            "Disable the resizing: lowtide frees and recomputes activations itself.",
        )
    return _RESIZE_STORAGE(storage, size)


def _plain_call_or(checkpointed: Callable[..., Any]) -> Any:
    def apply(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        if not is_recording():
            return checkpointed(function, preserve_rng_state, *args)
        wanted = any(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args)
        with torch.set_grad_enabled(wanted and torch.is_grad_enabled()):
            return function(*args)

    return staticmethod(apply)


def _no_steps_or(steps: Callable[..., Iterator[None]]) -> Callable[..., Iterator[None]]:
    """`checkpoint` runs its function between two steps of a generator."""

    def around(*args: Any, **kwargs: Any) -> Iterator[None]:
        has_contexts = not any(item is noop_context_fn for item in (*args, *kwargs.values()))
        return steps(*args, **kwargs) if has_contexts or not is_recording() else _one_step()

    return around


def _one_step() -> Iterator[None]:
    yield
