"""Splits a step into slices of the batch or tiles of large tensors, to lower its peak memory."""

from lowtide.split import facts
from lowtide.split.declarations import declare_axes
from lowtide.split.narrowing import narrow
from lowtide.split.recipe import WHOLE, Split, split_forward

__all__ = ["WHOLE", "Split", "declare_axes", "facts", "narrow", "split_forward"]
