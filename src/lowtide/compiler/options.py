"""The arguments that `train_step` and `compile` share."""

from __future__ import annotations

from dataclasses import dataclass

from lowtide.compiler.budget import Budget
from lowtide.compiler.compiler import Compiler
from lowtide.compiler.costs import CostModel
from lowtide.errors import ArgumentError


@dataclass(frozen=True)
class Options:
    """The user's settings for a step. Pickles of compiled models hold them."""

    memory: int | str
    fuse: bool | str
    exact: bool
    static: bool
    find_nan: bool = False

    def compiler(self, model: object, costs: CostModel | None = None) -> Compiler:
        """Check the settings, and make a compiler that follows them."""
        if not callable(model):
            raise ArgumentError(
                f"the model must be a module or a function, not {type(model).__name__}"
            )
        for name in ("exact", "static", "find_nan"):
            if not isinstance(flag := getattr(self, name), bool):
                raise ArgumentError(f"{name}={flag!r} must be True or False")
        if not isinstance(self.fuse, bool) and self.fuse != "auto":
            raise ArgumentError(f'fuse={self.fuse!r} must be "auto", True or False')
        if self.fuse is True and self.exact:
            raise ArgumentError("fuse=True changes rounding, which exact=True rules out")
        fuse = not (self.exact or self.find_nan) and self.fuse  # A region would hide its ops.
        budget = Budget.parse(self.memory)
        return Compiler(budget, self.exact, self.static, fuse, self.find_nan, costs)
