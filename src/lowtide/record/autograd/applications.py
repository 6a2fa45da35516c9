"""Applies an `autograd.Function` in two parts: its Python first, and its autograd node afterwards.

A tape can follow the calls that the Python makes, as it follows the model's. Making the node is one
more call. Since all the Python runs at every step, it may read any state and have any effect.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, NoReturn
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import FunctionCtx

from lowtide import _torch
from lowtide._torch import library
from lowtide.ir import TensorType

_OF_A_REAL_NODE = frozenset(
    [
        *("next_functions", "register_prehook", "saved_variables", "maybe_clear_saved_tensors"),
        *("_raw_saved_tensors", "_materialize_non_diff_grads", "_input_metadata", "_sequence_nr"),
    ]
)


class Context(FunctionCtx):
    """The `ctx` of a function whose node is made later. That node shares its `__dict__`."""

    __slots__ = (
        "_on_misuse",
        "dirty_tensors",
        "materialize_grads",
        "needs_input_grad",
        "non_differentiable",
        "saved_for_forward",
        "saved_tensors",
        "to_save",
    )

    def __init__(self, needs: tuple[bool, ...], on_misuse: Callable[[], NoReturn]) -> None:
        self._on_misuse, self.needs_input_grad, self.materialize_grads = on_misuse, needs, True
        self.saved_tensors: Sequence[Tensor | None] = ()
        self.to_save = self.dirty_tensors = self.non_differentiable = self.saved_for_forward = ()

    def __getattr__(self, name: str) -> NoReturn:
        if hasattr(_torch.PythonNode, name):
            self._on_misuse()
        raise AttributeError(f"the function's context has no attribute {name!r}")


class Parts(NamedTuple):
    """The Python of a function. `forward` takes the context first, as `backward` does."""

    name: str
    forward: Callable[..., Any]
    backward: Callable[..., Any]


def parts_of(function: Any, args: Sequence[Any]) -> tuple[Parts, Sequence[Any]] | None:
    """Those of a `Function`, with all its arguments. None if it needs a real node to run."""
    setup = function.setup_context if function.setup_context != Function.setup_context else None
    is_usual = function.vjp is Function.vjp and not getattr(function, "boxed_grads_call", False)
    if not is_usual or any(map(_asks_for_a_node, (function.forward, function.backward, setup))):
        return None
    if not setup:
        return Parts(function.__name__, function.forward, function.backward), args

    def forward(ctx: Context, *args: Any) -> Any:
        setup(ctx, args, result := function.forward(*args))
        return result

    (bound := inspect.signature(function.forward).bind(*args)).apply_defaults()
    parts = Parts(function.__name__, forward, function.backward)
    return None if bound.kwargs else (parts, bound.args)


def parts_of_op(func: Any, args: Any, kwargs: Any) -> tuple[Parts, Sequence[Any]] | None:
    """Those of a `torch.library.custom_op` that has a derivative."""
    if not (formula := library.formula_of(func)):
        return None
    args, named = library.with_defaults(formula.overload, args, kwargs or {})

    def forward(ctx: Context, *args: Any) -> Any:
        result = formula.overload(*args, **named)
        if formula.setup_context:
            more = {"keyword_only_inputs": named} if named else {}
            formula.setup_context(ctx=ctx, inputs=args, output=result, **more)
        return result

    def backward(ctx: Context, *tangents: Any) -> Any:
        returned = _as_tuple(formula.backward(ctx, *tangents))
        return (*returned, *[None] * (count - len(returned)))  # Defaults need no gradient.

    count = len(args)
    return Parts(formula.name, forward, backward), args


def _asks_for_a_node(function: Any) -> bool:
    code = getattr(function and inspect.unwrap(function), "__code__", None)
    return code is not None and not _OF_A_REAL_NODE.isdisjoint(code.co_names)


class Application:
    """One call of a function. Of its tensors, it keeps only what the context's attributes hold."""

    def __init__(self, parts: Parts, args: Sequence[Any], ctx: Context) -> None:
        self._parts, self.ctx = parts, ctx
        self._takes = [isinstance(arg, Tensor) for arg in args]
        pairs = zip(args, ctx.needs_input_grad, self._takes)
        self.inputs = [(arg.shape, arg.device) if need else None for arg, need, t in pairs if t]
        """For each tensor among the arguments: what its gradient must be like, if it needs one."""

    def forward(self, args: Sequence[Any]) -> Any:
        with torch.no_grad():
            return self._parts.forward(self.ctx, *args)

    def attachment(self, args: Sequence[Any], returned: Any) -> tuple[Attach, list[Tensor]]:
        """The call that makes the node, and its operands."""
        ctx, results = self.ctx, _as_tuple(returned)
        self._returns = [isinstance(result, Tensor) for result in results]
        inputs, outputs = (_tensors(items) for items in (args, results))
        saved, dirty, constant = ctx.to_save, ctx.dirty_tensors, ctx.non_differentiable
        ctx.to_save = ctx.dirty_tensors = ctx.non_differentiable = ctx.saved_for_forward = ()
        for item in (item for item in saved if not isinstance(item, Tensor | None)):
            raise TypeError(f"save_for_backward can only save variables, not {type(item).__name__}")
        self.saved = [None if tensor is None else TensorType.of(tensor) for tensor in saved]
        self.results = [TensorType.of(tensor).packed() for tensor in outputs]
        has_node, marked = torch.is_grad_enabled() and any(self.inputs), set(map(id, constant))
        self.differentiable = tuple(
            has_node and kind.is_inexact and id(tensor) not in marked
            for tensor, kind in zip(outputs, self.results)
        )
        groups = (inputs, outputs, _tensors(saved), dirty, constant)
        attach = Attach(self._parts.name, tuple(map(len, groups)), ctx.materialize_grads)
        return attach, [tensor for group in groups for tensor in group]

    def with_results(self, returned: Any, attached: Sequence[Tensor]) -> Any:
        remaining = iter(attached)
        results = [next(remaining) if isinstance(r, Tensor) else r for r in _as_tuple(returned)]
        return tuple(results) if isinstance(returned, tuple) else results[0]

    @property
    def has_one_backward(self) -> bool:
        """Whether its backward does the same, whichever of the results get a gradient."""
        return self.ctx.materialize_grads or sum(self.differentiable) <= 1

    def gradients(self, saved: Sequence[Tensor], tangents: Sequence[Any]) -> list[Tensor | None]:
        """Run the backward's Python. Tangents and gradients are for the tensors alone."""
        kept, given, count = iter(saved), iter(tangents), len(self._takes)
        self.ctx.saved_tensors = tuple(kind and next(kept) for kind in self.saved)
        try:
            arguments = [next(given) if is_tensor else None for is_tensor in self._returns]
            returned = _as_tuple(self._parts.backward(self.ctx, *arguments))
        finally:
            self.ctx.saved_tensors = ()
        if len(returned) < count or any(extra is not None for extra in returned[count:]):
            raise RuntimeError(
                f"function {self._parts.name}Backward returned an incorrect number of gradients "
                f"(expected {count}, got {len(returned)})"
            )
        return [gradient for gradient, is_tensor in zip(returned, self._takes) if is_tensor]

    def own(self, node: Any) -> None:
        """Become the Python behind `node`."""
        vars(self.ctx).update(vars(node))
        node.__dict__, applications[node] = vars(self.ctx), self


applications = WeakKeyDictionary[Any, Application]()
"""By node."""


class Attach(NamedTuple):
    """A function that gives a forward's results their node, as `apply` does once that has run."""

    name: str
    counts: tuple[int, ...]
    """How many operands are inputs, results, saved, dirty and not differentiable."""
    materializes: bool

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return self.with_node(tensors)[1]

    def with_node(self, tensors: Sequence[Tensor]) -> tuple[Any, tuple[Tensor, ...]]:
        remaining, nodes = iter(tensors), list[Any]()
        inputs, *others = ([next(remaining) for _ in range(count)] for count in self.counts)
        recorder: Any = _torch.innermost_dispatch_mode()
        for tensor in (tensor for tensor in inputs if tensor.requires_grad):
            recorder.binding(tensor)  # It is an input from here on.
        results = _named(self.name).apply((nodes, self.materializes, *others), *inputs)
        return nodes[0], results


class _Attached(Function):
    @staticmethod
    def forward(ctx: Any, payload: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        nodes, materializes, results, saved, dirty, constant = payload
        nodes.append(ctx)
        ctx.set_materialize_grads(materializes)
        ctx.save_for_backward(*saved)
        ctx.mark_dirty(*dirty)
        ctx.mark_non_differentiable(*constant)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> tuple[Tensor | None, ...]:
        return None, *applications[ctx].gradients(ctx.saved_tensors, tangents)


@cache
def _named(name: str) -> Any:
    """Errors name a node by its function's class."""
    return type(name, (_Attached,), {})


def _as_tuple(returned: Any) -> tuple[Any, ...]:
    return returned if isinstance(returned, tuple) else (returned,)


def _tensors(items: Sequence[Any]) -> list[Tensor]:
    return [item for item in items if isinstance(item, Tensor)]
