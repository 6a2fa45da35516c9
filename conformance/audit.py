"""Holds each operator's declared facts against what its kernel is seen to do."""

from __future__ import annotations

import sys

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from conformance import device
from lowtide.ir import TensorType, Value, kernels, operator
from lowtide.ir.infer import NeedsData, infer
from lowtide.ir.operators import RNG
from lowtide.ir.placement import default_generator
from lowtide.ir.registry import writing_variant
from lowtide.ir.ssa import signature


def _tensors(tree) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def _copy(tree):
    return tree_map_only(Tensor, lambda x: kernels.copy_as(x, TensorType.of(x)), tree)


def _same(first, second) -> bool:
    pairs = zip(_tensors(first), _tensors(second), strict=True)
    return all(
        a.shape == b.shape and torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)
        for a, b in pairs
    )


def _generator_state() -> Tensor:
    return default_generator(torch.device(device())).get_state()


def _shares_memory(a: Tensor, b: Tensor) -> bool:
    return a.numel() > 0 and a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


class Audit(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.only_layouts = False
        self.sees_layouts = "conformance.mockcuda" not in sys.modules
        """The mock's kernels are the CPU's, whose strides say nothing about CUDA's."""
        self.faults: list[str] = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        target = operator(func)
        given = dict(zip(target.slots, args), **kwargs or {})
        is_plain = all(
            x.layout == torch.strided and not x._is_zerotensor() for x in _tensors(given)
        )
        if not is_plain or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs or {})
        before, state = None if self.only_layouts else _copy(given), _generator_state()
        result = func(*args, **kwargs or {})
        if all(x.layout == torch.strided for x in _tensors(result)):
            drew = not torch.equal(state, _generator_state())
            faults = [] if self.only_layouts else [*_faults(target, given, before, result, drew)]
            if self.sees_layouts and torch.is_grad_enabled() and not any(target.returned_slots):
                faults += _layout_faults(target, given, result)
            self.faults += [f"{target.name} {fault}" for fault in faults]
        return result


def _layout_faults(target, given, result):
    """A forward sees strides: a dropout mask follows them, and `reshape` copies or not by them."""
    args = {slot: _as_values(arg) for slot, arg in given.items() if slot != "generator"}
    if target.is_random(args):
        args[RNG] = _as_values(_generator_state())
    try:
        types = infer(target, args, signature(target, args)).types
    except NeedsData:
        return
    recorded = tree_leaves(types, is_leaf=lambda node: isinstance(node, TensorType))
    for kind, real in zip(recorded, tree_leaves(result)):
        is_comparable = torch.is_tensor(real) and kind is not None and kind.shape == real.shape
        if is_comparable and not kind.same_layout(TensorType.of(real)):
            operands = ", ".join(str(TensorType.of(x)) for x in _tensors(given))
            yield f"gives {TensorType.of(real)} for {operands}, and is recorded as {kind}"


def _as_values(item):
    if isinstance(item, list | tuple):
        return tuple(map(_as_values, item))
    return Value(TensorType.of(item)) if torch.is_tensor(item) else item


def _faults(target, given, before, result, drew):
    written = target.written_slots(given)
    if drew and not target.is_random(given):
        yield "draws"
    for slot in given.keys() - set(written):
        targets = [a for each in written for a in _tensors(given[each])]
        is_apart = not any(_shares_memory(a, b) for a in targets for b in _tensors(given[slot]))
        if is_apart and not _same(given[slot], before[slot]):
            yield f"writes {slot}"
        aliased = any(_shares_memory(a, b) for a in _tensors(result) for b in _tensors(given[slot]))
        if aliased and slot != target.view_of and not written:
            yield f"aliases {slot}"
    if drew or "empty" in target.name:
        return

    def rerun(kernel, **changes):
        ordered, named = kernel.split(_copy(before) | changes)
        return kernel.kernel(*ordered, **named)

    for slot in target.shape_slots(given):
        noise = _copy(before[slot])
        noise.untyped_storage().fill_(1)
        if not _same(rerun(target, **{slot: noise}), result):
            yield f"reads the contents of {slot}"
    for slot in given if target.single_pass and not written else ():
        is_alike = torch.is_tensor(given[slot]) and TensorType.of(given[slot]) == TensorType.of(
            result
        )
        if is_alike and (variant := writing_variant(target, slot)):
            reused = _copy(before[slot])
            if not _same(
                rerun(variant, **{slot: reused, variant.returned_slots[0]: reused}), result
            ):
                yield f"cannot write over {slot}"
