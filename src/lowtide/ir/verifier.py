"""Checks that a program is in SSA form and that its result types match type inference."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch

from lowtide import _torch
from lowtide.errors import IRError
from lowtide.ir import kernels, shortcuts
from lowtide.ir.infer import NeedsData, infer
from lowtide.ir.operators import RNG, Arguments, Operator
from lowtide.ir.placement import misplaced_operands
from lowtide.ir.printer import Printer
from lowtide.ir.program import Program
from lowtide.ir.registry import is_foreign
from lowtide.ir.ssa import Op, Value, map_values, signature, values_in
from lowtide.ir.types import TensorType
from lowtide.support.caching import BoundedCache

_INTERNAL = re.compile(r"aten\.(_|native_|mkldnn_|\w+_backward)")
"""Kernels that count on their callers' checks, and may crash the process on faulty operands."""
_MOST_TRIAL_ELEMENTS = 16 << 20
_MOST_SURPLUS_RESULTS = 1000

_accepted: BoundedCache[bool] = BoundedCache(8192)
"""The signatures that passed the checks of `_result_types`, which need not be repeated."""


def verify(program: Program) -> None:
    """Raise an `IRError` that shows the first faulty op."""
    inputs = values_in(program.inputs)
    given, defined = set(inputs), set(inputs)
    if len(defined) < len(inputs) or not _are_tensors(program.inputs):
        raise IRError("the inputs must be distinct values, or lists of them")
    for op in program.ops:
        if fault := _fault(op, defined):
            raise IRError(f"{fault}, in\n  {Printer(program).op(op)}")
        defined.update(op.defined)
    _verify_totals(program)
    if not _are_tensors(program.outputs) or not defined.issuperset(values_in(program.outputs)):
        raise IRError("every output must be a value that the program defines")
    for target, new in program.writes.items():
        if target not in given or new not in defined:
            raise IRError("a write-back must put a value of the program into an input")
        if target.type.packed() != new.type.packed():
            raise IRError(f"cannot write {new.type} back into an input of type {target.type}")


def _verify_totals(program: Program) -> None:
    tokens: dict[Value, set[Value]] = defaultdict(set)
    for op in program.ops:
        for total in op.totals:
            tokens[total].add(op.defined[-1])
    for op in program.ops:
        for total in (tokens.keys() & op.data_operands).difference(op.totals):
            if not tokens[total].issubset(op.operands):
                raise IRError("an op that reads a total must take the tokens of all its terms")


def _verify_nested(args: Iterable[Any]) -> None:
    for arg in args:
        if type(arg) is Program:
            verify(arg)
        elif type(arg) is tuple:
            _verify_nested(arg)


def _are_tensors(items: tuple[Any, ...]) -> bool:
    members = (member for item in items for member in (item if type(item) is tuple else (item,)))
    return all(member is None or type(member) is Value for member in members)


def _fault(op: Op, defined: set[Value]) -> str | None:
    if not defined.issuperset(op.operands):
        return "an operand is used before it is defined"
    if not defined.isdisjoint(op.defined) or len(set(op.defined)) < len(op.defined):
        return "a result is defined twice"
    if unknown := op.args.keys() - {*op.operator.slots, RNG}:
        return f"{op.operator.name} has no slot {min(unknown)}"
    _verify_nested(op.args.values())
    try:
        may_draw = RNG in op.args and is_foreign(op.operator)
        if op.operator.is_random(op.args) != (RNG in op.args) and not may_draw:
            return f"random ops, and no others, must take a generator state in `{RNG}`"
        if not _gives_tensors(op):  # It would be run for its effect alone.
            return f"{op.operator.name} gives no tensor" if op.defined else None
        if (pieces := _pieces(op)) > len(op.defined) + _MOST_SURPLUS_RESULTS:
            return f"the result should be a list of {pieces} tensors"
        # Lowering will copy operands to the op's device.
        moved = {v: Value(v.type._replace(device=to)) for v, to in misplaced_operands(op).items()}
        args = op.reading(moved).args
        expected = _result_types(op.operator, args)
    except NeedsData:
        return None
    except Exception as error:  # Kernels reject operands with errors of any class.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        return f"{op.operator.name} rejects its operands: {cause}"
    if expected != map_values(lambda value: value.type, op.results):
        return f"the results should be {_spell(expected)}"
    return None


def _gives_tensors(op: Op) -> bool:
    if op.operator.overload is None or op.operator.writes or RNG in op.args:
        return True
    return any(
        "Tensor" in str(result.type) for result in _torch.schema(op.operator.overload).returns
    )


def _pieces(op: Op) -> int:
    """How many tensors a splitting op would return. A huge count is slow even to infer.

    Zero for other ops, and for invalid arguments, which the kernel reports.
    """
    args = op.operator.complete(op.args)
    whole, dim = args.get("self"), args.get("dim", 0)
    if type(whole) is not Value or type(dim) is not int:
        return 0
    shape = whole.type.shape
    length = shape[dim] if -len(shape) <= dim < len(shape) else 0
    match args:
        case {"split_size": int(size)} if size > 0:
            return -(-length // size)
        case {"chunks": int(chunks)} if chunks > 0:
            return -(-length // -(-length // chunks)) if length else chunks
        case {"sections": int(sections)}:
            return sections
    return length if op.operator.name.startswith("aten.unbind") else 0


def _result_types(operator: Operator, args: Arguments) -> tuple[Any, ...]:
    """Like `infer`, which may run a real kernel on zeros, but safe for any operands.

    Raises `NeedsData` for an op that must be taken on trust.
    """
    if operator.sized_by_kernel(args):
        raise NeedsData
    elements = sum(value.type.numel for value in values_in(args.values()))
    is_risky = _INTERNAL.match(operator.name) or elements > _MOST_TRIAL_ELEMENTS
    is_aten = operator.name.startswith("aten.")
    key = signature(operator, args)
    is_typed = _accepted.get(key) or operator.result_types
    if is_risky and is_aten and not (is_typed or shortcuts.infer(operator, args)):
        try:
            _run_meta_kernel(operator, args)
        except Exception as error:
            if "_backward" in operator.name:  # Some of their meta kernels reject sound operands.
                raise NeedsData from error
            raise
    _accepted.put(key, True)
    return infer(operator, args, key).types


def _run_meta_kernel(operator: Operator, args: Arguments) -> None:
    undecided = suppress(*_torch.NEEDS_DATA, *_torch.NO_META_KERNEL)
    with _torch.plain_dispatch(), _torch.fake_mode(), torch.enable_grad(), undecided:
        given = {slot: arg for slot, arg in args.items() if slot != RNG}
        kernels.apply(operator, {k: map_values(lambda v: v.type.empty(), given[k]) for k in given})


def _spell(types: Any) -> str:
    if isinstance(types, tuple) and not isinstance(types, TensorType):
        return f"({', '.join(map(_spell, types))})"
    return str(types)
