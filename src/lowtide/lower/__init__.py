"""Lowers a program to the planner's graph, and a schedule of that graph to Python code."""

from lowtide.lower.code import Code, Run
from lowtide.lower.codegen import generate
from lowtide.lower.storage import StepGraph, StorageGraph

__all__ = ["Code", "Run", "StepGraph", "StorageGraph", "generate"]
