"""Converts errors caused by lowtide, not by the model, into `CaptureError`s with a location."""

from __future__ import annotations

import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import CodeType

import torch

from lowtide.errors import CaptureError, LowtideError
from lowtide.ir import Op, Origin
from lowtide.record.origins import current_origin, is_the_users

_NO_MEMORY = ("data is not allocated yet", "Cannot access data pointer", "invalid python storage")
"""Fragments of PyTorch's errors for C++ code that accesses a placeholder's memory."""


def changed_class(place: Origin) -> str:
    return (
        "lowtide cannot capture a tensor that is given another class by a constructor or by "
        f"Tensor._make_subclass, at {place}. Use tensor.as_subclass(cls) instead."
    )


def caused_by_a_placeholder(error: BaseException) -> CaptureError | None:
    """A `CaptureError` to raise instead, if PyTorch raised `error` because of a placeholder."""
    text = str(error) if isinstance(error, RuntimeError) else ""
    if "python object of type Placeholder" in text:
        return CaptureError(changed_class(_place(error)))
    if not any(words in text for words in _NO_MEMORY):
        return None
    frames = traceback.walk_tb(error.__traceback__)
    if any(frame.f_code.co_name == "set_rng_state" for frame, _ in frames):
        return CaptureError(
            "lowtide cannot capture a generator that is set to the result of an op, at "
            f"{_place(error)}. Keep what get_rng_state() returns as it is, in a variable or an "
            "attribute, without a copy or save_for_backward."
        )
    return CaptureError(
        "lowtide cannot capture a function that reads a tensor's memory without dispatching an "
        f"op, at {_place(error)}. A tensor has no memory while its step is recorded. Pass "
        "`tensor.tolist()` instead, or wrap the function in torch.library.custom_op."
    )


def own_fault(error: Exception, eagers: Collection[CodeType] = ()) -> CaptureError | None:
    """A `CaptureError` that asks for a bug report, if `error` is lowtide's own fault.

    Errors that passed through the user's code are excluded, as are those from `eagers`: the
    functions that raise the same errors as eager PyTorch.
    """
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, LowtideError | MemoryError | torch.OutOfMemoryError | Warning) or any(
        code in eagers or is_the_users(code.co_filename) for code in codes
    ):
        return None
    return CaptureError(
        f"lowtide failed on the code at {_place(error)}: {type(error).__name__}: {error}. This is "
        "a fault in lowtide, not in the model; please report it with this traceback."
    )


@contextmanager
def own_faults_named(eagers: Collection[CodeType] = ()) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if refusal := own_fault(error, eagers):
            raise refusal from error
        raise


def _place(error: BaseException) -> Origin:
    """The user's innermost line in the traceback, or the origin of the op being processed."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if is_the_users(frame.f_code.co_filename):
            return Origin(frame.f_code.co_filename, line)
        if isinstance(op := frame.f_locals.get("op"), Op) and op.origin.file:
            return op.origin
    return current_origin()
