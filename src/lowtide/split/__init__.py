"""Splits regions of a program along an axis, with the results of the whole."""

from lowtide.split.narrowing import narrow
from lowtide.split.recipe import WHOLE, Split, split_forward

__all__ = ["WHOLE", "Split", "narrow", "split_forward"]
