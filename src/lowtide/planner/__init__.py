"""Orders and recomputes a graph's nodes to fit a memory budget. Does not import torch."""

from lowtide.planner.graph import Graph, Node
from lowtide.planner.schedule import Schedule

__all__ = ["Graph", "Node", "Schedule"]
