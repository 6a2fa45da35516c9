"""Runs ops during recording when Python needs their value, output shape or side effect."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lowtide import _torch
from lowtide.ir import Operator, kernels, operator, values_in
from lowtide.ir.infer import NeedsData, new_values, types_of
from lowtide.ir.operators import RNG, Arguments
from lowtide.record.origins import refusal
from lowtide.record.reading.seen import Read, measured_run, run_eagerly
from lowtide.record.tensors.fingerprints import FINGERPRINT_BYTES, Fingerprints
from lowtide.record.tensors.placeholder import Placeholder, start_of
from lowtide.record.tracer import Advance
from lowtide.record.tracking import Tracker

_ITSELF = operator("aten.alias")
_USUAL_BYTES_AN_ELEMENT = 48
"""Estimated peak bytes per input element of ops like `nonzero` and `unique`, results included."""


class EagerOps:
    """Runs ops on real data during recording, and logs each in `seen` for a replay to check."""

    def __init__(self, recorder: Tracker, takes_fingerprints: bool) -> None:
        self._recorder, self._takes_fingerprints = recorder, takes_fingerprints
        self.seen: list[Read] = []

    def contents(self, tensor: Tensor, anywhere: bool = False) -> Tensor:
        """Compute the contents of `tensor` as a real tensor, `anywhere` or on its own device."""
        with _torch.no_torch_function():
            is_foreign = not isinstance(tensor, Placeholder) and _torch.has_own_dispatch(
                type(tensor)
            )
            if is_foreign or tensor.layout != torch.strided:
                return tensor
            value = self._recorder.data(tensor)
            (real,) = self._recorder.reads.show([value], anywhere=anywhere)
        self._note(self._read(_ITSELF, {"self": value}, True), [real])
        return real

    def without_tensor_result(self, target: Operator, given: dict[str, Any]) -> Any:
        """Handle an op that returns no new tensor: a scalar read, a write or a side effect."""
        has_tensor = bool(_tensors(given))
        if target.overload.namespace == "profiler" or target.name == "aten._local_scalar_dense":
            return self.run_for_its_results(target, given, self._data(given))
        if has_tensor and (target.writes or target.returned_slots):
            return self._recorder.emit(target, given)
        return self.run_for_its_effect(target, given)

    def run_for_its_effect(self, target: Operator, given: dict[str, Any]) -> Any:
        """Run an op such as an assertion or a print during recording, so once per step."""
        recorder, args = self._recorder, self._data(given)
        is_tracked = recorder.is_tracking and any(t.requires_grad for t in _tensors(given))
        if target.writes or (target.returned_slots and is_tracked):
            raise refusal(
                f"{target.name}, which has a side effect as well as a write or a gradient",
                "Move the side effect into a separate op.",
            )
        if target.overload.namespace == "aten" and target.name != "aten._print":
            return self.run_for_its_results(target, given, args)
        recorder.side_effects.append(f"the model calls {target.name}, which has a side effect")
        recorder.reads.send_all()  # The op may communicate too.
        operands = values_in(args.values())
        fetched = recorder.reads.show(operands, sum(value.type.nbytes for value in operands))
        with _torch.plain_dispatch():
            copies = [tensor.clone() for tensor in fetched]
            fingerprints = Fingerprints(copies)
            results = run_eagerly(target, args, dict(zip(operands, copies)))
            if fingerprints.changed():
                raise refusal(
                    f"{target.name}, which writes to an argument that its schema does not mark",
                    "Name that argument in mutates_args.",
                )
        recorder.reads.note_work(fetched, sum(t.nbytes + 3 * FINGERPRINT_BYTES for t in copies))
        self.seen.append(self._read(target, args, True))
        return self._as_constants(results)

    def run_for_its_results(
        self,
        target: Operator,
        given: dict[str, Any],
        args: Arguments,
        advance: Advance | None = None,
    ) -> Any:
        """Run an op whose result or output shape depends on the values of its operands."""
        recorder, shown = self._recorder, self._enough_for_the_types(target, args)
        operands = values_in(shown.values())
        spare = _USUAL_BYTES_AN_ELEMENT * sum(value.type.numel for value in operands)
        is_number = target.name == "aten._local_scalar_dense"
        real = dict(zip(operands, recorder.reads.show(operands, spare, anywhere=is_number)))
        with _torch.plain_dispatch():
            if not is_number:
                recorder.reads.check_room(target, shown, real)
            results, peak = measured_run(target, shown, real)
            if advance and torch.equal(results[-1], real[args[RNG]]):  # It has drawn nothing.
                args = shown = {slot: arg for slot, arg in args.items() if slot != RNG}
                results, advance = results[:-1], None
            try:
                types = types_of(results)
            except NeedsData:
                raise refusal(f"{target.name}, whose result is not a plain dense tensor") from None
        recorder.reads.note_work(real.values(), peak)
        tensors = _tensors(results)
        is_inexact = any(t.is_floating_point() or t.is_complex() for t in tensors)
        needs_rule = recorder.wanted and is_inexact
        is_constant = not (needs_rule or target.writes or (target.view_of and tensors))
        if operands:
            self._note(self._read(target, shown, is_constant), results)
        if is_constant:
            if advance:
                advance(recorder.data(recorder.constant(results.pop())))
            return self._as_constants(results)
        op = recorder.builder.define(target, args, new_values(types))
        if advance:
            advance(op.results[-1])
        for value in op.defined:
            value.stop_gradient = not recorder.is_tracking
        viewed = [real[args[target.view_of]]] if target.view_of else []
        offsets = [start_of(tensor) - start_of(base) for base in viewed for tensor in tensors]
        return recorder.deliver(target, given, op.results, offsets)

    def _enough_for_the_types(self, target: Operator, args: Arguments) -> Arguments:
        """`args` with zeros for an operand that need not be computed, as the step runs the op."""
        if not (target.sized_without and self._recorder.wanted):
            return args
        builder, kind = self._recorder.builder, args[target.sized_without].type
        zero = builder.full(kind._replace(shape=(), strides=()), 0)
        return {**args, target.sized_without: builder.call("aten.expand", zero, kind.shape)}

    def _data(self, given: dict[str, Any]) -> Arguments:
        recorder = self._recorder
        return {slot: recorder.convert(arg, recorder.data) for slot, arg in given.items()}

    def _read(self, target: Operator, args: Arguments, sees_contents: bool) -> Read:
        return Read(target, args, sees_contents, len(self._recorder.builder.ops))

    def _note(self, read: Read, results: Any) -> None:
        self.seen.append(read.with_fingerprint(results) if self._takes_fingerprints else read)

    def _as_constants(self, results: list[Any]) -> Any:
        results = list(kernels.map_tensors(self._recorder.constant, results))
        return results[0] if len(results) == 1 else tuple(results) or None


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in _torch.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
