"""Finds what other code has put in place of PyTorch's own functions and kernels."""

from __future__ import annotations

import gc
import os
import re
import sys
import types
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

_C: Any = torch._C
_FOLDER = os.path.dirname(torch.__file__) + os.sep
_DISPATCHING = torch.overrides.handle_torch_function.__code__
COMPILED = frozenset(
    [
        *(types.BuiltinFunctionType, types.MethodDescriptorType),
        *(types.MethodWrapperType, types.WrapperDescriptorType),
    ]
)
"""The classes of functions that are written in C."""

_BINDINGS = {
    Tensor: dict(vars(_C.TensorBase)),
    **{
        namespace: dict(vars(namespace))
        for namespace in (_C._nn, _C._linalg, _C._fft, _C._special, _C._sparse)
    },
}
"""The namespaces in which a compiled function looks itself up for a mode, with their contents."""

# Functions


def is_pytorchs(function: Any) -> bool:
    """Whether a callable is compiled, or PyTorch's own. A wrapper may have copied its names."""
    kind = type(function)
    if kind is types.FunctionType:
        return function.__code__.co_filename.startswith(_FOLDER)
    return kind in COMPILED or kind.__module__.partition(".")[0] == "torch"


def really_called(func: Any) -> Any:
    """The function whose call has reached a function mode under the name `func`.

    PyTorch's functions name themselves by looking their name up. If a wrapper has taken that name,
    and has called them, the mode is told of the wrapper, which must not run a second time.
    """
    caller: Any = sys._getframe(1)
    while caller.f_code.co_name == "__torch_function__":
        caller = caller.f_back
    if caller.f_code is _DISPATCHING:
        code = caller.f_back.f_code
        return _function_of(code) if code.co_filename.startswith(_FOLDER) else func
    for namespace, originals in _BINDINGS.items():
        for name in (name for name, member in vars(namespace).items() if member is func):
            return originals.get(name) if type(originals.get(name)) in COMPILED else None
    return func


@cache
def _function_of(code: types.CodeType) -> types.FunctionType:
    functions = (
        referrer for referrer in gc.get_referrers(code) if isinstance(referrer, types.FunctionType)
    )
    return next(function for function in functions if function.__code__ is code)


# Kernels


class Overrides(NamedTuple):
    """The ATen operators for which other code has registered something with `torch.library`."""

    kernels: frozenset[str] = frozenset()
    """Those whose kernel for a device it has replaced, as in "aten::add.Tensor"."""
    others: frozenset[str] = frozenset()
    """Those for which its Python runs before any kernel, as in autograd's or autocast's place."""


_REGISTRATION = re.compile(
    r"^(\w+)(?:\[alias\])?: registered at (.*?):\d+ :: \(none\)", re.MULTILINE
)
_IRRELEVANT = re.compile(
    "Meta|.*(MPS|XPU|XLA|HPU|MTIA|PrivateUse|Sparse|Nested|Quantized|FuncTorch)"
)
_registered: set[str] = set()
overrides = Overrides()
"""As of the last `find_overrides`."""


def find_overrides() -> Overrides:
    global _registered, overrides
    if _registered == torch.library._impls:
        return overrides
    _registered, kernels, others = set(torch.library._impls), set(), set()
    entries = (entry.split("/") for entry in _registered)
    for name in {f"aten::{e[1]}" for e in entries if e[0] == "aten" and e[-1] != "Meta"}:
        table = _C._dispatch_dump(name := name.removesuffix(".default"))
        for key, file in _REGISTRATION.findall(table):
            is_own = file.startswith(_FOLDER) and file != torch.library.__file__
            if is_own or file.endswith(".cpp") or _IRRELEVANT.match(key):
                continue
            if not key.startswith(("CPU", "CUDA", "CompositeExplicit")):
                others.add(name)
            elif key != "CUDA" or torch.version.cuda or "CUDA (inactive)" in table:
                kernels.add(name)  # In a build without CUDA, a first kernel replaces none.
    overrides = Overrides(frozenset(kernels), frozenset(others))
    return overrides
