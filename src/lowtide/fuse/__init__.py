"""Groups elementwise ops and reductions into regions that Inductor compiles."""

from lowtide.fuse.attention import causal_attention_in_blocks
from lowtide.fuse.building import CompilerFailure, build_kernels
from lowtide.fuse.filters import filter_gradients_as_products
from lowtide.fuse.kernels import with_kernels
from lowtide.fuse.layout import channels_last
from lowtide.fuse.products import products_in_onednn
from lowtide.fuse.regions import fuse

FASTER_KERNELS = (filter_gradients_as_products, causal_attention_in_blocks, products_in_onednn)
"""Passes that change rounding."""

__all__ = [
    "FASTER_KERNELS",
    "CompilerFailure",
    "build_kernels",
    "channels_last",
    "fuse",
    "with_kernels",
]
