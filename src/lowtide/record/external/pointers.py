"""Finds the pointer arguments that a Triton kernel writes through."""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from torch import Tensor

from lowtide import _torch
from lowtide.ir import TensorType
from lowtide.support.caching import BoundedCache

_DERIVES_POINTERS = {"make_block_ptr", "advance", "multiple_of", "max_contiguous", "where", "to"}

_known: BoundedCache[frozenset[str]] = BoundedCache(4096)


def written_arguments(function: Any, arguments: Mapping[str, Any]) -> frozenset[str]:
    """The arguments written to, by PyTorch's conservative analysis of Triton's IR."""
    if not hasattr(function, "params"):  # Under TRITON_INTERPRET=1 there is no IR.
        return _not_only_loaded(function.fn)

    def kind(parameter: Any) -> object:
        argument = arguments[parameter.name]
        if isinstance(argument, Tensor):
            return argument.dtype
        return argument if parameter.is_constexpr else (type(argument), argument == 1)

    key = (function, *map(kind, function.params))
    if (known := _known.get(key)) is not None:
        return known
    given = {name: arguments[name] for name in function.arg_names}
    types = {
        name: TensorType.of(argument)
        for name, argument in given.items()
        if isinstance(argument, Tensor)
    }
    with _torch.plain_dispatch(), _torch.fake_mode():
        blanks = given | {name: kind.empty() for name, kind in types.items()}
        return _known.put(key, frozenset(_torch.triton_written_arguments(function, blanks)))


@cache
def _not_only_loaded(function: Any) -> frozenset[str]:
    """The arguments that, judging by the kernel's source, may reach a call other than `tl.load`."""
    nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))
    found: set[str] = set()
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        if _name(call) not in ("load", *_DERIVES_POINTERS):
            found.update(name for part in (*call.args, *call.keywords) for name in _names(part))
    assignments = [n for n in nodes if isinstance(n, ast.Assign | ast.AugAssign | ast.AnnAssign)]
    for _ in assignments:  # Enough rounds to follow a name back through every assignment.
        for assignment in assignments:
            targets = (
                assignment.targets if isinstance(assignment, ast.Assign) else [assignment.target]
            )
            if assignment.value and any(
                name in found for target in targets for name in _names(target)
            ):
                found.update(_names(assignment.value))
    return frozenset(found)


def _name(call: ast.Call) -> str:
    return getattr(call.func, "attr", "")


def _names(node: ast.AST) -> Iterator[str]:
    """The names that an expression may pass on as pointers. Loads and `.dtype` pass on none."""
    if isinstance(node, ast.Name):
        yield node.id
    elif (
        not (isinstance(node, ast.Call) and _name(node) == "load")
        and getattr(node, "attr", "") != "dtype"
    ):
        for child in ast.iter_child_nodes(node):
            yield from _names(child)
