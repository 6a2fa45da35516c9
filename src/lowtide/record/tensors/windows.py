"""Builds the IR that reads or writes a view, given its strides and offset in the storage."""

from __future__ import annotations

from lowtide.ir import Builder, TensorType, Value, primitives
from lowtide.record.origins import refusal


def cut(builder: Builder, whole: Value, part: TensorType, offset: int) -> Value:
    """The view of type `part` that begins `offset` bytes into `whole`."""
    if offset == 0 and whole.type == part:
        return whole
    if part.dtype != whole.type.dtype or part.conj != whole.type.conj or part.neg:
        return _cut_other_dtype(builder, whole, part, offset)
    if offset == 0 and _same_elements(whole.type, part):
        return builder.with_strides(builder.call("aten.view", whole, part.shape), part.strides)
    first = offset // part.dtype.itemsize
    return builder.call(primitives.window, whole, part.shape, part.strides, first)


def paste(builder: Builder, whole: Value, part: Value, offset: int) -> Value:
    """`whole` with `part` written `offset` bytes into it."""
    if offset == 0 and whole.type == part.type:
        return part
    if part.type.dtype != whole.type.dtype or part.type.conj != whole.type.conj or part.type.neg:
        return _paste_other_dtype(builder, whole, part, offset)
    if offset == 0 and _same_elements(whole.type, part.type):
        return cut(builder, part, whole.type, 0)
    first = offset // part.type.dtype.itemsize
    return builder.call(primitives.scatter, whole, part, part.type.strides, first)


def _cut_other_dtype(builder: Builder, whole: Value, part: TensorType, offset: int) -> Value:
    call = builder.call
    if whole.type.conj:
        return cut(builder, call("aten._conj", whole), part, offset)
    if part.conj:
        return call("aten._conj", cut(builder, whole, part._replace(conj=False), offset))
    if part.neg:
        return call("aten._neg_view", cut(builder, whole, part._replace(neg=False), offset))
    if whole.type.dtype.is_complex and whole.type.dtype.to_real() == part.dtype:
        return cut(builder, call("aten.view_as_real", whole), part, offset)
    if part.dtype.is_complex and part.dtype.to_real() == whole.type.dtype:
        pairs = (*part.shape, 2), (*(2 * step for step in part.strides), 1)
        real = TensorType(*pairs, whole.type.dtype, part.device)
        return call("aten.view_as_complex", cut(builder, whole, real, offset))
    if part.dtype.itemsize == whole.type.dtype.itemsize and part.dtype != whole.type.dtype:
        return cut(builder, call("aten.view.dtype", whole, part.dtype), part, offset)
    raise refusal(f"a write to memory that is seen both as {whole.type} and as {part}")


def _paste_other_dtype(builder: Builder, whole: Value, part: Value, offset: int) -> Value:
    call = builder.call
    if part.type.conj or part.type.neg:
        return paste(
            builder, whole, call("aten._conj" if part.type.conj else "aten._neg_view", part), offset
        )
    if part.type.dtype.is_complex:
        return paste(builder, whole, call("aten.view_as_real", part), offset)
    if whole.type.conj or whole.type.dtype.is_complex:
        plain = call("aten._conj" if whole.type.conj else "aten.view_as_real", whole)
        return cut(builder, paste(builder, plain, part, offset), whole.type, 0)
    return paste(
        builder, whole, cut(builder, part, part.type._replace(dtype=whole.type.dtype), 0), offset
    )


def _same_elements(a: TensorType, b: TensorType) -> bool:
    return a.numel == b.numel and a.is_contiguous and b.is_contiguous
