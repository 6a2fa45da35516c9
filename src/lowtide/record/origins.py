"""Finds the user's line and module behind an op."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import lru_cache
from types import FrameType

import torch

from lowtide import _torch
from lowtide.errors import CaptureError
from lowtide.ir import Origin

PathOf = Callable[[torch.nn.Module], str | None]
"""Gives a module's path in the model."""

_NOT_THE_USERS = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.join(os.path.dirname(os.__file__), "contextlib.py"),
    os.path.join(os.path.dirname(os.path.dirname(torch.__file__)), "typing_extensions.py"),
    os.path.join(os.path.dirname(os.path.dirname(torch.__file__)), "triton") + os.sep,
)


@lru_cache(maxsize=4096)
def is_the_users(file: str) -> bool:
    return not file.startswith(_NOT_THE_USERS)


def current_origin(path_of: PathOf = lambda module: None) -> Origin:
    """The innermost source line outside PyTorch and lowtide, and the innermost running module."""
    frame: FrameType | None = sys._getframe(1)
    file, line, module, unnamed = "", 0, None, ""
    while frame and not (file and module is not None):
        code = frame.f_code
        if code is _torch.MODULE_CALL_CODE:
            if module is None:
                called = frame.f_locals["self"]
                module, unnamed = path_of(called), unnamed or type(called).__name__
        elif not file and is_the_users(code.co_filename):
            file, line = code.co_filename, frame.f_lineno
        frame = frame.f_back
    return Origin(file, line, unnamed if module is None else module)


def refusal(what: str, advice: str = "") -> CaptureError:
    where = current_origin()
    return CaptureError(f"lowtide cannot capture {what}, at {where}. {advice}".rstrip())
