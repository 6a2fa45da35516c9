"""Records single calls on the side, to find their outcomes while a tape is followed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lowtide import _torch
from lowtide.ir import Operator, TensorType, Value, operator
from lowtide.ir.placement import default_generator
from lowtide.record.interceptor import Interceptor
from lowtide.record.reading.reads import Evaluator
from lowtide.record.recorder import Recorder
from lowtide.record.state.rollback import Rollback
from lowtide.record.tape.aliasing import Span, bindings_like
from lowtide.record.tape.calls import Pattern, thawed
from lowtide.record.tape.outcomes import Observation, Outcome
from lowtide.record.tape.resizing import Resizer
from lowtide.record.tape.tape import Entry
from lowtide.record.tensors.placeholder import Binding, non_leaf


class Scratch(Recorder):
    """A recorder whose calls work on stand-ins, and leave the generators alone.

    A read sees the program so far, as the `Resizer` gives it. The constants that calls make here,
    and the values that reads keep, count for the step.
    """

    def __init__(self, evaluate: Evaluator) -> None:
        super().__init__(evaluate, Rollback(), lambda module: None, for_replay=False)
        self._interceptor = Interceptor(self)
        self._in_use: list[Value] = []
        self._shown: tuple[Resizer | None, int] = (None, 0)
        with _torch.plain_dispatch():
            self._anchor = torch.empty(0, requires_grad=True)

    def close(self) -> None:
        super().close()
        del self._interceptor

    def prepare_op(self) -> None:
        self.gradients.settle()
        self.is_tracking, self.wanted = torch.is_grad_enabled() and self.journal is None, 0

    def values_in_use(self) -> list[Value]:
        return self._in_use + super().values_in_use()

    def begin_draw(
        self, target: Operator, generator: Any, device: torch.device
    ) -> tuple[Value, Callable[[Value], None]]:
        with _torch.plain_dispatch():
            return Value(TensorType.of(default_generator(device).get_state())), lambda end: None

    def show(self, resizer: Resizer, tensors: Sequence[Any], entry: Entry) -> list[Value | None]:
        """Take in the program before `entry`, a read. Returns the values of that one's operands."""
        first = self._shown[1] if self._shown[0] is resizer else 0
        for earlier in resizer.tape.entries[first : len(resizer.outcomes)]:
            self.builder.ops += map(resizer.op, earlier.ops)
            for value, slot in earlier.inputs:
                self.inputs.lend(resizer.value(value), tensors[slot])
        self._shown = (resizer, len(resizer.outcomes))
        self._in_use = [*map(resizer.value, entry.in_use)]
        values = [value and resizer.value(value) for value in entry.values]
        for at, slot in enumerate(entry.step.slots):
            if values[at] is None:
                values[at] = self.inputs.lend(Value(TensorType.of(tensors[slot])), tensors[slot])
        return values

    def call(
        self, entry: Entry, pattern: Pattern, values: Sequence[Any], spans: Sequence[Span | None]
    ) -> tuple[Outcome, Any, list[Tensor]]:
        """Make the call on `values`. Returns the outcome, the result and the new constants."""
        func, slots = entry.step.func, entry.step.slots
        made: dict[int, Tensor] = {}
        places: Sequence[Any] = bindings_like(entry.views, spans, values) or [()] * len(slots)
        for slot, value, requires_grad, place in zip(slots, values, entry.requires_grad, places):
            if slot not in made:
                make = self._stand_in if requires_grad else self.placeholder
                made[slot] = make(value, *place)
        operands = [made[slot] for slot in slots]
        self.journal = [] if entry.is_backward else None
        seen = Observation(self, func, operands)
        with _torch.in_place_of_mode(self):
            result = self._interceptor.__torch_function__(func, (), *thawed(pattern, operands))
        self.gradients.settle()
        outcome = seen.outcome(result)
        self.gradients.forget_graph()
        return outcome, result, [self.inputs.sources[value] for value in seen.constants]

    def _stand_in(self, value: Value, binding: Binding | None = None, start: int = 0) -> Tensor:
        if not binding:
            value = self.builder.define(_ALIAS, {"self": value}, (Value(value.type),)).defined[0]
        with torch.enable_grad():
            stand_in = non_leaf(self._anchor, partial(self.placeholder, value, binding, start))
        self.gradients.link(stand_in, value)
        return stand_in


_ALIAS = operator("aten.alias")
