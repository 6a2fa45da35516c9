"""Leaves a backward that reads a gradient's value to the step, which runs it on real tensors."""

from __future__ import annotations

import dis
from collections.abc import Callable, Sequence
from itertools import compress
from types import CodeType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from lowtide import _torch
from lowtide.errors import CaptureError
from lowtide.ir import TensorType, primitives
from lowtide.ir.requests import Backward
from lowtide.record.autograd.applications import Context, Parts, parts_by_node, run_backward
from lowtide.record.origins import is_the_users
from lowtide.record.recorder import Recorder
from lowtide.record.state.watching import submit
from lowtide.record.tensors.placeholder import Placeholder

Like = tuple[Sequence[int], torch.dtype, torch.device]
"""What a gradient must be like."""


def parts_of_node(node: Any) -> Parts | None:
    """None for a node that is written in C++."""
    if not isinstance(node, _torch.PythonNode):
        return None
    function = _torch.function_of(node)
    has_vjp = function.vjp is not torch.autograd.Function.vjp
    backward = function.vjp if has_vjp else function.backward
    return parts_by_node.get(node) or Parts(function, function.__name__, function.forward, backward)


def check_may_run_again(parts: Parts, read: BaseException) -> None:
    """Refuse a backward that assigns to outside state before `read`: it would do so twice."""
    place = read.__traceback__
    while place:
        code = place.tb_frame.f_code
        earlier = [each for each in dis.get_instructions(code) if each.offset < place.tb_lasti]
        if is_the_users(code.co_filename) and any(_changes_state(each, code) for each in earlier):
            raise CaptureError(
                f"lowtide cannot capture the backward of {parts.name}, which assigns to an "
                "attribute, item or global and then reads a gradient's value, at "
                f"{code.co_filename}:{place.tb_lineno}. Read the value first."
            ) from None
        place = place.tb_next


def _changes_state(instruction: dis.Instruction, code: CodeType) -> bool:
    action, _, target = instruction.opname.partition("_")
    is_outside = target in ("ATTR", "SUBSCR", "SLICE", "GLOBAL") or (
        target == "DEREF" and instruction.argval in code.co_freevars
    )
    return action in ("STORE", "DELETE") and is_outside


def on_the_host(
    recorder: Recorder,
    parts: Parts,
    ctx: Any,
    saved: Sequence[Tensor | None],
    tangents: Sequence[Tensor | None],
    likes: Sequence[Like | None],
) -> list[Tensor | None]:
    """Record a request to run the backward. Returns a gradient for each of `likes` but None."""
    held = {name: item for name, item in vars(ctx).items() if isinstance(item, Placeholder)}
    given = [*saved, *tangents, *held.values()]
    is_handed = [isinstance(t, Placeholder) or hasattr(t, "records_as_plain") for t in given]
    others = [None if flag else tensor for tensor, flag in zip(given, is_handed)]
    own = Context(ctx.needs_input_grad, _refuse_a_node)  # A node would keep the graph alive.
    vars(own).update(vars(ctx) | dict.fromkeys(held))
    call = _caller(parts, own, len(saved), [*held], others, is_handed, likes)
    request = recorder.add_callback(call)
    recorder.lost_savings[
        f"the backward of {parts.name} reads a gradient, so it runs as Python, whole and on copies"
    ] = None
    wanted = tuple(filter(None, likes))
    results = iter(submit(recorder, Hosted(request.number), wanted, *compress(given, is_handed)))
    return [like and next(results) for like in likes]


class Hosted(NamedTuple):
    """Asks for the callback with this number, as a function of its results' types and operands."""

    number: int

    def record(self, recorder: Recorder, likes: Sequence[Like], *tensors: Tensor) -> list[Tensor]:
        types = tuple(TensorType.contiguous(*like) for like in likes)
        operands = recorder.convert(tensors, recorder.data)
        results = recorder.builder.call(primitives.host, Backward(self.number), operands, types)
        with _torch.plain_dispatch():
            return [*map(recorder.placeholder, results)]


def _caller(
    parts: Parts,
    ctx: Context,
    count: int,
    attributes: Sequence[str],
    others: Sequence[Tensor | None],
    is_handed: Sequence[bool],
    likes: Sequence[Like | None],
) -> Callable[..., list[Tensor]]:
    def call(*handed: Tensor) -> list[Tensor]:
        remaining = iter(handed)
        given = [next(remaining) if flag else other for other, flag in zip(others, is_handed)]
        vars(ctx).update({name: given.pop() for name in reversed(attributes)})
        try:
            with torch.no_grad(), _torch.no_autocast():
                gradients = run_backward(parts, ctx, given[:count], given[count:])
                return [_copied(parts, g, like) for g, like in zip(gradients, likes) if like]
        finally:
            vars(ctx).update(dict.fromkeys(attributes))

    return call


def _copied(parts: Parts, gradient: Tensor | None, like: Like) -> Tensor:
    """The step may write over what it gets."""
    if gradient is None or gradient.layout != torch.strided:
        raise CaptureError(
            f"the backward of {parts.name} has read a gradient's value, so the step expects a "
            f"dense gradient of each input that needs one, but it gives {_kind_of(gradient)}. Give "
            "a dense tensor, or detach that input."
        )
    return TensorType.contiguous(*like).empty().copy_(gradient.sum_to_size(like[0]))


def _kind_of(gradient: Tensor | None) -> str:
    return "None" if gradient is None else "a sparse one"


def _refuse_a_node() -> NoReturn:
    raise CaptureError(
        "lowtide cannot run a backward that reads a gradient's value and also uses its autograd "
        "node. Compute with tensors in place of that read, as with torch.where."
    )
