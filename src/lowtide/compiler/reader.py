"""Computes the values that a model's Python reads, within the budget.

A read is a step without a backward. So it is split and recomputed as needed, and a family serves
its other sizes.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lowtide.compiler.budget import Budget
from lowtide.compiler.costs import Tensors
from lowtide.compiler.executable import Executable
from lowtide.compiler.spec import StepSpec, routes_of
from lowtide.errors import BudgetError
from lowtide.ir import Program
from lowtide.ir.placement import result_device
from lowtide.lower import Run
from lowtide.record import Trace
from lowtide.record.sending import Sending
from lowtide.split.recipe import storage_bytes
from lowtide.support.caching import BoundedCache

if TYPE_CHECKING:
    from lowtide.compiler.compiler import Compiler

_LOWEST, _AMPLE = Budget(), Budget(1 << 60)
_NOT_WORTH_PLANNING = 512 << 10
_ROOM_BITS = 6
"""What `device_memory=` leaves changes with the batch. Rounded, it needs few compilers."""


class Reader:
    """Compiles reads, with one compiler for each budget."""

    def __init__(self, new_compiler: Callable[[Budget], Compiler]) -> None:
        self._new_compiler = new_compiler
        self._compilers: BoundedCache[Compiler] = BoundedCache(4)

    def compile(self, spec: StepSpec, tensors: Tensors, budget: Budget, held: int) -> Executable:
        compiler = self._compilers.get(budget)
        compiler = compiler or self._compilers.put(budget, self._new_compiler(budget))
        return compiler.step(spec, tensors, held, 0)


class Reading:
    """The reads of one recording; see `record.reads.Evaluator`.

    Until a share has become bytes, or what is resident is known, reads take the lowest peak, as
    they do under "min". A read that cannot fit still runs. The step will then fail, but it must be
    recorded to its end to tell which budget would work.
    """

    def __init__(self, compiler: Compiler, sending: Sending) -> None:
        self._compiler, self._budget, self.sending = compiler, compiler.budget, sending
        self.peers = compiler.peers
        self.peak = 0
        """The highest so far, without libraries' bytes."""

    def room(self, device: torch.device) -> int | None:
        if self._budget.is_auto:
            self._budget = Budget(int(self._budget.limit(device)))
        whole = self._compiler.device
        if not (self._budget.bytes and self._compiler.residents):
            return self._budget.bytes
        if not (whole.resident and whole.budget.bytes):
            return None
        cap = max(int(whole.cap), 1)
        low_bits = max(cap.bit_length() - _ROOM_BITS, 0)
        return min(self._budget.bytes, cap >> low_bits << low_bits)

    def compile(
        self, spec: StepSpec, tensors: Tensors, held: int, room: int | None = None
    ) -> Executable:
        """The code for a spec without a backward, within the budget or in so much `room`."""
        outline = spec.trace.outline
        room = room or self.room(result_device(v.type for op in outline.models for v in op.defined))
        is_small = outline.total(storage_bytes) <= _NOT_WORTH_PLANNING
        budget = Budget(room) if room else _AMPLE if is_small else _LOWEST
        return self._compiler.reader.compile(spec, tensors, budget, held)

    def __call__(self, program: Program, held: int, spare: int | None) -> list[Tensor] | None:
        spec = StepSpec(Trace(program), program.outputs, (), (), True, ())
        spec, held = replace(spec, away=routes_of(program.state)), held + self.peers.held_bytes
        try:
            executable = self.compile(spec, program.state, held + (spare or 0))
        except BudgetError as error:
            if spare is not None:
                return None
            executable = self.compile(spec, program.state, held, error.minimum_bytes)
        code, inputs = executable.code, [program.state[value] for value in program.inputs]
        with self.peers.reading(code, inputs), closing(Run(code, inputs)) as run:
            _, handed = run.resume()
        library = self._compiler.context.costs.library_bytes(spec.trace.outline.models)
        self.peak = max(self.peak, executable.plan.peak_bytes - library - (spare or 0))
        return [tensor.detach() for tensor in handed[: len(program.outputs)]]
