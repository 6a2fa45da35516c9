"""Orders and repeats the nodes of a graph so that it fits a budget. Does not import torch."""

from lowtide.planner.graph import Graph, Node
from lowtide.planner.schedule import Schedule

__all__ = ["Graph", "Node", "Schedule"]
