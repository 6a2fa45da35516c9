"""Tests, conformance and the benchmark on a GPU, in parts that each suit a short loan of one.

It installs nothing and downloads nothing. With no GPU, `--rehearse` runs it on the mock, at tiny
sizes. Each case is a process of its own, and its result is written down as soon as it is known.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

_SECONDS_A_PART = 450


class Case(NamedTuple):
    name: str
    arguments: list[str]
    """For Python."""
    fuses: bool = False


def _tests(name: str) -> Case:
    path = f"tests/backends/cuda/test_cuda_{name}.py"
    options = ["-p", "conformance.cuda", "-p", "no:cacheprovider", "--tb=short"]
    return Case(f"tests-{name}", ["-m", "pytest", *options, path], fuses=name == "triton")


def _suite(suite: str, *arguments: str, shards: int = 1) -> list[Case]:
    command = ["-m", "conformance", "--cuda", "--verbose", suite, *arguments]
    name = suite + "-fused" * ("--fuse" in arguments)
    return [Case(f"{name}-{i}", [*command, "--shard", str(i), str(shards)]) for i in range(shards)]


def parts(is_rehearsal: bool) -> dict[str, list[Case]]:
    """From the most telling on."""
    sizes = ["--tiny"] * is_rehearsal
    runners = ("eager", "lowtide:0.5", "lowtide:0.2", "checkpoint", "compile")
    return {
        "results": [
            *map(_tests, ("results", "memory", "offload", "triton", "ranks", "sharding")),
            *_suite("zoo", shards=4),
        ],
        "conformance": [
            *_suite("zoo", "llama", "bert", "resnet", "--fuse"),
            *_suite("budgets"),
            *_suite("programs", *map(str, range(24)), shards=2),
            *_suite("operators", shards=4),
        ],
        "benchmark": [
            Case(f"benchmark-{runner}", ["-m", "benchmarks.gpu", runner, *sizes], fuses=True)
            for runner in runners
        ],
        "offload": [Case("benchmark-offload", ["-m", "benchmarks.offload", "device"])],
        "sharding": _on_two_gpus() if _gpus() > 1 else [],
    }


def _on_two_gpus() -> list[Case]:
    """The example needs its model in the cache, or in the folder that `MODEL` names."""
    launch = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2", "-m"]
    model = ["--model", os.environ["MODEL"]] if "MODEL" in os.environ else []
    return [
        Case("benchmark-sharded", [*launch, "benchmarks.sharded", "--budgets", "800", "1100"]),
        Case("example-sharded", [*launch, "examples.sharded", "--device-memory", "2GiB", *model]),
    ]


def run_case(case: Case, folder: Path, deadline: float) -> bool:
    start, environment = time.monotonic(), {**os.environ, "HF_HUB_OFFLINE": "1"}
    environment.setdefault("OMP_NUM_THREADS", "1")  # The cases share the cores.
    environment |= {"LOWTIDE_CONFORMANCE_FUSE": "1"} if case.fuses else {}
    if start >= deadline:
        outcome = "not begun for lack of time"
    else:
        with open(folder / f"{case.name}.log", "w") as log:
            process = subprocess.Popen(
                [sys.executable, "-u", *case.arguments],
                stdout=log,
                stderr=log,
                env=environment,
                start_new_session=True,
            )
            try:
                status = process.wait(deadline - start)
                outcome = f"failed with status {status}" if status else "passed"
            except subprocess.TimeoutExpired:
                outcome = "stopped for lack of time"
                process.send_signal(signal.SIGINT)  # pytest then reports the failures so far.
                with suppress(subprocess.TimeoutExpired):
                    process.wait(5)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # Its ranks too.
    row = {"case": case.name, "outcome": outcome, "seconds": round(time.monotonic() - start)}
    with open(folder / "results.jsonl", "a") as results:
        print(json.dumps(row), file=results)
    last = (folder / f"{case.name}.log").read_text().splitlines()[-1:] if start < deadline else []
    print(f"{case.name}: {outcome} in {row['seconds']} s", *last, sep="\n    ", flush=True)
    return outcome == "passed"


@cache
def _gpus() -> int:
    probe = "import torch; print(torch.cuda.device_count())"
    return int(subprocess.check_output([sys.executable, "-c", probe]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts(False))}; by default all")
    parser.add_argument("--out", type=Path, default=Path(os.environ.get("OUT", "gpu-check")))
    parser.add_argument("--rehearse", action="store_true", help="on the mock")
    parser.add_argument("--seconds", type=float, default=_SECONDS_A_PART, help="for each part")
    args = parser.parse_args()
    every = parts(args.rehearse)
    if unknown := set(args.parts) - every.keys():
        parser.error(f"there is no part {min(unknown)}")
    if not (args.rehearse or _gpus()):
        print("skipped: PyTorch sees no GPU; --rehearse runs on the mock")
        return 0
    needed = ("numba", "platformdirs", "psutil", "pytest", "scipy", "tqdm", "transformers")
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        print(f"this Python lacks {', '.join(missing)}, so the cases that need them will fail")
    args.out.mkdir(parents=True, exist_ok=True)
    held = True
    for part in args.parts or every:
        deadline = time.monotonic() + args.seconds
        # Timings need the device to themselves.
        workers = 1 if part in ("benchmark", "sharding") else max((os.cpu_count() or 1) // 2, 1)
        with ThreadPoolExecutor(workers) as pool:
            runs = [pool.submit(run_case, case, args.out, deadline) for case in every[part]]
        held &= all(run.result() for run in runs)
    return int(not held)


if __name__ == "__main__":
    sys.exit(main())
