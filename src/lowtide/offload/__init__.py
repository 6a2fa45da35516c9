"""Keeps tensors in slower memory than the device's, and copies them to and fro.

An offloaded tensor has a *backing*: an ordinary CPU tensor on a `Store`'s memory. For a model that
computes on the CPU, that is the tensor. On an accelerator, a `Stored` tensor stands for it.
"""

from lowtide.offload.mover import Mover
from lowtide.offload.options import Offload
from lowtide.offload.store import Store, store_of

__all__ = ["Mover", "Offload", "Store", "store_of"]
