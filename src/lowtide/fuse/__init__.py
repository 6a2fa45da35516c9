"""Groups elementwise ops and reductions into regions that Inductor compiles."""

from lowtide.fuse.building import CompilerFailure, build_kernels
from lowtide.fuse.filters import filter_gradients_as_products
from lowtide.fuse.layout import channels_last
from lowtide.fuse.regions import fuse

__all__ = [
    "CompilerFailure",
    "build_kernels",
    "channels_last",
    "filter_gradients_as_products",
    "fuse",
]
