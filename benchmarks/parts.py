"""Runs the cases of one part of `gpu_check`, each in a process of its own.

A part has two files, which are written as it goes. `PART.log` has all output, each line after its
case's name. `PART.jsonl` has each JSON object that a case prints on a line, and how the case ended.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from conformance import FUSE

_SECONDS_TO_END = 5


class Case(NamedTuple):
    name: str
    arguments: list[str]
    """For Python."""
    fuses: bool = False


class _Files:
    """The log and the results of a part, which its cases share."""

    def __init__(self, folder: Path, part: str) -> None:
        self._log, self._results = folder / f"{part}.log", folder / f"{part}.jsonl"
        self._lock = threading.Lock()
        folder.mkdir(parents=True, exist_ok=True)
        self._log.write_text("")
        self._results.write_text("")

    def follow(self, case: Case, output: IO[str]) -> None:
        with output:
            for text in output:
                self._append(self._log, f"{case.name}: {text.rstrip()}")
                with suppress(ValueError):
                    if isinstance(row := json.loads(text), dict):
                        self.result(case, row)

    def result(self, case: Case, row: dict[str, object]) -> None:
        self._append(self._results, text := json.dumps({"case": case.name} | row))
        print(text + "\n", end="", flush=True)

    def _append(self, path: Path, text: str) -> None:
        with self._lock, path.open("a", encoding="utf-8") as file:
            print(text, file=file)


def run_part(name: str, cases: Sequence[Case], folder: Path, seconds: float, workers: int) -> bool:
    """Whether all cases passed within so many seconds."""
    files, deadline = _Files(folder, name), time.monotonic() + seconds

    def run(case: Case) -> bool:
        start = time.monotonic()
        outcome = _outcome(case, files, deadline - start)
        files.result(case, {"outcome": outcome, "seconds": round(time.monotonic() - start)})
        return outcome == "passed"

    with ThreadPoolExecutor(workers) as pool:
        passed = list(pool.map(run, cases))
    return all(passed)


def _outcome(case: Case, files: _Files, seconds: float) -> str:
    if seconds <= 0:
        return "not begun for lack of time"
    environment = {"OMP_NUM_THREADS": "1", **os.environ, "HF_HUB_OFFLINE": "1"}
    process = subprocess.Popen(
        [sys.executable, "-u", *case.arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment | ({FUSE: "1"} if case.fuses else {}),
        errors="replace",
        start_new_session=True,
    )
    reader = threading.Thread(target=files.follow, args=(case, process.stdout), daemon=True)
    reader.start()
    try:
        status = process.wait(seconds)
        return f"failed with status {status}" if status else "passed"
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # pytest then reports the failures so far.
        with suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_TO_END)
        return "stopped for lack of time"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # Its ranks too.
        process.wait()
        reader.join(_SECONDS_TO_END)
