"""Keeps tensors in slower memory than the device's, and copies them to and fro.

A tensor that is away has a *home*: an ordinary CPU tensor on a `Store`'s memory. For a model that
computes on the CPU, the home is the tensor. On an accelerator, a `Stored` tensor stands for it.
"""

from lowtide.offload.mover import Mover
from lowtide.offload.options import Offload
from lowtide.offload.store import Store, store_of

__all__ = ["Mover", "Offload", "Store", "store_of"]
