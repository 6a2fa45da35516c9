"""The result of recording: what the model computes, and the tensors that it does so on."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lowtide.ir import Program, Value
from lowtide.ir.program import map_values
from lowtide.record.seen import Read


@dataclass(frozen=True, eq=False)
class Trace:
    """A recorded forward. It holds no tensor, so it may be kept, and used by many calls."""

    program: Program
    """Its outputs stand for the bindings' `escaped`, and then for their `rewritten`."""
    overwritten: frozenset[Value] = frozenset()
    """The inputs that the write-backs change."""
    constants: frozenset[Value] = frozenset()
    """The inputs that the recording itself allocated, in `born_bytes`."""
    born_bytes: int = 0
    peak_bytes: int = 0
    """The most that the recording held between its value reads."""
    reads: Sequence[Read] = ()
    side_effects: Sequence[str] = ()
    """What the forward did that a replay would miss, if it was recorded for one."""

    @cached_property
    def key(self) -> Hashable:
        """Equal for traces that differ only in names and source lines."""
        return self.program.key()

    def numbered(self, values: Any) -> Any:
        """Nested tuples of values, in a form that can be compared between traces of one key."""
        return map_values(self._numbers.__getitem__, values)

    @cached_property
    def _numbers(self) -> dict[Value, int]:
        return {value: i for i, value in enumerate(self.program.values())}


@dataclass(frozen=True, eq=False)
class Bindings:
    """The tensors, generators and hooks of one call."""

    inputs: dict[Value, Tensor]
    """For each input of the trace, in order."""
    result: Any
    """What the model returned, made of placeholders."""
    escaped: list[Any]
    """The placeholders that Python still holds, in the result or anywhere else."""
    histories: frozenset[int]
    """The ids of those among `escaped` that autograd had a graph for."""
    rewritten: list[Tensor]
    """Real tensors that were overwritten by something that has a gradient."""
    receivers: dict[Value, Tensor]
    """The tensors that want a gradient: real ones, and leaves among `escaped`."""
    generator_starts: dict[Value, torch.Generator]
    generator_ends: dict[torch.Generator, Value]
    callbacks: list[Callable[..., Sequence[Tensor | None]]]
    modules: list[nn.Module]
    undo: Callable[[], None]
    """Puts the model and its arguments back as they were before the call."""


class Recording(NamedTuple):
    """One call of a model."""

    trace: Trace
    bindings: Bindings
