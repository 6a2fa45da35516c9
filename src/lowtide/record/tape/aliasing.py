"""Where a call's operands lie in their storages, for the calls whose ops depend on that.

A write to a view is recorded as a new value of the whole storage, and an outdated view is cut from
that value again. At another size, the sizes of storages and the offsets of views follow from the
outcomes of earlier calls.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lowtide.ir import TensorType, Value
from lowtide.record.tensors.placeholder import Binding, Storage

Path = tuple[tuple[int, int], ...]
"""The calls that lead from a storage to a view: the number of each, and of its fresh member."""
Span = tuple[TensorType, int]
"""A storage's type, and a view's offset in bytes."""


class Aliasing(NamedTuple):
    """How an operand stands to its storage before a call. It is the same at every size."""

    first: int
    """The first operand in the same storage."""
    is_whole: bool
    is_outdated: bool
    is_unset: bool


class View(NamedTuple):
    """An operand on a tape, as a part of the value `whole`."""

    aliasing: Aliasing
    whole: Value
    path: Path


def bindings_like(
    views: Sequence[View | None], spans: Sequence[Span | None], values: Sequence[Value]
) -> list[tuple[Binding, int]]:
    """A binding and a start for each of `values`, in new storages that are shared as they say."""
    storages: dict[int, Storage] = {}
    found = []
    for view, span, value in zip(views, spans, values):
        if not (view and span):
            found.append((Binding(Storage(value), value), 0))
            continue
        storage = storages.setdefault(view.aliasing.first, Storage(Value(span[0])))
        if view.aliasing.is_whole:
            storage.value = value
        storage.unset = storage.value if view.aliasing.is_unset else None
        binding = Binding(storage, value)
        binding.version -= view.aliasing.is_outdated
        found.append((binding, span[1]))
    return found
