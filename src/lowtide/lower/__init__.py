"""From a program and a schedule to Python that runs."""

from lowtide.lower.code import Code, Run
from lowtide.lower.codegen import generate
from lowtide.lower.storage import StepGraph, StorageGraph

__all__ = ["Code", "Run", "StepGraph", "StorageGraph", "generate"]
