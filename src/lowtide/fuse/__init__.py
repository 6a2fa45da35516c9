"""Groups elementwise ops and reductions into regions that Inductor compiles."""

from lowtide.fuse.building import CompilerFailure, build_kernels
from lowtide.fuse.dialect import Dialect
from lowtide.fuse.kernels import with_kernels
from lowtide.fuse.layout import channels_last
from lowtide.fuse.regions import fuse

__all__ = ["CompilerFailure", "Dialect", "build_kernels", "channels_last", "fuse", "with_kernels"]
