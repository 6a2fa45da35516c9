"""The arguments that `train_step` and `compile` share."""

from __future__ import annotations

from dataclasses import dataclass

from lowtide.compiler.budget import Budgets
from lowtide.compiler.compiler import Compiler
from lowtide.compiler.costs import CostModel
from lowtide.compiler.search import Depth
from lowtide.errors import ArgumentError
from lowtide.offload import Offload


@dataclass(frozen=True)
class Options:
    """The user's settings for a step. Pickles of compiled models hold them."""

    memory: int | str
    fuse: bool | str = False
    exact: bool = False
    static: bool = False
    find_nan: bool = False
    device_memory: int | str | None = None
    offload: Offload | None = None

    def budgets(self) -> Budgets:
        is_implied = self.offload is not None and self.device_memory is None
        return Budgets.parse(self.memory, "auto" if is_implied else self.device_memory)

    def compiler(self, costs: CostModel | None = None, depth: Depth | None = None) -> Compiler:
        """Check the settings, and make a compiler that follows them."""
        if not isinstance(self.offload, Offload | None):
            kind = type(self.offload).__name__
            raise ArgumentError(f"offload= must be a lowtide.Offload, not {kind}")
        for name in ("exact", "static", "find_nan"):
            if not isinstance(flag := getattr(self, name), bool):
                raise ArgumentError(f"{name}={flag!r} must be True or False")
        if not isinstance(self.fuse, bool) and self.fuse != "auto":
            raise ArgumentError(f'fuse={self.fuse!r} must be "auto", True or False')
        if self.fuse is True and self.exact:
            raise ArgumentError("fuse=True changes rounding, which exact=True rules out")
        fuse = not (self.exact or self.find_nan) and self.fuse  # A region would hide its ops.
        return Compiler(self.exact, fuse, self.find_nan, costs, depth)
