"""What one of PyTorch's functions that is written in Python may call, and so depends on.

A tape answers a call of `F.multi_head_attention_forward` without running it. That is right only
while the names that it uses, such as `F.scaled_dot_product_attention`, mean what they meant.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

from lowtide._torch import patches
from lowtide.support.patching import replaced

_OF_NO_CONSEQUENCE = ("handle_torch_function", "warn", "_check")
"""Functions that pick no op, and from which much else can be reached."""
_ARITHMETIC = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
    "xor",
)
_OTHER_OPERATORS = (
    "neg",
    "invert",
    "abs",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
    "getitem",
    "setitem",
)
_OPERATORS = [
    *(f"__{prefix}{name}__" for name in _ARITHMETIC for prefix in ("", "r", "i")),
    *(f"__{name}__" for name in _OTHER_OPERATORS),
]
"""The methods of a tensor that code calls without naming them."""


class Callees:
    """All that a function reaches by name, as found at one moment. Equal only to itself."""

    def __init__(self, function: FunctionType) -> None:
        self._found: dict[Any, dict[str, Any]] = {}
        self.are_pytorchs = True
        """Whether the function runs nobody else's Python, which could depend on anything."""
        self._visit(function, set())
        self._checks = [
            (getter := attrgetter(*members), owner, getter(owner))
            for owner, members in self._found.items()
        ]

    def _visit(self, function: FunctionType, seen: set[FunctionType]) -> None:
        seen.add(function)
        used = dict.fromkeys([*_names(function.__code__), *_OPERATORS])
        names = [name for name in used if name not in _OF_NO_CONSEQUENCE]
        reached = [cell.cell_contents for cell in function.__closure__ or ()]
        owners: list[Any] = [sys.modules[function.__globals__["__name__"]], Tensor]
        for owner in owners:
            for name in (name for name in names if _has(owner, name)):
                member = self._found.setdefault(owner, {})[name] = getattr(owner, name)
                reached.append(member)
                if _is_a_module_of_torch(member) and member not in owners:
                    owners.append(member)
        for member in filter(callable, reached):
            if not (patches.is_pytorchs(member) or _is_plain(member)):
                self.are_pytorchs = False
            elif (
                type(member) is FunctionType and patches.is_pytorchs(member) and member not in seen
            ):
                self._visit(member, seen)

    def are_current(self) -> bool:
        try:
            for getter, owner, members in self._checks:
                if getter(owner) != members:
                    return False
        except AttributeError:
            return False
        return True

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Make the names mean again what they did."""
        with ExitStack() as stack:
            for owner, members in () if self.are_current() else self._found.items():
                for name, member in members.items():
                    if getattr(owner, name, None) is not member:
                        stack.enter_context(replaced(owner, name, member))
            yield


_known: dict[FunctionType, list[Callees]] = {}
_MOST_VERSIONS = 4


def callees_of(function: FunctionType) -> Callees:
    """The same object for as long as nothing is patched, and again once a patch is undone."""
    versions = _known.get(function) or []
    for version in versions:
        if version.are_current():
            return version
    _known[function] = [*versions[: _MOST_VERSIONS - 1], new := Callees(function)]
    return new


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _has(owner: Any, name: str) -> bool:
    """A module may import something when it is asked for a name that it lacks."""
    is_lazy = type(owner) is ModuleType
    return name in vars(owner) if is_lazy else hasattr(owner, name)


def _is_a_module_of_torch(member: object) -> bool:
    return isinstance(member, ModuleType) and member.__name__.partition(".")[0] == "torch"


def _is_plain(member: Any) -> bool:
    """Whether it is a class, or a function of the standard library's, or a type for annotations."""
    if isinstance(member, type) or type(member).__module__ in ("typing", "types"):
        return True
    module = member.__globals__["__name__"] if type(member) is FunctionType else ""
    return module in sys.stdlib_module_names
