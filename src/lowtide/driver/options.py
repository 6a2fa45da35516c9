"""Where pickles of compiled models from earlier releases look for their options."""

from lowtide.compiler.options import Options

__all__ = ["Options"]
