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
)

if TYPE_CHECKING:
    from lowtide.autodiff import grad, register_rule
    from lowtide.driver.drop_in import compile
    from lowtide.driver.plan import Plan
    from lowtide.driver.programs import capture, run
    from lowtide.driver.step import train_step
    from lowtide.ir import Program, Value
    from lowtide.ir.parser import parse
    from lowtide.marks import always_recompute, never_recompute
    from lowtide.passes import decompose, run_passes

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "BudgetError",
    "CaptureError",
    "IRError",
    "KernelError",
    "LowtideError",
    "Plan",
    "Program",
    "Value",
    "always_recompute",
    "capture",
    "compile",
    "decompose",
    "grad",
    "never_recompute",
    "parse",
    "register_rule",
    "run",
    "run_passes",
    "train_step",
]

_HOMES = {
    "Plan": "driver.plan",
    "Program": "ir",
    "Value": "ir",
    "capture": "driver.programs",
    "always_recompute": "marks",
    "never_recompute": "marks",
    "compile": "driver.drop_in",
    "decompose": "passes",
    "grad": "autodiff",
    "parse": "ir.parser",
    "register_rule": "autodiff",
    "run": "driver.programs",
    "run_passes": "passes",
    "train_step": "driver.step",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lowtide' has no attribute {name!r}")
    return getattr(importlib.import_module(f"lowtide.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
