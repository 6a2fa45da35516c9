"""Computes the values that a model's Python reads, within the budget.

A read is a step without a backward. So it is split and recomputed as needed, and a family serves
its other sizes.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lowtide.compiler.budget import Budget
from lowtide.compiler.costs import Tensors
from lowtide.compiler.executable import Executable
from lowtide.compiler.spec import StepSpec, routes_of
from lowtide.cost import foreign
from lowtide.errors import BudgetError
from lowtide.ir import Program
from lowtide.ir.placement import result_device
from lowtide.lower import Run
from lowtide.record import Trace
from lowtide.record.external.sending import Sending
from lowtide.split.recipe import storage_bytes
from lowtide.support.caching import BoundedCache
from lowtide.support.sizes import format_size
from lowtide.target import LEEWAY_BYTES

if TYPE_CHECKING:
    from lowtide.compiler.compiler import Compiler

_LOWEST, _AMPLE = Budget(), Budget(1 << 60)
_NOT_WORTH_PLANNING = 512 << 10
_WITH_EASE = 8
_ROOM_BITS = 6
"""What `device_memory=` leaves changes with the batch. Rounded, it needs few compilers."""


class Reader:
    """Compiles reads, with one compiler for each budget."""

    def __init__(self, new_compiler: Callable[[Budget], Compiler]) -> None:
        self._new_compiler = new_compiler
        self._compilers: BoundedCache[Compiler] = BoundedCache(4)
        self.keeps_all_pins = False

    def compiler(self, budget: Budget) -> Compiler:
        return self._compilers.get(budget) or self._compilers.put(
            budget, self._new_compiler(budget)
        )


class Reading:
    """The reads of one recording; see `record.reading.reads.Evaluator`.

    Until a share has become bytes, or what is resident is known, reads take the lowest peak, as
    they do under "min". A small read that cannot fit still runs. The step will then fail, but it
    must be recorded to its end to tell which budget would work.
    """

    def __init__(self, compiler: Compiler, sending: Sending) -> None:
        self._compiler, self._budget, self.sending = compiler, compiler.budget, sending
        self.peers = compiler.peers
        self.peak = 0
        """The highest so far, without libraries' bytes."""
        self._count = 0

    @property
    def keeps_all_pins(self) -> bool:
        return self._compiler.reader.keeps_all_pins

    @keeps_all_pins.setter
    def keeps_all_pins(self, keeps: bool) -> None:
        self._compiler.reader.keeps_all_pins = keeps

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
        room = room or self._room_for(spec)
        is_small = outline.total(storage_bytes) <= _NOT_WORTH_PLANNING
        budget = Budget(room) if room else _AMPLE if is_small else _LOWEST
        compiler, self._count = self._compiler.reader.compiler(budget), self._count + 1
        compiler.steps.reserve(self._count)  # Or each of many reads would evict the next.
        return compiler.step(spec, tensors, held, 0)

    def _room_for(self, spec: StepSpec) -> int | None:
        models = spec.trace.outline.models
        return self.room(result_device(value.type for op in models for value in op.defined))

    def __call__(
        self, program: Program, held: int, spare: int | None, guessed: int = 0
    ) -> list[Tensor] | None:
        """`guessed` bytes of the program's peak are a workspace that it may not need."""
        spec = StepSpec(Trace(program), program.outputs, (), (), True, ())
        spec, held = replace(spec, remote=routes_of(program.state)), held + self.peers.held_bytes
        try:
            executable, taken = self._compile_beside(spec, program.state, held + (spare or 0))
        except BudgetError as error:
            if spare is not None:
                return None
            if error.minimum_bytes - guessed > max(self._room_for(spec) or 0, LEEWAY_BYTES):
                raise self._too_large(program, error.minimum_bytes) from None
            executable, taken = self.compile(spec, program.state, held, error.minimum_bytes), held
        code, inputs = executable.code, [program.state[value] for value in program.inputs]
        with (
            self.peers.reading(code, inputs),
            closing(Run(code, inputs)) as run,
            foreign.repeating(),
        ):
            _, handed = run.resume()
        library = self._compiler.context.costs.library_bytes(spec.trace.outline.models)
        self.peak = max(self.peak, executable.plan.peak_bytes - library - taken + held - guessed)
        return [tensor.detach() for tensor in handed[: len(program.outputs)]]

    def _too_large(self, program: Program, least: int) -> BudgetError:
        whole, name = self._compiler.device, "memory"
        if whole.resident and whole.cap < self._budget.most:
            least, name = least + whole.resident.total, "device_memory"
        return BudgetError(
            f"the step does not fit: its forward needs {name}={least} ({format_size(least)}) to "
            f"compute a value that is read after {program.ops[-1].origin.without_folders()}. "
            "The rest of the step, which cannot be recorded without that value, may need more.",
            least,
        )

    def _compile_beside(
        self, spec: StepSpec, tensors: Tensors, held: int
    ) -> tuple[Executable, int]:
        """Code that fits beside `held` bytes, and the bytes that it was planned beside.

        Those are rounded where there is room to spare, so that like reads share their code.
        """
        room = self._room_for(spec)
        if not room:
            return self.compile(spec, tensors, 0), 0
        if max(held, _WITH_EASE * spec.trace.outline.total(storage_bytes)) <= room // 2:
            with suppress(BudgetError):
                return self.compile(spec, tensors, room // 2), room // 2
        return self.compile(spec, tensors, held), held
