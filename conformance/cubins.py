"""Compiles the Triton kernels of fused steps for sm_90, with no GPU.

A first process runs fused steps on the mock, in Triton's interpreter, and so has Inductor write
their kernels. This one hands the same text to Triton's real compiler.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import types
from pathlib import Path


def compile_all(cache: Path) -> int:
    """How many kernels in Inductor's cache gave a cubin. A failure is raised."""
    import triton
    from torch._inductor.codecache import PyCodeCache
    from torch._inductor.runtime import triton_helpers
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    target, count = GPUTarget("cuda", 90, 32), 0
    triton.runtime.driver.set_active(types.SimpleNamespace(get_current_target=lambda: target))
    triton_helpers.set_driver_to_gpu = lambda: None
    texts = [path.read_text() for path in cache.glob("*/*.py")]
    for text in (text for text in texts if "@triton.jit" in text and "def call" not in text):
        for kernel in vars(PyCodeCache.load(text)).values():
            if hasattr(kernel, "triton_meta"):
                meta, (config,) = (
                    kernel.triton_meta,
                    kernel.configs,
                )  # With more, it would autotune.
                constants = meta["constants"] | config.kwargs
                source = ASTSource(kernel.fn, meta["signature"], constants, meta["configs"][0])
                binary = triton.compile(source, target, {"num_warps": config.num_warps})
                count += bool(binary.asm["cubin"])
    return count


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["llama", "bert"], help="of the zoo")
    models = parser.parse_args().models
    with tempfile.TemporaryDirectory() as folder:
        for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "LOWTIDE_CACHE_DIR"):
            os.environ[name] = f"{folder}/{name}"
        suite = [sys.executable, "-m", "conformance", "--cuda", "--fuse", "zoo", *models]
        if status := subprocess.call(suite):
            return status
        count = compile_all(Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]))
    print(f"{count} kernels compiled for sm_90")
    return int(not count)


if __name__ == "__main__":
    sys.exit(main())
