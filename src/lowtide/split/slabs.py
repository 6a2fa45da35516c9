"""Runs convolutions of very large samples in overlapping slabs, to shrink kernel workspace."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lowtide.ir import Builder, Op, Program, TensorType, Value, operator
from lowtide.ir.operators import Work
from lowtide.ir.registry import primitive
from lowtide.passes.rewrite import rewrite
from lowtide.split.pieces import shares
from lowtide.split.recipe import Piece

aten = torch.ops.aten
_AXIS = 2
_MOST_SLABS = 16
_GEOMETRY = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")


class _Slab:
    """Some rows of the output, and the rows of the padded input that they read."""

    def __init__(self, first: int, count: int, depth: int, taps: int, geometry: Any) -> None:
        stride, padding, dilation = (sizes[0] for sizes in geometry[:3])
        self.rows = (_AXIS, first, count)
        start, self._length = (
            first * stride - padding,
            (count - 1) * stride + dilation * (taps - 1) + 1,
        )
        low, high = (min(max(edge, 0), depth) for edge in (start, start + self._length))
        self.source = (_AXIS, low, high - low)
        self.inside = (_AXIS, min(max(low - start, 0), self._length), high - low)

    def padded(self, whole: Tensor) -> Tensor:
        part = whole.narrow(*self.source)
        if part.shape[_AXIS] == self._length:
            return part
        shape = (*part.shape[:_AXIS], self._length, *part.shape[_AXIS + 1 :])
        padded = part.new_zeros(shape)
        padded.narrow(*self.inside).copy_(part)
        return padded


def _slabs(input: Tensor, weight: Tensor, rows: int, slabs: int, geometry: Any) -> Iterator[_Slab]:
    first = 0
    for count in shares(rows, slabs):
        yield _Slab(first, count, input.shape[_AXIS], weight.shape[_AXIS], geometry)
        first += count


def _unpadded(geometry: Any) -> tuple[Any, ...]:
    return (geometry[0], (0, *geometry[1][1:]), *geometry[2:])


@primitive(result_types=lambda types, **_: types, work=Work.SLABS)
def convolution_in_slabs(
    input: Tensor, weight: Tensor, bias: Any, geometry: Any, slabs: int, types: Sequence[TensorType]
) -> Tensor:
    output = types[0].empty()
    for slab in _slabs(input, weight, output.shape[_AXIS], slabs, geometry):
        part = output.narrow(*slab.rows)
        part.copy_(aten.convolution(slab.padded(input), weight, bias, *_unpadded(geometry)))
    return output


@primitive(
    result_types=lambda types, **_: types,
    returned_slots=(None, None, None),
    shape_only=lambda args: () if args["types"][1] else ("input",),
    work=Work.SLABS,
)
def convolution_backward_in_slabs(
    grad: Tensor, input: Tensor, weight: Tensor, geometry: Any, slabs: int, types: Sequence[Any]
) -> tuple[Any, ...]:
    wide = torch.promote_types(grad.dtype, torch.float32)
    totals = [
        kind and (kind._replace(dtype=wide) if i else kind).zeros() for i, kind in enumerate(types)
    ]
    wanted, bias_size = [kind is not None for kind in types], [len(weight)]
    for slab in _slabs(input, weight, grad.shape[_AXIS], slabs, geometry):
        parts = aten.convolution_backward(
            grad.narrow(*slab.rows),
            slab.padded(input),
            weight,
            bias_size,
            *_unpadded(geometry),
            wanted,
        )
        if wanted[0]:
            totals[0].narrow(*slab.source).add_(parts[0].narrow(*slab.inside))
        for i in (1, 2):
            if wanted[i]:
                totals[i].add_(parts[i])
        del parts
    return tuple(total.to(kind.dtype) if kind else None for total, kind in zip(totals, types))


def in_slabs(program: Program, limit: int) -> tuple[Program, list[Piece]]:
    """Cut the convolutions that still have an operand or result of more than `limit` bytes."""
    pieces = []

    def cut(builder: Builder, op: Op) -> Sequence[Value] | None:
        if op.operator.work is not Work.CONVOLUTION or op.args["transposed"]:
            return None
        source, weight = op.args["input"], op.args["weight"]
        swept = op.args.get("grad_output") or op.defined[0]
        rows, largest = swept.type.shape[_AXIS], max(source.type.nbytes, swept.type.nbytes)
        slabs = min(-(-largest // limit), rows // weight.type.shape[_AXIS], _MOST_SLABS)
        if slabs < 2 or source.type.dtype.is_complex:
            return None
        rank = len(weight.type.shape) - 2
        given = [op.args[slot] for slot in _GEOMETRY]
        geometry = tuple(g * (rank // len(g)) if type(g) is tuple else g for g in given)
        types = tuple(result and result.type for result in op.results)
        if op.operator is operator("aten.convolution"):
            pieces.append(Piece(op.origin, slabs, rows))
            kernel, operands = convolution_in_slabs, (source, weight, op.args["bias"])
        else:
            kernel, operands = convolution_backward_in_slabs, (swept, source, weight)
        args = dict(zip(kernel.slots, (*operands, geometry, slabs, types)))
        return builder.append(kernel, args).defined

    return rewrite(program, cut), pieces
