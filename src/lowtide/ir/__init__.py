"""The intermediate representation (IR): typed SSA over ATen's operators, without control flow."""

from lowtide.ir import collectives, loops, primitives
from lowtide.ir.builder import Builder
from lowtide.ir.operators import Operator
from lowtide.ir.parser import parse
from lowtide.ir.program import Program
from lowtide.ir.registry import operator
from lowtide.ir.ssa import Op, Origin, Value, defined_at, substitute, values_in
from lowtide.ir.types import TensorType

__all__ = [
    "Builder",
    "Op",
    "Operator",
    "Origin",
    "Program",
    "TensorType",
    "Value",
    "collectives",
    "defined_at",
    "loops",
    "operator",
    "parse",
    "primitives",
    "substitute",
    "values_in",
]
