"""Computes the values that a model's Python reads, within the budget.

A read is a step without a backward. So it is split and recomputed as needed, and a family serves
its other sizes.
"""

from __future__ import annotations

import math
from contextlib import closing, suppress
from functools import partial

import torch
from torch import Tensor

from lowtide.compiler.budget import Budget, those_that_fit
from lowtide.compiler.compiler import Compiler
from lowtide.compiler.costs import Measured, Tensors
from lowtide.compiler.executable import Executable
from lowtide.compiler.spec import StepSpec
from lowtide.cost import foreign
from lowtide.errors import BudgetError
from lowtide.ir import Origin, Program
from lowtide.ir.placement import result_device, working_device
from lowtide.ir.ssa import NOWHERE
from lowtide.lower import Run
from lowtide.offload.streaming import Streaming
from lowtide.parameters.device_memory import DeviceMemory
from lowtide.parameters.gaps import GapsError
from lowtide.parameters.run import ParameterRun
from lowtide.record import Trace
from lowtide.record.external.sending import Sending
from lowtide.record.reading.reads import Backwards
from lowtide.runtime.expert_loops import merged_read, rounded_up
from lowtide.split.recipe import storage_bytes
from lowtide.support.caching import BoundedCache
from lowtide.support.sizes import format_size
from lowtide.target import LEEWAY_BYTES

_LOWEST, _AMPLE = Budget(), Budget(1 << 60)
_NOT_WORTH_PLANNING = 512 << 10
_WITH_EASE = 8
_BANKS_IN_THE_ROOM = 4
"""A sharded bank of experts is tried whole first, if so many of its size fit."""
_ROOM_BITS = 6
"""What `device_memory=` leaves changes with the batch. Rounded, it needs few compilers."""


class Reader:
    """What one step's reads keep from call to call: a compiler for each budget."""

    def __init__(self, compiler: Compiler) -> None:
        costs = compiler.context.costs
        self.costs = costs if isinstance(costs, Measured) else Measured()
        self.exact = compiler.context.exact
        self._compilers: BoundedCache[Compiler] = BoundedCache(4)
        self.keeps_all_pins = False
        self.backwards = Backwards()
        self.may_stack = True
        """False once copies of experts' weights have not fitted."""

    def compiler(self, budget: Budget) -> Compiler:
        return self._compilers.get(budget) or self._compilers.put(
            budget, Compiler(self.exact, costs=self.costs, is_for_reads=True)
        )


class Reading:
    """The reads of one recording; see `record.reading.reads.Evaluator`.

    Until a share has become bytes, or what is resident is known, reads take the lowest peak, as
    they do under "min". A small read that cannot fit still runs. The step will then fail, but it
    must be recorded to its end to tell which budget would work.
    """

    def __init__(
        self,
        reader: Reader,
        device: DeviceMemory,
        run: ParameterRun,
        sending: Sending,
        streaming: Streaming | None,
    ) -> None:
        self._reader, self._device, self._memory = reader, device, device.budgets.memory
        self.run, self.sending, self.streaming = run, sending, streaming
        self.backwards = reader.backwards
        self.peak = 0
        """The highest so far, without libraries' bytes."""
        self._count = self._guessed = 0

    @property
    def keeps_all_pins(self) -> bool:
        return self._reader.keeps_all_pins

    @keeps_all_pins.setter
    def keeps_all_pins(self, keeps: bool) -> None:
        self._reader.keeps_all_pins = keeps

    def room(self, device: torch.device) -> int | None:
        if self._memory.is_auto:
            self._memory = Budget(int(self._memory.limit(device)))
        budgets = self._device.budgets
        if not (self._memory.bytes and budgets.device):
            return self._memory.bytes
        if not (budgets.resident and budgets.device.bytes):
            return None
        cap = max(int(budgets.cap), 1)
        low_bits = max(cap.bit_length() - _ROOM_BITS, 0)
        return min(self._memory.bytes, cap >> low_bits << low_bits)

    def may_stack(self, program: Program) -> bool:
        """Whether experts' weights may be copied into banks: if they are here, and not at "min"."""
        if not self._reader.may_stack or self.run.stores or self.run.holds_shards:
            return False
        return self.room(result_device(value.type for value in program.inputs)) is not None

    def stop_stacking(self) -> None:
        self._reader.may_stack = False

    def compile(
        self, spec: StepSpec, tensors: Tensors, held: int, room: int | None = None
    ) -> Executable:
        """The code for a spec without a backward, within the budget or in so much `room`."""
        room = room or self._room_for(spec)
        is_small = spec.trace.outline.total(storage_bytes) <= _NOT_WORTH_PLANNING
        budget = Budget(room) if room else _AMPLE if is_small else _LOWEST
        compiler, self._count = self._reader.compiler(budget), self._count + 1
        compiler.steps.reserve(self._count)  # Or each of many reads would evict the next.

        def step(spec: StepSpec) -> Executable:
            return self._device.compile(compiler, spec, tensors, budget, held, self._guessed)

        if self._reader.exact or not (cut := self.run.in_pieces(spec, tensors)).banks:
            return step(spec)
        is_ample = all(_BANKS_IN_THE_ROOM * v.type.nbytes <= (room or 0) for v, _ in cut.banks)
        specs = (spec, cut) if is_ample else (cut, spec)
        return next(those_that_fit(partial(step, each) for each in specs))

    def option_for(self, peak: int, shares_may_grow: bool = False) -> tuple[str, int] | None:
        """The budget that a program with this peak exceeds, and a value for it that it does not."""
        budgets, asked = self._device.budgets, self._device.asked
        cap = math.inf if shares_may_grow and asked.device and asked.device.share else budgets.cap
        most = math.inf if shares_may_grow and asked.memory.share else self._memory.most
        if budgets.resident and peak > cap and cap < most:
            return "device_memory", peak + budgets.resident.total
        return ("memory", peak) if peak > most else None

    def _room_for(self, spec: StepSpec) -> int | None:
        kinds = (value.type for op in spec.trace.outline.models for value in op.defined)
        return self.room(working_device(kinds, ()))

    def __call__(
        self, program: Program, held: int, spare: int | None, guessed: int = 0
    ) -> list[Tensor] | None:
        """`guessed` bytes of the program's peak are a workspace that it may not need."""
        merged = not (self._reader.exact or guessed) and merged_read(program, self.may_stack)
        if not merged:
            return self._run(program, held, spare, guessed)
        try:
            return self._run(merged.program, rounded_up(held + merged.nbytes), spare, 0)
        except BudgetError:
            if not merged.has_stacked:
                raise
        self.stop_stacking()
        return self(program, held, spare)

    def _run(
        self, program: Program, held: int, spare: int | None, guessed: int
    ) -> list[Tensor] | None:
        remote = self.run.routes(program.state)
        held += self.run.held_bytes if remote else self.run.bucket_bytes
        streaming = self.streaming if remote else None
        spec = StepSpec(
            Trace(program), program.outputs, (), (), True, (), remote=remote, streaming=streaming
        )
        try:
            self._guessed = guessed
            executable, taken = self._compile_beside(spec, program.state, held + (spare or 0))
        except BudgetError as error:
            if spare is not None:
                return None
            if isinstance(error, GapsError):
                raise
            origin = program.ops[-1].origin if program.ops else NOWHERE
            self.check_allows(error.minimum_bytes - guessed, origin)
            executable, taken = self.compile(spec, program.state, held, error.minimum_bytes), held
        code, inputs = executable.code, [program.state[value] for value in program.inputs]
        with self.run.reading(code, inputs), closing(Run(code, inputs)) as run, foreign.repeating():
            _, handed = run.resume()
        library = self._reader.costs.library_bytes(spec.trace.outline.models)
        self.peak = max(self.peak, executable.plan.peak_bytes - library - taken + held - guessed)
        return [tensor.detach() for tensor in handed[: len(program.outputs)]]

    def allows(self, peak: int) -> bool:
        return not self._exceeded_by(peak)

    def _exceeded_by(self, peak: int) -> tuple[str, int] | None:
        return self.option_for(peak, shares_may_grow=True) if peak > LEEWAY_BYTES else None

    def check_allows(self, peak: int, origin: Origin) -> None:
        if exceeded := self._exceeded_by(peak):
            name, least = exceeded
            raise BudgetError(
                f"the step does not fit: its forward needs {name}={least} ({format_size(least)}) "
                f"to compute a value that is read after {origin.without_folders()}. "
                "The rest of the step, which cannot be recorded without it, may need more.",
                least,
            ) from None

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
