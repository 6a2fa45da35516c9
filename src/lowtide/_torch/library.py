"""What `torch.library` knows of an operator that is not ATen's."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch._library import custom_ops, utils
from torch._ops import OpOverload, OpOverloadPacket

_C: Any = torch._C
_ABOVE_THE_KERNEL = ("AutocastCPU", "AutocastCUDA", "CompositeImplicitAutograd")
_AUTOGRAD = ("Autograd", "AutogradCPU", "AutogradCUDA")


class Formula(NamedTuple):
    """What `register_autograd` was given."""

    name: str
    overload: Any
    backward: Callable[..., Any]
    setup_context: Callable[..., Any] | None


def _overload_of(func: Any) -> Any:
    if isinstance(func, OpOverloadPacket):
        return func.default if func.overloads() == ["default"] else None
    return func if isinstance(func, OpOverload) else None


def is_operator(func: object) -> bool:
    return isinstance(func, OpOverload | OpOverloadPacket)


def goes_straight_to_its_kernel(func: Any) -> bool:
    """Whether a call of this operator that needs no gradient runs nobody's code before that."""
    if not (overload := _overload_of(func)):
        return False
    is_custom = custom_ops._maybe_get_opdef(overload) is not None
    keys = _ABOVE_THE_KERNEL if is_custom else _ABOVE_THE_KERNEL + _AUTOGRAD
    return not any(_C._dispatch_has_kernel_for_dispatch_key(overload.name(), key) for key in keys)


def formula_of(func: Any) -> Formula | None:
    """The derivative of a `custom_op` on single tensors, if autograd is the first to see it."""
    overload = _overload_of(func)
    definition: Any = overload and custom_ops._maybe_get_opdef(overload)
    if not (definition and definition._backward_fn and _has_no_lists(overload)):
        return None
    name = f"GeneratedBackwardFor_{overload._namespace}_{overload._opname}_{overload._overloadname}"
    formula = Formula(name, overload, definition._backward_fn, definition._setup_context_fn)
    return formula if goes_straight_to_its_kernel(overload) else None


@cache
def _has_no_lists(overload: Any) -> bool:
    slots = (*overload._schema.arguments, *overload._schema.returns)
    return not any(utils.is_tensorlist_like_type(slot.type) for slot in slots)


def with_defaults(
    overload: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """All arguments, as the dispatcher would pass them on: by position where they can be."""
    slots, ordered, named = overload._schema.arguments, [], {}
    for at, slot in enumerate(slots):
        arg = args[at] if at < len(args) else kwargs.get(slot.name, slot.default_value)
        arg = list(arg) if isinstance(arg, tuple) else arg
        if slot.kwarg_only:
            named[slot.name] = arg
        else:
            ordered.append(arg)
    return ordered, named
