"""The arguments that `train_step` and `compile` share."""

from __future__ import annotations

from dataclasses import dataclass

from lowtide.driver.budget import Budget
from lowtide.driver.compiler import Compiler
from lowtide.errors import ArgumentError


@dataclass(frozen=True)
class Options:
    memory: int | str
    fuse: bool | str
    exact: bool
    static: bool

    def compiler(self, model: object) -> Compiler:
        if not callable(model):
            raise ArgumentError(
                f"the model must be a module or a function, not {type(model).__name__}"
            )
        for name, flag in (("exact", self.exact), ("static", self.static)):
            if not isinstance(flag, bool):
                raise ArgumentError(f"{name}={flag!r} must be True or False")
        if not isinstance(self.fuse, bool) and self.fuse != "auto":
            raise ArgumentError(f'fuse={self.fuse!r} must be "auto", True or False')
        if self.fuse is True and self.exact:
            raise ArgumentError("fuse=True changes rounding, which exact=True rules out")
        return Compiler(Budget(self.memory), self.exact, self.static, not self.exact and self.fuse)
