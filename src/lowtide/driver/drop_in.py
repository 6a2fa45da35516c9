"""Where pickles of compiled models from earlier releases look for their constructor."""

from lowtide.api.drop_in import _drop_in

__all__ = ["_drop_in"]
