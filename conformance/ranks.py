"""Runs a function in real processes that share a gloo group on loopback."""

from __future__ import annotations

import functools
import importlib
import multiprocessing
import os
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from conformance import device

# Forked from a server that has imported these, a rank starts in a fraction of a second.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    [
        *["conformance.cuda"] * (device() != "cpu"),
        *("lowtide.api.pipelined_step", "transformers.models.llama.modeling_llama", "pytest"),
    ]
)
_PATIENCE = 240


def run_ranks(count: int, function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Any]:
    """What the module-level `function` returns on each rank. None for a rank that was killed."""
    with tempfile.TemporaryDirectory() as folder:
        task = (function.__module__, function.__name__, args, kwargs)
        ranks = [
            _PROCESSES.Process(target=_main, args=(rank, count, folder, dict(os.environ), *task))
            for rank in range(count)
        ]
        deadline = time.monotonic() + _PATIENCE
        for rank in ranks:
            rank.start()
        files = [Path(folder, str(rank)) for rank in range(count)]
        try:
            while any(rank.is_alive() for rank in ranks) and not any(Path(folder).glob("*.error")):
                assert time.monotonic() < deadline, "a rank hangs"
                time.sleep(0.02)
        finally:
            for rank in ranks:
                rank.kill()
        for failure in sorted(Path(folder).glob("*.error"), key=os.path.getmtime):
            raise AssertionError(f"on rank {failure.stem}:\n{failure.read_text()}")
        return [torch.load(f, weights_only=False) if f.exists() else None for f in files]


def on_ranks(count: int) -> Callable[[Callable[..., Any]], Callable[..., None]]:
    """Make a test's body run on each of so many ranks."""

    def decorate(test: Callable[..., Any]) -> Callable[..., None]:
        @functools.wraps(test)
        def run(**arguments: Any) -> None:
            assert run_ranks(count, test, **arguments) == [None] * count

        return run

    return decorate


def _main(rank, count, folder, environment, module, name, args, kwargs) -> None:
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    if device() != "cpu":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    torch.manual_seed(0)
    own = Path(folder, str(rank))
    try:
        store = dist.FileStore(f"{folder}/store", -1)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=count)
        function = getattr(importlib.import_module(module), name)
        torch.save(getattr(function, "__wrapped__", function)(*args, **kwargs), own)
    except BaseException:
        own.with_suffix(".draft").write_text(traceback.format_exc())
        own.with_suffix(".draft").rename(own.with_suffix(".error"))
