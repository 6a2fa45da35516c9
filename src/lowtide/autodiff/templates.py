"""Templates: gradient rules traced into small programs, once for each distinct op.

Unless a rule is registered, the template is PyTorch's own formula, traced by running autograd
over that one op on placeholders.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from lowtide import _torch
from lowtide._torch import patches
from lowtide.errors import CaptureError
from lowtide.ir import (
    Builder,
    Op,
    Operator,
    Program,
    TensorType,
    Value,
    kernels,
    operator,
    values_in,
)
from lowtide.ir.assumptions import Assumption, assume, is_noting
from lowtide.ir.operators import RNG, Work
from lowtide.ir.outline import given, key_of, wiring
from lowtide.ir.provenance import with_origins, without_origins
from lowtide.ir.ssa import map_values
from lowtide.record import Tracer
from lowtide.record.tensors.placeholder import non_leaf
from lowtide.support.caching import BoundedCache

F = TypeVar("F", bound=Callable[..., Any])

GradDtype = torch.dtype | Literal["any"]
"""The dtype of a gradient. "any" is for a leaf whose `grad_dtype` is None."""
Wanted = Sequence[GradDtype | None]
"""For each operand, the dtype of its gradient, or None if none is wanted."""

registered_rules: dict[Operator, Callable[..., Any]] = {}
_templates: BoundedCache[Program] = BoundedCache(2048)


def register_rule(target: Any) -> Callable[[F], F]:
    """Set the derivative of an operator, given as an overload or by name.

    The rule is called as `rule(grad, result, *args, **kwargs)` and is written in PyTorch ops. It
    returns the gradient of the first argument, or a tuple with one entry for each leading
    argument. For several results, `grad` and `result` are tuples, and a gradient may be None.
    """
    found = operator(target)

    def register(rule: F) -> F:
        registered_rules[found] = rule
        return rule

    return register


_PASS_SIZES_ON = frozenset(
    operator(f"aten.{name}")
    for name in (
        *("view", "_unsafe_view", "t", "transpose.int", "permute", "unsqueeze", "expand"),
        *("slice.Tensor", "alias", "detach", "clone", "_to_copy", "sum", "sum.dim_IntList"),
        *("index.Tensor", "index_add", "index_select", "gather", "embedding"),
        *("native_layer_norm", "_softmax", "_log_softmax", "nll_loss_forward"),
    )
)
_WITHOUT_A_FORMULA = (operator("aten.silu_backward"), operator("aten.mish_backward"))
"""These are differentiated through their decompositions, for second derivatives."""


def _is_uniform(op: Op) -> bool:
    """Whether the op's derivative does no more with sizes than to copy or multiply them."""
    found = op.operator
    is_product = found.work in (Work.MATMUL, Work.BLOCKED_MATMUL)
    is_known = found.pointwise or is_product or found in _PASS_SIZES_ON
    return is_known and found not in registered_rules


def instantiate(
    builder: Builder, op: Op, tangents: Sequence[Value | None], wanted: Wanted
) -> tuple[Value | None, ...]:
    types = tuple([tangent.type if tangent else None for tangent in tangents])
    template, is_uniform = template_for(op, types, wanted), _is_uniform(op)
    has_scalars = op.operator.pointwise and any(
        isinstance(a, int | float) for a in op.args.values()
    )
    if has_scalars or not is_uniform:
        ops = [op, *given(filter(None, types)), *template.ops]
        assume(
            Assumption(
                _is_traced_alike, (template, (*map(bool, types),), (*wanted,)), ops, is_uniform
            )
        )
    template = with_origins(template) if is_noting() else template
    return builder.inline(template, [*op.operands, *op.defined, *tangents])


def _is_traced_alike(old: Program, given: Sequence[bool], wanted: Wanted, ops: list[Op]) -> bool:
    """Whether the template for `ops[0]` and the tangents after it consists of the other ops."""
    rest = iter(ops[1:])
    tangents = [next(rest).defined[0].type if has_one else None for has_one in given]
    try:
        new = template_for(ops[0], tangents, wanted)
    except CaptureError:
        return False
    return [*map(key_of, new.ops)] == [*map(key_of, rest)] and wiring(new) == wiring(old)


def template_for(op: Op, tangents: Sequence[TensorType | None], wanted: Wanted) -> Program:
    """The program from an op's operands, its results and their gradients to the operands'."""
    rule = registered_rules.get(op.operator)
    key = (op.signature, rule, patches.overrides, *wanted, *tangents)
    try:
        return _templates.get(key) or _templates.put(
            key, _RuleTracer(without_origins(op)).template(rule, tangents, wanted)
        )
    except (RuntimeError, CaptureError) as error:
        message = f"lowtide cannot differentiate {op.operator.name}, at {op.origin}: {error}"
        raise CaptureError(message) from error


class _RuleTracer(Tracer):
    def __init__(self, op: Op) -> None:
        super().__init__()
        # A value that fills two slots gets a gradient from each.
        args = {slot: map_values(lambda v: Value(v.type), arg) for slot, arg in op.args.items()}
        self._op = Op(op.operator, args, map_values(lambda v: Value(v.type), op.results))
        self._forward_is_next = False
        self._in_formula = False

    def template(
        self,
        rule: Callable[..., Any] | None,
        tangents: Sequence[TensorType | None],
        wanted: Wanted,
    ) -> Program:
        op = self._op
        seeds = {result: Value(t) for result, t in zip(op.defined, tangents) if t}
        inputs = (*op.operands, *op.defined, *seeds.values())
        if rule:
            return self.trace(lambda: self._by_rule(rule, seeds), inputs).pruned()
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(self.pack, self.unpack):
            return self.trace(lambda: self._by_autograd(seeds, wanted), inputs).pruned()

    def _by_rule(self, rule: Callable[..., Any], seeds: dict[Value, Value]) -> list[Any]:
        op = self._op
        args = {slot: map_values(self.placeholder, a) for slot, a in op.args.items() if slot != RNG}
        ordered, named = op.operator.split(args)
        own = op.results[: len(op.results) - (RNG in op.args)]
        result = map_values(self.placeholder, own)
        grad = map_values(lambda v: self.placeholder(seeds[v]) if v in seeds else None, own)
        returned = rule(
            *((grad[0], result[0]) if len(own) == 1 else (grad, result)), *ordered, **named
        )
        gradients: dict[Value, Tensor] = {}
        for slot, entry in zip(
            op.operator.slots, returned if type(returned) is tuple else [returned]
        ):
            entries = entry if isinstance(entry, list | tuple) else [entry]
            for value, gradient in zip(values_in([op.args.get(slot)]), entries):
                if gradient is not None:
                    gradients[value] = gradient.sum_to_size(value.type.shape).to(value.type.dtype)
        return [gradients.get(value) for value in op.operands]

    def _by_autograd(self, seeds: dict[Value, Value], wanted: Wanted) -> list[Any]:
        op, target = self._op, self._op.operator
        first = next(value for value, want in zip(op.operands, wanted) if want)
        anchor = self.placeholder(first).requires_grad_()

        def operand(value: Value, want: GradDtype | None) -> Tensor:
            if want == value.type.dtype:
                return non_leaf(anchor, partial(self.placeholder, value))
            tensor = self.placeholder(value)
            if want:  # Only a leaf has a dtype of its own for its gradient.
                tensor.requires_grad_().grad_dtype = None if want == "any" else want
            return tensor

        tensors = dict(zip(op.operands, map(operand, op.operands, wanted)))
        edges = {
            value: torch.autograd.graph.get_gradient_edge(tensors[value])
            for value, want in zip(op.operands, wanted)
            if want
        }
        args = {slot: map_values(tensors.get, arg) for slot, arg in op.args.items() if slot != RNG}
        ordered, named = target.split(args)
        composite = target in _WITHOUT_A_FORMULA and _torch.composite_kernel(target.overload)
        self._forward_is_next = not composite
        results = kernels.arrange(target, args, (composite or target.kernel)(*ordered, **named))
        produced = [leaf for leaf in _torch.tree_leaves(results) if isinstance(leaf, Tensor)]
        pairs = [
            (t, seeds[v]) for v, t in zip(op.defined, produced) if v in seeds and t.requires_grad
        ]
        if not pairs:
            return [None] * len(op.operands)
        self._in_formula = True
        gradients = torch.autograd.grad(
            [tensor for tensor, _ in pairs],
            list(edges.values()),
            [self.placeholder(seed) for _, seed in pairs],
            allow_unused=True,
        )
        return list(map(dict(zip(edges, gradients)).get, op.operands))

    def emit(self, target: Operator, given: dict[str, Any]) -> Any:
        if self._forward_is_next and target is self._op.operator and not target.view_of:
            self._forward_is_next = False
            return self.deliver(target, given, self._op.results)
        if self._in_formula and target.name == "aten.detach":
            # Autograd detaches a saved tensor to unpack it. That must not stop a second derivative.
            target = operator("aten.alias")
        return super().emit(target, given)
