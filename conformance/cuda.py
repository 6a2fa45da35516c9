"""Import this before torch to have CUDA: a GPU's if PyTorch was built for one, else the mock."""

import importlib.util
import os
from pathlib import Path

from conformance import DEVICE, FUSE

_LIBRARIES = Path(importlib.util.find_spec("torch").origin).parent / "lib"
IS_MOCK = not any(_LIBRARIES.glob("*torch_cuda*"))

os.environ.setdefault(DEVICE, "cuda")
if IS_MOCK:
    importlib.import_module("conformance.mockcuda")
    if FUSE in os.environ:
        importlib.import_module("conformance.mockcuda.interpreter")

# With TF32, eager's convolutions are too coarse to be an oracle for float32.
importlib.import_module("torch").backends.cudnn.allow_tf32 = False
