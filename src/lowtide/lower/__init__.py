"""From a program and a schedule to Python that runs."""

from lowtide.lower.code import Code, Run
from lowtide.lower.codegen import generate
from lowtide.lower.storage import StorageGraph

__all__ = ["Code", "Run", "StorageGraph", "generate"]
