"""Records the backward of autograd nodes that bring their own: custom `Function`s, above all."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lowtide import _torch
from lowtide.ir import Builder, Op, Program, TensorType, Value, primitives, values_in
from lowtide.ir.kernels import generator_lock
from lowtide.record.recorder import Recorder


def finish(recorder: Recorder, node: Any, unfinished: Op) -> list[Op]:
    """A function that says it has no backward is an error only if a gradient reaches it."""
    try:
        return [_record_backward(recorder, node, unfinished)]
    except (NotImplementedError, AssertionError) as error:
        builder, reason = Builder(), f"{node.name()}, which raises {error!r}"
    builder.origin, sources = unfinished.origin, tuple(unfinished.operands)
    for carrier in unfinished.defined:
        args = {"like": builder.blank(carrier.type), "sources": sources, "reason": reason}
        builder.ops.append(Op(primitives.undifferentiable, args, (carrier,), unfinished.origin))
    return builder.ops


def _record_backward(recorder: Recorder, node: Any, unfinished: Op) -> Op:
    """The `custom` op for `node`, complete. The recorder's modes must be active."""
    builder, inputs = recorder.builder, unfinished.args["inputs"]
    first = len(builder.ops)
    tangents = tuple(Value(carrier.type) for carrier in unfinished.defined)
    recorder.journal = []
    resume_draws = recorder.draws.suspend()
    live_generators: list[torch.Generator] = []

    def read_live(generator: torch.Generator, type: TensorType) -> Value:
        live_generators.append(generator)
        request = recorder.add_callback(lambda: [generator.get_state()])
        return builder.call(primitives.host, request, (), (type,))[0]

    recorder.draws.read_live = read_live
    try:
        with torch.no_grad(), _torch.no_autocast():
            gradients = _call(node, [recorder.placeholder(value) for value in tangents], inputs)
        outputs = recorder.convert(gradients, recorder.data)
        for generator, state in recorder.draws.drawn().items():
            if generator in live_generators:
                request = recorder.add_callback(_state_setter(generator))
                builder.call(primitives.host, request, (state,), ())
    finally:
        recorder.draws.read_live = None
        resume_draws()
        recorder.rewind()
        ops = builder.ops[first:]
        del builder.ops[first:]
        recorder.reads.forget(first)

    own = {*tangents, *(value for op in ops for value in op.defined)}
    read = [*(value for op in ops for value in op.operands), *values_in(outputs)]
    saved = tuple(dict.fromkeys(value for value in read if value not in own))
    body = Program((tangents, saved), ops, outputs)
    args = {"inputs": inputs, "saved": saved, "backward": body, "hooks": _hooks(recorder, node)}
    return Op(primitives.custom, args, unfinished.results, unfinished.origin)


def _call(node: Any, tangents: list[Tensor], inputs: Sequence[Value | None]) -> list[Tensor | None]:
    """One gradient for each of `inputs`, brought to its shape and dtype as the engine would."""
    is_python = isinstance(node, _torch.PythonNode)
    returned = node.apply(*tangents) if is_python else node(*tangents)
    returned = returned if isinstance(returned, tuple) else (returned,)
    if is_python:
        needed = node.needs_input_grad
        if len(returned) < len(needed) or any(g is not None for g in returned[len(needed) :]):
            raise RuntimeError(
                f"function {node.name()} returned an incorrect number of gradients "
                f"(expected {len(needed)}, got {len(returned)})"
            )
        wanted = iter([gradient for gradient, need in zip(returned, needed) if need])
        returned = [value and next(wanted) for value in inputs]
    return [
        None if value is None or gradient is None else _fit(gradient, value.type)
        for value, gradient in zip(inputs, returned)
    ]


def _fit(gradient: Tensor, type: TensorType) -> Tensor:
    if gradient.shape != type.shape:
        gradient = gradient.sum_to_size(type.shape)
    return gradient.to(type.device, type.dtype)


def _state_setter(generator: torch.Generator) -> Callable[[Tensor], list[Tensor]]:
    def set_state(state: Tensor) -> list[Tensor]:
        with generator_lock:
            generator.set_state(state)
        return []

    return set_state


def _hooks(recorder: Recorder, node: Any) -> tuple[int | None, int | None]:
    """Requests for the node's hooks, which is how modules' backward hooks are made."""
    before, after = _torch.node_hooks(node.register_prehook), _torch.node_hooks(node.register_hook)
    count = len(node.next_functions)

    def run_before(*tangents: Any) -> Sequence[Any]:
        for hook in before:
            tangents = hook(tangents) or tangents
        return tangents

    def run_after(*both: Any) -> Sequence[Any]:
        gradients, tangents = both[:count], both[count:]
        for hook in after:
            gradients = hook(gradients, tangents) or gradients
        return gradients

    return (
        recorder.add_callback(run_before) if before else None,
        recorder.add_callback(run_after) if after else None,
    )
