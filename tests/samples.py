"""A dozen small models, with batches large enough that splitting and recomputing pay."""

import torch
from oracle import Sandwich, features

from benchmarks.workloads import UNet
from conformance import zoo


def _text(name):
    ids = torch.randint(1, zoo.IMAGE_TOKEN, (8, 96))
    return zoo.build(name), {"input_ids": ids, "labels": ids}


def _images(name):
    pixels = torch.randn(24, 3, zoo.IMAGE, zoo.IMAGE)
    return zoo.build(name), {"pixel_values": pixels, "labels": torch.randint(2, (24,))}


def _long():
    ids = torch.randint(1, zoo.IMAGE_TOKEN, (1, 1024))
    return zoo.build("llama"), {"input_ids": ids, "labels": ids}


def _unet():
    batch = {"image": torch.randn(1, 3, 96, 96), "labels": torch.randint(4, (1, 96, 96))}
    return UNet((16, 32)), batch


SAMPLES = {
    **{name: lambda name=name: _text(name) for name in ("gpt2", "llama", "bert", "t5", "opt")},
    **{name: lambda name=name: _images(name) for name in ("vit", "swin", "resnet", "convnext")},
    "long": _long,
    "unet": _unet,
    "mlp": lambda: (Sandwich(), {"x": features(4096)}),
}
