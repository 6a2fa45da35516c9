"""Checks that a program is in SSA form and that its types are the kernels' own."""

from __future__ import annotations

from typing import Any

from lowtide.errors import IRError
from lowtide.ir.infer import NeedsData, infer
from lowtide.ir.operators import RNG
from lowtide.ir.placement import misplaced_operands
from lowtide.ir.printer import Printer
from lowtide.ir.program import Op, Program, Value, map_values, signature, values_in
from lowtide.ir.types import TensorType


def verify(program: Program) -> None:
    """Raise an `IRError` that shows the first faulty op."""
    inputs = values_in(program.inputs)
    defined = set(inputs)
    if len(defined) < len(inputs) or not _are_tensors(program.inputs):
        raise IRError("the inputs must be distinct values, or lists of them")
    for op in program.ops:
        if fault := _fault(op, defined):
            raise IRError(f"{fault}, in\n  {Printer(program).op(op)}")
        defined.update(op.defined)
    if not _are_tensors(program.outputs) or not defined.issuperset(values_in(program.outputs)):
        raise IRError("an output is no value of the program")
    for target, new in program.writes.items():
        if target not in inputs or new not in defined:
            raise IRError("a write-back must put a value of the program into an input")
        if target.type.packed() != new.type.packed():
            raise IRError(f"a write-back puts {new.type} into {target.type}")


def _are_tensors(items: tuple[Any, ...]) -> bool:
    members = (each for item in items for each in (item if type(item) is tuple else (item,)))
    return all(each is None or type(each) is Value for each in members)


def _fault(op: Op, defined: set[Value]) -> str | None:
    if not defined.issuperset(op.operands):
        return "an operand is used before it is defined"
    if not defined.isdisjoint(op.defined) or len(set(op.defined)) < len(op.defined):
        return "a result is defined twice"
    if unknown := op.args.keys() - {*op.operator.slots, RNG}:
        return f"{op.operator.name} has no slot {min(unknown)}"
    for arg in op.args.values():
        if isinstance(arg, Program):
            verify(arg)
    try:
        if op.operator.is_random(op.args) != (RNG in op.args):
            return f"an op takes a generator state in `{RNG}` exactly if it draws"
        # Lowering will copy operands to the op's device.
        moved = {v: Value(v.type._replace(device=to)) for v, to in misplaced_operands(op).items()}
        args = op.reading(moved).args
        expected = infer(op.operator, args, signature(op.operator, args)).types
    except NeedsData:
        return None
    except Exception as error:  # Kernels reject operands with errors of any class.
        return f"{op.operator.name} rejects its operands: {str(error).splitlines()[0]}"
    if expected != map_values(lambda value: value.type, op.results):
        return f"the results should be {_spell(expected)}"
    return None


def _spell(types: Any) -> str:
    if isinstance(types, tuple) and not isinstance(types, TensorType):
        return f"({', '.join(map(_spell, types))})"
    return str(types)
