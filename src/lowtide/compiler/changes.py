"""Says why a step is planned again."""

from __future__ import annotations

from typing import NamedTuple

from lowtide.compiler.spec import StepSpec
from lowtide.ir import Op, Value


class PlanInputs(NamedTuple):
    """What a plan was compiled for. Kept to log why a later step needs a new plan."""

    inputs: tuple[Value, ...]
    ops: list[Op]
    gradients: int
    new_gradients: int
    is_fused: bool
    settings: object

    @staticmethod
    def of(spec: StepSpec, is_fused: bool, settings: object) -> PlanInputs:
        counts = len(spec.receivers), sum(receiver.keeps for receiver in spec.receivers)
        return PlanInputs(spec.forward.inputs, spec.forward.ops, *counts, is_fused, settings)

    def since(self, old: PlanInputs) -> str:
        pairs = list(zip(old.ops, self.ops))
        if old.gradients != self.gradients:
            return f"{self.gradients} tensors need a gradient, and {old.gradients} did"
        for before, now in pairs:
            if before.operator is not now.operator:
                return f"it runs {now.operator.name} at {now.origin}, not {before.operator.name}"
        for first, second in zip(old.inputs, self.inputs):
            if first.type != second.type:
                return f"an input of type {first.type} has become {second.type}"
        for before, now in pairs:
            if before.signature != now.signature:
                return f"{now.operator.name} at {now.origin} has other sizes or numbers"
        reasons = {
            "the model runs another number of ops": len(old.ops) != len(self.ops),
            f"{self.new_gradients} gradients are new, and {old.new_gradients} were": (
                old.new_gradients != self.new_gradients
            ),
            "its shape has recurred often enough to be fused": self.is_fused > old.is_fused,
            "the threads, kernel settings or rules changed": old.settings != self.settings,
        }
        return next(
            (why for why, holds in reasons.items() if holds), "its results are used otherwise"
        )
