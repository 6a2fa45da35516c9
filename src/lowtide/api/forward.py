"""A pass without gradients, such as an evaluation, within the budget of a training step."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from lowtide import _torch
from lowtide.compiler.compiler import Compiler
from lowtide.errors import BudgetError
from lowtide.parameters.fsdp.run import Team
from lowtide.record.external.sending import Sending
from lowtide.runtime.call import Call
from lowtide.runtime.execution import Execution


def without_gradients(
    compiler: Compiler,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    may_leave: bool,
    team: Team | None = None,
) -> Any:
    """Call `function` under `no_grad`. Results that `may_leave` go to the host if they must."""
    call = Call(compiler, function, function, args, kwargs, sending=Sending.AS_READ)
    try:
        with _torch.plain_dispatch():
            if team:
                team.agree(call, None, has_backward=False)
            spec = replace(call.spec([], is_seeded=True), receivers=())
            inputs, held = call.bindings.inputs, call.held(spec)
            try:
                executable = call.reading.compile(spec, inputs, held)
            except BudgetError as error:
                if compiler.is_share and not compiler.residents:  # It is a training step's.
                    executable = call.reading.compile(spec, inputs, held, error.minimum_bytes)
                elif may_leave:
                    executable = call.reading.compile(spec.with_outputs_on_the_host(), inputs, held)
                else:
                    raise
            with closing(Execution(executable, call.inputs(), (), peers=team)) as execution:
                if team:
                    team.depart(executable, call)
                call.publish(execution, attach=lambda bases: {})
                if team:
                    team.arrive()
    except BaseException:
        call.bindings.undo()
        raise
    return call.bindings.result
