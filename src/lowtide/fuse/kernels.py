"""Wraps each fused region in an operator, whose kernel is compiled before its cost is measured."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lowtide import _torch
from lowtide.fuse import members
from lowtide.fuse.dialect import Dialect
from lowtide.ir import Op, Operator, Program, TensorType, Value, primitives
from lowtide.ir.loops import everywhere
from lowtide.ir.program import map_values
from lowtide.support.caching import BoundedCache
from lowtide.target import Target

_VERSION = 4
"""Increase this when the implementation of a fusible op or Inductor's settings change."""
_NAMED_OPS = 4

_operators: BoundedCache[Operator] = BoundedCache(1024)


class Kernel:
    """A region's kernel. The result reuses input `overwritten`; `aligned` inputs have offset 0."""

    def __init__(
        self,
        region: Program,
        overwritten: int | None,
        aligned: Sequence[bool],
        target: Target,
        dialect: Dialect,
    ) -> None:
        self.target, self._dialect = target, dialect
        self._region, self._overwritten, self._aligned = region, overwritten, aligned
        self.result_type: TensorType = region.outputs[0].type
        self._views = [
            None if i == overwritten else dialect.read_as(region, v)
            for i, v in enumerate(region.inputs)
        ]
        identity = (_VERSION, str(region), overwritten, aligned, torch.get_num_threads())
        self.digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
        self.compiled: Callable[[list[Tensor]], Sequence[Tensor]]

    @property
    def is_built(self) -> bool:
        return hasattr(self, "compiled")

    def __call__(self, *operands: Tensor) -> Tensor:
        results = self.compiled(self._viewed(operands))
        if self._overwritten is None:
            return results[0]
        target = operands[self._overwritten]
        return target.copy_(results[0]) if results else target

    def _viewed(self, operands: Sequence[Tensor]) -> list[Tensor]:
        return [t.view(dtype) if dtype else t for t, dtype in zip(operands, self._views)]

    def source(self) -> str:
        if self._overwritten is not None:
            with suppress(KeyError):  # Inductor loses some row buffers in in-place kernels.
                return self._source(self._overwritten)
        return self._source(None)

    def _source(self, overwritten: int | None) -> str:
        def function(*operands: Tensor) -> list[Tensor]:
            result = self.spelled(*operands)
            if overwritten is None:
                return [result.clone()]  # The result must not alias an operand.
            operands[overwritten].copy_(result)
            return []

        def examples() -> list[Tensor]:
            pairs = zip(self._region.inputs, self._aligned)
            return self._viewed([_blank(value.type, is_aligned) for value, is_aligned in pairs])

        strides = [self.result_type.strides] if overwritten is None else []
        return _torch.inductor_source(function, examples, strides)

    def spelled(self, *viewed: Tensor) -> Tensor:
        given = [t.float() != 0 if to is torch.uint8 else t for t, to in zip(viewed, self._views)]
        tensors = dict(zip(self._region.inputs, given))
        for op in self._region.ops:
            tensors[op.defined[0]] = result = members.apply(op, tensors, self._dialect)
        return result


def _blank(kind: TensorType, is_aligned: bool) -> Tensor:
    flat = torch.empty(kind.extent + 1, dtype=kind.dtype, device=kind.device)
    return flat.as_strided(kind.shape, kind.strides, int(not is_aligned))


def region_key(region: Program) -> Hashable:
    number = {value: i for i, value in enumerate(region.values())}.__getitem__
    return tuple([(op.signature, *map(number, op.operands)) for op in region.ops])


def with_kernels(program: Program, target: Target, dialect: Dialect) -> Program:
    """Turn each `lowtide.fused` op into a call of its region's kernel. Equal regions share one."""

    def with_kernel(op: Op) -> Op:
        _, region, overwritten, aligned = map(op.arg, primitives.fused.slots)
        call = _operator(region, overwritten, aligned, target, dialect)
        return op.replace(call, dict(zip(call.slots, op.operands)))

    def with_all(body: Program) -> Program:
        ops = [with_kernel(op) if op.operator is primitives.fused else op for op in body.ops]
        return body.with_ops(ops)

    return everywhere(with_all)(program)


def _operator(
    region: Program,
    overwritten: int | None,
    aligned: Sequence[bool],
    target: Target,
    dialect: Dialect,
) -> Operator:
    kind = region.outputs[0].type
    aligned = aligned if dialect.assumes_alignment else [True] * len(aligned)
    key = (region_key(region), overwritten, *aligned, target)
    if known := _operators.get(key):
        return known
    kernel = Kernel(_anonymous(region), overwritten, aligned, target, dialect)
    names = [
        op.operator.name.split(".")[1].strip("_") for op in region.ops if not op.operator.view_of
    ]
    slots = tuple(f"x{i}" for i in range(len(region.inputs)))
    written = None if overwritten is None else slots[overwritten]
    fused = Operator(
        name="_".join(["fused", *[*dict.fromkeys(names)][-_NAMED_OPS:], kernel.digest]),
        kernel=kernel,
        slots=slots,
        positional=len(slots),
        returned_slots=(written,),
        writes=(written,) if written else (),
        result_types=lambda **_: (kind,),
        takes_zeros=True,
        scratch=sum(op.defined[0].type.packed().nbytes for op in region.ops),
    )
    return _operators.put(key, fused)


def _anonymous(region: Program) -> Program:
    """A copy of `region` without names or source locations, so that equal regions can share it."""
    fresh = {value: Value(value.type) for value in region.values()}

    def renamed(item: Any) -> Any:
        return map_values(fresh.__getitem__, item)

    ops = [Op(op.operator, op.reading(fresh).args, renamed(op.results)) for op in region.ops]
    return Program(renamed(region.inputs), ops, renamed(region.outputs))
