"""From the forward of a batch to the forward of one micro-batch."""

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
"""How the micro-batches' values give the batch's. A number is an axis to concatenate along."""


class Coupling(Exception):
    """Says why micro-batches may not give the whole batch's result."""

    def __init__(self, reason: str, unbatched: Sequence[int]) -> None:
        super().__init__(reason)
        self.unbatched = unbatched
        """The positions of the arguments that only seem to have the batch's axis."""


@dataclass(frozen=True, eq=False)
class Body:
    """The batch's loss is the weighted mean of its micro-batches' first outputs."""

    program: Program
    """It takes the recording's inputs, the step's seeds, its own seeds, and its samples' rows."""
    joins: tuple[Join, ...]
    weights: Mapping[Value, int]
    trained: Sequence[Value]


class Forward:
    """A recorded forward that holds no tensor. Its first output is the loss."""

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
        """It `is_part` if its loss is weighted with those of other recordings.

        If it `narrows`, it does so before it is cut, so that the stages' costs are known.
        """
        self._narrows = narrows
        self._weights, self._trained, self._arguments = weights, trained, arguments
        program, self.roots, root_of = with_streams(program)
        self._program = program = program.pruned()
        self.terms = None
        if is_part:
            self.terms = terms_of(program, [v for v in arguments if v.type.shape], weights)
            self._program = without_zero_divisors(program, self.terms.divisions)
        self.final_roots = [root_of.get(value) for value in generator_ends]
        """For each generator that was drawn from, the root at which it was last set."""
        self._divisions: dict[int, list[Body] | tuple[str, Sequence[int]]] = {}

    @cached_property
    def digest(self) -> str:
        """Equal on ranks that recorded the same."""
        lines = [
            (op.operator.name, [arg for arg in op.args.values() if isinstance(arg, int | float)])
            for op in self._program.ops
        ]
        types = [(v.type.shape, v.type.dtype, v.stop_gradient) for v in self._program.values()]
        return hashlib.sha256(repr((lines, types)).encode()).hexdigest()

    @cached_property
    def whole(self) -> Body:
        """For a batch that is one micro-batch."""
        others: list[Join] = ["same" for _ in self._program.outputs[1:]]
        return self._body(self._program, _extra_inputs(self._program, 0), ("mean", *others))

    def on_its_own(self, is_sampled: Sequence[bool]) -> Body:
        """For one of several micro-batches that were recorded apart."""
        joins: list[Join] = []
        for value, has_samples in zip(self._program.outputs, is_sampled):
            if not has_samples and not (value.type.numel == 1 and value.type.is_inexact):
                raise _unjoinable(value)
            joins.append(0 if has_samples else "mean")
        return replace(self.whole, joins=tuple(joins))

    def divided(self, most: int) -> list[Body]:
        """A body for each micro-batch. Raises `Coupling`."""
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
        f"the step returns, or leaves behind, a tensor of type {value.type.packed()} that cannot "
        "be put together from micro-batches. Keep to means, and tensors with the batch first."
    )
