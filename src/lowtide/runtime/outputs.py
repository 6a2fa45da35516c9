"""Rebuilds outputs that alias each other or an input, so that autograd knows they are views."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from lowtide import _torch
from lowtide.ir import Op, Program, Value, kernels, primitives, substitute


class Outputs:
    """Splits a program's outputs into `bases`, which the step computes, and `views` of them.

    Views are made under autograd, so a later write to one affects the gradients of the others.
    """

    def __init__(self, program: Program, views_inputs: bool = True) -> None:
        """Unless it `views_inputs`, which need their data at hand, the step makes such views."""
        self._values: tuple[Value, ...] = program.outputs
        self._views = views = {
            v: op for op in program.ops if op.operator.view_of for v in op.defined
        }
        hooked = primitives.hooked(program.ops)
        self._paths: dict[Value, list[Op]] = {}
        ends: dict[Value, Value] = {}
        for output in self._values:
            value, path = output, []
            while value in views and not views[value].operator.mark and value not in hooked:
                path.append(op := views[value])
                value = op.args[op.operator.view_of or ""]
            self._paths[output], ends[output] = path[::-1], value
        unchanged = set(program.inputs) - program.writes.keys() if views_inputs else set()
        sharers = Counter(ends[output] for output in self._values)
        self._base = {
            output: end if sharers[end] > 1 or end in unchanged else output
            for output, end in ends.items()
        }
        bases = dict.fromkeys(self._base.values())
        self.bases = tuple(base for base in bases if base not in unchanged)
        self.views = [output for output, base in self._base.items() if base is not output]

    def root(self, value: Value) -> Value:
        """What an output is a view of, in the end."""
        while op := self._views.get(value):
            value = op.args[op.operator.view_of or ""]
        return value

    def make_view(self, output: Value, made: dict[Value, Tensor]) -> Tensor:
        """Add one of `views`, and the views on the way to it, to `made`."""
        for op in self._paths[output]:
            if op.defined[0] not in made:
                args = {slot: substitute(arg, made) for slot, arg in op.args.items()}
                with torch.set_grad_enabled(not op.defined[0].stop_gradient):
                    results = _torch.tree_leaves(kernels.apply(op.operator, args))
                made.update(
                    (v, t.detach() if v.stop_gradient else t) for v, t in zip(op.defined, results)
                )
        return made[output]

    def rebuild(self, bases: Mapping[Value, Tensor], stay: Iterable[Tensor] = ()) -> list[Tensor]:
        """Make a distinct tensor object for each output, reusing none of those in `stay`."""
        made, taken = dict(bases), {id(tensor) for tensor in stay}
        tensors = []
        for output in self._values:
            tensor = made[output] if self._base[output] is output else self.make_view(output, made)
            tensors.append(tensor.view_as(tensor) if id(tensor) in taken else tensor)
            taken.add(id(tensor))
        return tensors
