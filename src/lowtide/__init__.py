"""A compiler for PyTorch training steps: the fastest step that fits a byte budget.

Names are imported on first use, so that the planner and the command line start without torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from lowtide.errors import (
    ArgumentError,
    BudgetError,
    CaptureError,
    IRError,
    KernelError,
    LowtideError,
    OffloadError,
    PipelineError,
    RankError,
    VerificationError,
)

if TYPE_CHECKING:
    from lowtide.api.drop_in import compile
    from lowtide.api.programs import capture, parse, run
    from lowtide.api.simulation import simulate
    from lowtide.api.training import train_step
    from lowtide.autodiff import grad, register_rule
    from lowtide.compiler.plan import Plan
    from lowtide.distributed.pipeline.options import Pipeline
    from lowtide.distributed.pipeline.plan import PipelinePlan
    from lowtide.ir import Program, Value
    from lowtide.marks import always_recompute, never_recompute
    from lowtide.offload import Offload
    from lowtide.passes import decompose, run_passes
    from lowtide.split import declare_axes
    from lowtide.target import Hardware

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "BudgetError",
    "CaptureError",
    "Hardware",
    "IRError",
    "KernelError",
    "LowtideError",
    "Offload",
    "OffloadError",
    "Pipeline",
    "PipelineError",
    "PipelinePlan",
    "Plan",
    "Program",
    "RankError",
    "Value",
    "VerificationError",
    "always_recompute",
    "capture",
    "compile",
    "declare_axes",
    "decompose",
    "grad",
    "never_recompute",
    "parse",
    "register_rule",
    "run",
    "run_passes",
    "simulate",
    "train_step",
]

_HOMES = {
    "Offload": "offload",
    "Plan": "compiler.plan",
    "Program": "ir",
    "Value": "ir",
    "capture": "api.programs",
    "always_recompute": "marks",
    "never_recompute": "marks",
    "compile": "api.drop_in",
    "declare_axes": "split",
    "decompose": "passes",
    "grad": "autodiff",
    "parse": "api.programs",
    "register_rule": "autodiff",
    "run": "api.programs",
    "run_passes": "passes",
    "train_step": "api.training",
    "simulate": "api.simulation",
    "Hardware": "target",
    "Pipeline": "distributed.pipeline.options",
    "PipelinePlan": "distributed.pipeline.plan",
}


def __getattr__(name: str) -> Any:
    if name == "hf":  # It needs transformers, and so is not in `__all__`.
        return importlib.import_module("lowtide.hf")
    if name not in _HOMES:
        raise AttributeError(f"module 'lowtide' has no attribute {name!r}")
    return getattr(importlib.import_module(f"lowtide.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
