"""Serves a new size of a step from what was compiled at other sizes, with no pass and no search.

Two or more steps that differ only in their numbers make a family. Each number of the finished
program is fitted as a product of the forward's numbers. At a new size the fit gives the types,
which are checked; kernels are costed; and the peak of a known order is found exactly. Whatever
fails a check is compiled in full, and then improves the fit.
"""

from lowtide.compiler.families.family import Families

__all__ = ["Families"]
