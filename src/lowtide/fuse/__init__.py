"""Groups elementwise ops and reductions into regions that Inductor compiles."""

from lowtide.fuse.attention import causal_attention_in_blocks
from lowtide.fuse.building import CompilerFailure, build_kernels
from lowtide.fuse.filters import filter_gradients_as_products
from lowtide.fuse.layout import channels_last
from lowtide.fuse.regions import fuse

FASTER_BACKWARDS = (filter_gradients_as_products, causal_attention_in_blocks)
"""Passes that change rounding."""

__all__ = ["FASTER_BACKWARDS", "CompilerFailure", "build_kernels", "channels_last", "fuse"]
