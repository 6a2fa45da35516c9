"""Axis facts against kernels, on the operator database; and how much of it has facts."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.utils._pytree import tree_leaves

import lowtide
from conformance import Outcome, Verdict, device, operators
from conformance.axis_samples import SAMPLES, operands
from lowtide.ir import Builder, Op, TensorType, Value, kernels, substitute
from lowtide.ir.facts import MEAN
from lowtide.ir.operators import RNG
from lowtide.split import axes
from lowtide.split.analysis import Cut, OpCuts, op_cuts
from lowtide.split.pieces import piece_of

LEAST_SHARE = 0.9
_ELSEWHERE = ("lowtide.", "_fused_rms_norm", "cudnn", "miopen", "flash_attention", "efficient")
"""These have tests of their own, or no kernel on the CPU."""

_with_facts: dict[str, bool] = {}
_checked = set()


def names() -> list[str]:
    return [*operators.names(), *(f"sample {at}" for at in range(len(SAMPLES)))]


def _run(ops: list[Op], tensors: dict) -> None:
    for op in ops:
        if op.operator.mark:
            tensors.update(
                (v, tensors[op.operands[0]] if op.operator.view_of else None) for v in op.defined
            )
            continue
        args = {slot: substitute(arg, tensors) for slot, arg in op.args.items()}
        for slot in op.operator.written_slots(op.args):
            args[slot] = kernels.map_tensors(torch.clone, args[slot])
        results = tree_leaves(kernels.apply(op.operator, args, torch.device(device())))
        for value, tensor in zip(tree_leaves(op.results), results):
            if value is not None and tensor is not None:
                tensors[value] = kernels.laid_out(tensor, value.type)


def _ways(op: Op) -> set[OpCuts]:
    shapes = enumerate(value.type.shape for value in (*op.operands, *op.defined))
    cuts = ((at, Cut(dim, 1, n)) for at, shape in shapes for dim, n in enumerate(shape) if n > 1)
    return set(filter(None, (op_cuts(op, *each) for each in cuts)))


def _part(tensor: torch.Tensor, cut: Cut | None, start: int, length: int) -> torch.Tensor:
    unit = cut and tensor.shape[cut.dim] // cut.units
    return tensor.narrow(cut.dim, start * unit, length * unit) if cut else tensor


def _pieces(op: Op, way: OpCuts, tensors: dict) -> Iterator[tuple[float, list[torch.Tensor]]]:
    """The share and the results of a piece of one unit, and of one with the rest."""
    units = next(filter(None, way.operands + way.results)).units
    for start, length in ((0, 1), (1, units - 1)):
        parts = [_part(tensors[v], cut, start, length) for v, cut in zip(op.operands, way.operands)]
        if way.adds_to_first and start:
            parts[0] = torch.zeros_like(parts[0])
        given, builder = {Value(TensorType.of(part)): part for part in parts}, Builder()
        results = piece_of(builder, op, way, length, [*given])
        _run(builder.ops, given)
        yield length / units, [given.get(value) for value in results]


def _fault(op: Op, way: OpCuts, tensors: dict) -> str | None:
    shares, results = zip(*_pieces(op, way, tensors))
    for value, cut, parts in zip(op.defined, way.results, zip(*results)):
        if cut:
            whole = torch.cat(parts, cut.dim)
        elif way.reduction:
            whole = sum(
                part * (share if way.reduction == MEAN else 1) for part, share in zip(parts, shares)
            )
        else:
            continue
        wanted = tensors[value]
        if whole.shape != wanted.shape or not whole.to(wanted).allclose(wanted, 1e-3, 1e-3, True):
            return f"{op.operator.name} on {[str(v.type) for v in op.operands]} differs for {way}"
    return None


def _has_a_fact(op: Op) -> bool:
    is_drawn = RNG in op.args and axes.axes_of(op)
    is_free = not op.operands or op.operator.mark or axes.is_reshape(op)
    return bool(is_free or is_drawn or axes.fact_of(op.operator))


def _programs(name: str) -> Iterator[tuple[lowtide.Program, list[torch.Tensor]]]:
    if name.startswith("sample "):
        cases = [(SAMPLES[int(name.split()[1])], [each.to(device()) for each in operands()])]
    else:
        cases = operators.samples(name)
    for function, tensors in cases:
        yield lowtide.capture(function, *tensors).pruned(), tensors


def check(name: str) -> Outcome:
    if name in operators.names() and (skipped := operators.beyond_the_mock(name)):
        return skipped
    has_facts = True
    try:
        for program, given in _programs(name):
            has_facts &= all(map(_has_a_fact, program.ops))
            state = {
                v: x.get_state() if isinstance(x, torch.Generator) else x
                for v, x in program.state.items()
            }
            tensors = {v: x.detach() for v, x in (dict(zip(program.inputs, given)) | state).items()}
            _run(program.ops, tensors)
            for op in program.ops:
                is_checkable = not (op.operator.mark or op.operator.leaves_unset)
                for way in _ways(op) if is_checkable and not axes.is_reshape(op) else ():
                    if fault := _fault(op, way, tensors):
                        return Outcome(Verdict.WRONG, fault)
                    _checked.add(op.operator)
    except lowtide.CaptureError as error:
        has_facts = False
        return Outcome(Verdict.REFUSED, str(error))
    except Exception as error:
        return Outcome(Verdict.FAILED, f"{type(error).__name__}: {error}")
    finally:
        _with_facts[name] = has_facts
    return Outcome(Verdict.EQUAL)


def summary() -> tuple[str, bool]:
    """After all cases: the share of entries whose every op has a fact, and whether all is well."""
    counted = [_with_facts[name] for name in operators.names() if name in _with_facts]
    unchecked = [
        each.name
        for each in axes._FACTS.keys() - _checked
        if not (each.leaves_unset or any(word in each.name for word in _ELSEWHERE))
    ]
    share = sum(counted) / len(counted)
    text = f"{sum(counted)} of {len(counted)} entries have facts for all their ops ({share:.1%})"
    text += f"; no sample splits {', '.join(sorted(unchecked))}" * bool(unchecked)
    return text, share >= LEAST_SHARE and not unchecked
