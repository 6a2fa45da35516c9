"""The result of recording: a reusable `Trace`, and the `Bindings` to one call's tensors."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lowtide.ir import Program, Value, primitives
from lowtide.ir.outline import Outline, all_ops, wiring
from lowtide.ir.program import map_values
from lowtide.record.seen import Read
from lowtide.support.caching import HashedKey


@dataclass(frozen=True, eq=False)
class Trace:
    """A recorded forward. It holds no tensor, so it may be kept, and used by many calls."""

    program: Program
    """The recorded ops. The outputs are the values of `Bindings.escaped`, then of `rewritten`."""
    overwritten: frozenset[Value] = frozenset()
    """The inputs that the write-backs change."""
    constants: frozenset[Value] = frozenset()
    """The inputs that the recording itself allocated. `born_bytes` counts their size."""
    born_bytes: int = 0
    peak_bytes: int = 0
    """The recording's peak memory, excluding the programs that compute its reads."""
    reads: Sequence[Read] = ()
    side_effects: Sequence[str] = ()
    """Effects of the forward that a replay would miss. Empty unless recorded for replay."""

    @cached_property
    def wiring(self) -> Hashable:
        """Equal for traces that differ only in sizes and attributes."""
        return wiring(self.program)

    @cached_property
    def aliasing(self) -> Program:
        """The program with only its hooks, and the views through which it makes its outputs."""
        program, wanted, ops = self.program, set(self.program.outputs), []
        for op in reversed(program.ops):
            if (slot := op.operator.view_of) and not wanted.isdisjoint(op.defined):
                wanted.add(op.args[slot])
                ops.append(op)
            elif op.operator is primitives.hook:
                ops.append(op)
        return program.with_ops(ops[::-1])

    @cached_property
    def outline(self) -> Outline:
        return Outline.of(all_ops(self.program))

    @cached_property
    def key(self) -> Hashable:
        """Equal for traces that differ only in names and source lines."""
        return HashedKey((self.wiring, self.outline.classes.tobytes(), self.outline.keys))

    def numbered(self, values: Any) -> Any:
        """Replace the values in nested tuples with numbers that agree between equal-key traces."""
        return map_values(self.number, values)

    def number(self, value: Value) -> int:
        return self._numbers[value]

    @cached_property
    def _numbers(self) -> dict[Value, int]:
        return {value: i for i, value in enumerate(self.program.values())}


@dataclass(frozen=True, eq=False)
class Bindings:
    """The tensors, generators and hooks of one call."""

    inputs: dict[Value, Tensor]
    """The tensor for each input of the trace, in order."""
    result: Any
    """What the model returned, made of placeholders."""
    escaped: list[Any]
    """The placeholders that Python still holds, in the result or anywhere else."""
    histories: frozenset[int]
    """The ids of the `escaped` placeholders that had an autograd history."""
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
    computed: dict[Value, Tensor] = field(default_factory=dict)
    """Results that value reads have computed, and that the step may take as they are."""


class Recording(NamedTuple):
    """One recorded call of a model: its trace, and the tensors bound to it."""

    trace: Trace
    bindings: Bindings
