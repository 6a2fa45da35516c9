"""Which device an op runs on: that of its results."""

from __future__ import annotations

import torch

from lowtide.ir.kernels import result_device
from lowtide.ir.operators import RNG
from lowtide.ir.program import Op, Program, Value, values_in
from lowtide.ir.types import CPU


def device_of(op: Op) -> torch.device:
    return result_device([value.type for value in op.defined])


def misplaced_operands(op: Op) -> dict[Value, torch.device]:
    """The operands, list elements included, that must be copied, and where to."""
    operator = op.operator
    if operator.effect or operator.mark or not op.defined:
        return {}
    device = device_of(op)
    if all(value.type.device == device for value in op.operands):
        return {}
    exempt = {RNG, *operator.any_device, *operator.shape_slots(op.args)}
    bound = values_in(arg for slot, arg in op.args.items() if slot not in exempt)
    return {
        value: device
        for value in bound
        if value.type.device != device and not _is_host_scalar(value, op)
    }


def _is_host_scalar(value: Value, op: Op) -> bool:
    """Kernels take CPU scalars beside tensors on their own device."""
    is_scalar = value.type.device == CPU and not value.type.shape
    return is_scalar and any(other.type.device != CPU for other in op.operands)


def main_device(program: Program) -> torch.device:
    """The budget is for the accelerator, if the program uses one."""
    return result_device([value.type for op in program.ops for value in op.defined])
