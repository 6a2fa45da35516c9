"""Derives the forward of one micro-batch, its body, from the recorded forward of a batch."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch

from lowtide.distributed.pipeline.streams import with_streams
from lowtide.distributed.pipeline.weighting import terms_of, without_zero_divisors
from lowtide.errors import CaptureError
from lowtide.ir import Builder, Program, TensorType, Value
from lowtide.split import narrow
from lowtide.split.analysis import Cut
from lowtide.split.batch_axis import BatchAxis
from lowtide.split.micro_batches import micro_batch
from lowtide.split.pieces import shares
from lowtide.split.prepare import prepare

Join = Literal["mean", "sum", "same"] | int
"""How an output's micro-batch values combine. An int is an axis to concatenate along."""


class Coupling(Exception):
    """Raised when micro-batches may not give the whole batch's result, with the reason."""

    def __init__(self, reason: str, unbatched: Sequence[int]) -> None:
        super().__init__(reason)
        self.unbatched = unbatched
        """The positions of the arguments that only seem to have the batch's axis."""


@dataclass(frozen=True, eq=False)
class Body:
    """One micro-batch's forward. The batch's loss is the weighted mean of their first outputs."""

    program: Program
    """Takes the recording's inputs, the step's seeds, its own seeds, and its samples' indices."""
    joins: tuple[Join, ...]
    weights: Mapping[Value, int]
    trained: Sequence[Value]


class Forward:
    """A recorded forward, from which bodies are made. It holds no tensor. Output 0 is the loss.

    `is_part` says that the loss is weighted with those of other recordings. With `narrows`, bodies
    are narrowed before they are cut, so that the stages' costs are known.
    """

    def __init__(
        self,
        program: Program,
        weights: Mapping[Value, int],
        trained: Sequence[Value],
        arguments: Sequence[Value],
        generator_ends: Sequence[Value],
        is_part: bool,
        narrows: bool,
    ) -> None:
        self._narrows = narrows
        self._weights, self._trained, self._arguments = weights, trained, arguments
        program, self.roots, root_of = with_streams(program)
        self._program = program = program.pruned()
        self.terms = None
        if is_part:
            self.terms = terms_of(program, [v for v in arguments if v.type.shape], weights)
            self._program = without_zero_divisors(program, self.terms.divisions)
        self.final_roots = [root_of.get(value) for value in generator_ends]
        """For each generator that was drawn from, the root of the stream that it ends on."""
        self._divisions: dict[int, list[Body] | tuple[str, Sequence[int]]] = {}

    @cached_property
    def digest(self) -> str:
        """A hash of the program, to check that all ranks recorded the same one."""
        lines = [
            (op.operator.name, [arg for arg in op.args.values() if isinstance(arg, int | float)])
            for op in self._program.ops
        ]
        types = [(v.type.shape, v.type.dtype, v.stop_gradient) for v in self._program.values()]
        return hashlib.sha256(repr((lines, types)).encode()).hexdigest()

    @cached_property
    def whole(self) -> Body:
        """The body for a batch that runs as a single micro-batch."""
        others: list[Join] = ["same" for _ in self._program.outputs[1:]]
        return self._body(self._program, _extra_inputs(self._program, 0), ("mean", *others))

    def on_its_own(self, is_sampled: Sequence[bool]) -> Body:
        """The body for one of several micro-batches that were recorded separately."""
        joins: list[Join] = []
        for value, has_samples in zip(self._program.outputs, is_sampled):
            if not has_samples and not (value.type.numel == 1 and value.type.is_inexact):
                raise _unjoinable(value)
            joins.append(0 if has_samples else "mean")
        return replace(self.whole, joins=tuple(joins))

    def divided(self, most: int) -> list[Body]:
        """A body for each of up to `most` micro-batches. Raises `Coupling` if samples interact."""
        if most not in self._divisions:
            try:
                self._divisions[most] = self._divide(most)
            except Coupling as reason:
                self._divisions[most] = (str(reason), reason.unbatched)
        if isinstance(known := self._divisions[most], tuple):
            raise Coupling(*known)
        return known

    def _divide(self, most: int) -> list[Body]:
        if most == 1:
            return [self.whole]
        program, reasons = prepare(self._program), list[tuple[int, Coupling]]()
        shapes = [value.type.shape for value in self._arguments]
        samples = sample_count(shapes)
        first = next((shape for shape in shapes if shape), ())
        # Some models take the sequence first.
        for cut in [Cut(0, 1, samples), *(Cut(1, 1, n) for n in first[1:2] if samples > 1)]:
            alike = [i for i, shape in enumerate(shapes) if shape[cut.dim :][:1] == (cut.units,)]
            # An argument such as the positions may have the batch's length by chance.
            for unbatched in [[], *([i] for i in alike[1:]), alike[1:]] if cut.units > 1 else ():
                hints = {self._arguments[i]: cut for i in alike if i not in unbatched}
                axis = BatchAxis(program, hints, self._weights)
                if axis.coupling:
                    if not cut.dim and all(len(shapes[i]) == 1 for i in unbatched):
                        reasons.append((axis.progress, Coupling(axis.coupling, unbatched)))
                    continue
                sizes = shares(cut.units, min(most, cut.units))
                bodies = {size: self._piece(program, axis, size, cut.units) for size in set(sizes)}
                return [bodies[size] for size in sizes]
        if samples == 1:
            return [self.whole]
        raise max(reasons, key=lambda pair: pair[0])[1]

    def _piece(self, program: Program, axis: BatchAxis, size: int, samples: int) -> Body:
        (own_seeds, rows), producers = _extra_inputs(program, size), program.producers()

        def own_state(builder: Builder, state: Value) -> Value:
            source = producers[state]
            return builder.append(source.operator, {**source.args, "seeds": own_seeds}).defined[0]

        def join(value: Value) -> Join:
            if value in axis.totals:
                return "mean" if value.type.is_inexact else "sum"
            if (cut := axis.cuts.get(value)) and cut.outer > 1:
                raise _unjoinable(value)
            return cut.dim if cut else "same"

        piece = micro_batch(program, axis, rows, samples, own_state)
        return self._body(piece, (own_seeds, rows), ("mean", *map(join, program.outputs[1:])))

    def _body(self, program: Program, extra: Sequence[Value], joins: tuple[Join, ...]) -> Body:
        program = replace(program, inputs=(*program.inputs, *extra))
        program = narrow(program, self._trained) if self._narrows else program
        return Body(program, joins, self._weights, self._trained)


def sample_count(shapes: Iterable[Sequence[int]]) -> int:
    """The length of the first argument that has more than one element."""
    return next((shape[0] for shape in shapes if math.prod(shape) > 1), 1)


def _extra_inputs(program: Program, samples: int) -> tuple[Value, Value]:
    rows = TensorType.contiguous([samples], torch.int64)
    return Value(program.inputs[-1].type, stop_gradient=True), Value(rows, stop_gradient=True)


def _unjoinable(value: Value) -> CaptureError:
    return CaptureError(
        f"the step returns or stores a tensor of type {value.type.packed()} that cannot be joined "
        "from micro-batches. Return only means, and tensors whose first axis is the batch."
    )
