"""The names that must keep working, described as JSON so that two versions can be compared."""

import argparse
import inspect
import pkgutil

import lowtide
from lowtide.cli import _parser

NAMES = [
    "lowtide:__version__",
    "lowtide.hf:Trainer",
    "lowtide.passes.rewrite:rewrite",
    "lowtide.schedules:Job",
    "lowtide.schedules.orders:SCHEDULES",
    "lowtide.schedules.orders:Recipe",
    "lowtide.split.axes:Axes",
    "lowtide.split.axes:axis_fact",
    "lowtide.compiler.options:Options",
    "lowtide.api.drop_in:_drop_in",
    "lowtide.marks:_enter",
    "lowtide.marks:_leave",
    "lowtide.driver.drop_in:_drop_in",
    "lowtide.driver.options:Options",
]
MEMBERS = {
    "step": "__call__ prepare frontier verify plan loss_scale tolerance accumulate grad_norm "
    "state_dict save load",
    "compiled": "prepare plan",
    "plan": "save_html peak_bytes seconds budget_bytes plain_peak_bytes recompute_seconds "
    "least_recompute_seconds code device_peak_bytes",
    "arrangements": "options best",
    "arrangement": "stages shards replicas weight_bytes optimizer_bytes step_bytes "
    "device_peak_bytes seconds plan obstacle runs",
    "program": "input inputs ops outputs writes",
    "value": "type name stop_gradient differentiable",
    "pipelined step": "__call__ prepare evaluate parameters named_parameters clip_grad_norm_ "
    "state_dict save load save_trace plan loss_scale accumulate grad_norm",
    "pipeline plan": "peak_bytes seconds idle_share schedule micro_batches ranks save_html "
    "save_trace",
}
"""What the docs name on the objects that lowtide returns."""


def parameters(item):
    """None for what users do not call: data, and the plans that only lowtide constructs."""
    if not callable(item) or item in (lowtide.Plan, lowtide.PipelinePlan):
        return None
    try:
        signature = inspect.signature(item)
    except ValueError:  # An exception that takes anything.
        return None
    return [
        {"name": each.name, "kind": each.kind.name}
        | ({} if each.default is each.empty else {"default": repr(each.default)})
        for each in signature.parameters.values()
    ]


def of_names(names):
    return {name: parameters(pkgutil.resolve_name(name)) for name in names}


def of_members(kind, item, names=None):
    return {name: parameters(getattr(item, name)) for name in names or MEMBERS[kind].split()}


def of_commands():
    (commands,) = (a for a in _parser()._actions if isinstance(a, argparse._SubParsersAction))
    return {
        command: {
            flag: {
                "takes_a_value": action.nargs != 0,
                "required": action.required,
                "default": action.default,
                "choices": list(action.choices or ()),
            }
            for action in parser._actions
            for flag in action.option_strings or [action.dest]
        }
        for command, parser in commands.choices.items()
    }
