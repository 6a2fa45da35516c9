"""Names the outermost modules of a step, so that another process gives them the same names.

The order of calls would not do: a function that trains one of two heads calls either first.
"""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from torch import nn

from lowtide.errors import ArgumentError

_DEPTH, _LARGEST_CONTAINER = 4, 256


def roots_of(
    model: object, loss: object, called: Sequence[nn.Module], last_called: Sequence[nn.Module]
) -> dict[str, nn.Module]:
    """The modules with state, by the prefixes of their tensors' names. The model's own is empty.

    A module is named by its class. Where that is not enough, it is named by the variable through
    which `model` or `loss` refers to it, or else by its place among the modules of one call.
    Parameters that such variables hold outside any module get one of their own.
    """
    owner = getattr(model, "__self__", model)
    roots = {"": owner} if isinstance(owner, nn.Module) else {}
    reached = [*_held("model", model), *_held("loss", loss)]
    held = {id(m): (path, m) for path, m in reached if isinstance(m, nn.Module)}
    found = {id(m): m for m in (*(m for _, m in held.values()), *called)}
    inner = {id(inner) for m in found.values() for inner in m.modules() if inner is not m}
    outer = [m for m in found.values() if id(m) not in inner and m is not owner]
    outer = [module for module in outer if _is_apart(module, owner)]
    counts, last = Counter(type(m).__name__ for m in outer), [*map(id, last_called)]
    for module in outer:
        name = type(module).__name__
        if counts[name] > 1 and id(module) in held:
            name = held[id(module)][0]
        elif counts[name] > 1 and id(module) in last:
            name = f"{name}{last.index(id(module))}"
        elif counts[name] > 1:
            raise ArgumentError(
                f"the step has called several modules of the class {name} by turns, and nothing "
                "tells which is which. Make the model one nn.Module that holds them all."
            )
        roots[f"{name}."] = module
    owned = {id(parameter) for root in roots.values() for parameter in root.parameters()}
    bare = {id(p): (path, p) for path, p in reached if isinstance(p, nn.Parameter)}
    named = {path.replace(".", ":"): p for key, (path, p) in bare.items() if key not in owned}
    return roots | ({"bare.": nn.ParameterDict(named)} if named else {})


def _is_apart(module: nn.Module, model: object) -> bool:
    """Whether it has state that is not the model's. A loss may hold the model, or a wrapper."""
    own = model.state_dict(keep_vars=True).values() if isinstance(model, nn.Module) else ()
    return bool({*map(id, module.state_dict(keep_vars=True).values())} - {*map(id, own)})


def _held(path: str, item: Any, depth: int = _DEPTH) -> Iterator[tuple[str, Any]]:
    if isinstance(item, nn.Module | nn.Parameter):
        yield path, item
    elif depth:
        for name, member in _members(item).items():
            yield from _held(f"{path}:{name}", member, depth - 1)


def _members(item: Any) -> Mapping[Any, Any]:
    if inspect.ismethod(item):
        is_module = isinstance(item.__self__, nn.Module)
        return {"self": item.__self__} | ({} if is_module else {"function": item.__func__})
    if inspect.isfunction(item):
        with suppress(ValueError):  # One of its variables is not assigned yet.
            variables = inspect.getclosurevars(item)
            return {**variables.globals, **variables.nonlocals}
    elif isinstance(item, partial):
        return {"function": item.func, **dict(enumerate(item.args)), **item.keywords}
    elif isinstance(item, dict | list | tuple):
        if len(item) <= _LARGEST_CONTAINER:
            return item if isinstance(item, dict) else dict(enumerate(item))
    elif not (inspect.ismodule(item) or inspect.isclass(item)):
        return {k: v for k, v in getattr(item, "__dict__", {}).items() if not k.startswith("_")}
    return {}
