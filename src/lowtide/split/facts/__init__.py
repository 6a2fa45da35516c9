"""The axis facts of ATen's operators, by family. The conformance suite checks each one."""

from lowtide.split.facts import algebra, indexing, layout, networks, reductions

__all__ = ["algebra", "indexing", "layout", "networks", "reductions"]
