"""Sends JSON and raw bytes between ranks, with a timeout on every wait.

The connections are separate from the user's process group. A rank that fails leaves a message in
the store and closes its connections. That wakes the ranks waiting for it on gloo, while those
waiting on NCCL poll the store. They all then close theirs.
"""

from __future__ import annotations

import json
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from lowtide.errors import ArgumentError, PipelineError, RankError
from lowtide.record.tensors.placeholder import start_of

_CONTROL, _DATA, _UNANSWERED = range(3)
_FAULT = "fault"
_LONGEST_JSON = 1 << 28
_GRACE = timedelta(seconds=2)
"""Extra time to wait for the first rank, so that it times out first and names the late rank."""
_WATCHDOG_GRACE = timedelta(days=1)
"""Extra time for NCCL's watchdog, which counts from a transfer's posting and kills the process."""
_SECONDS_BETWEEN_ASKING, _LONGEST_NAP = 0.1, 0.005
_CPU = torch.device("cpu")

Post = Callable[[Any], list[Any]]
"""Starts work in a backend's group, and returns the handles."""


def grid_of(group: Any) -> list[list[int]]:
    """The ranks of each replica's pipeline."""
    if not (dist.is_available() and dist.is_initialized()):
        raise ArgumentError(
            "a pipeline needs torch.distributed: start the program with torchrun, and call "
            "torch.distributed.init_process_group() first"
        )
    if isinstance(group, dist.DeviceMesh):
        names = group.mesh_dim_names or ()
        mesh = group.mesh.movedim(names.index("pp") if "pp" in names else -1, -1)
        grid = mesh.reshape(-1, mesh.shape[-1]).tolist()
    elif group is None or isinstance(group, dist.ProcessGroup):
        grid = [dist.get_process_group_ranks(group or dist.group.WORLD)]
    else:
        raise ArgumentError(f"group= must be a process group or a DeviceMesh, not {group!r}")
    if not any(dist.get_rank() in ranks for ranks in grid):
        raise ArgumentError(f"rank {dist.get_rank()} is not in the pipeline's group")
    return grid


def _raw(tensor: Tensor) -> Tensor:
    """A byte view of the tensor's storage, from its first element to its last."""
    extent = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride()))
    size = extent * tensor.itemsize if tensor.numel() else 0
    blank = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return blank.set_(tensor.untyped_storage(), start_of(tensor), [size], [1])


def _end(waits: Sequence[Callable[[], None]], tensors: list[Tensor]) -> None:
    for wait in waits:
        wait()
    tensors.clear()


class Links:
    """One rank's connections to the others. Ranks are numbered as in the default process group."""

    def __init__(
        self, grid: list[list[int]], seconds: float, error: type[RankError] = PipelineError
    ) -> None:
        """A grid of one rank needs no process group. Faults are raised as `error`."""
        self._error = error
        self.grid, self.everyone = grid, [rank for ranks in grid for rank in ranks]
        self.rank = dist.get_rank() if self.everyone[1:] else self.everyone[0]
        self.replica = next(i for i, ranks in enumerate(grid) if self.rank in ranks)
        self.pipeline = grid[self.replica]
        self.position = self.pipeline.index(self.rank)
        self._timeout = timedelta(seconds=seconds)
        self._groups: dict[tuple[tuple[int, ...], str], Any] = {}
        self._store: Any = None

    def each(self, doing: str, work: Callable[[int], Any]) -> list[Any]:
        """All-gather `work(position)` from every rank. A failure on one is raised on all."""
        failure = None
        try:
            answer = {"value": work(self.position)}
        except Exception as error:
            failure, answer = error, {"error": f"{type(error).__name__}: {error}"}
        except BaseException as error:
            self._hang_up(f"rank {self.rank} was stopped by {type(error).__name__} while {doing}")
            raise
        answers = self._gather(answer, doing)
        if failure and all(each == answer for each in answers):
            if len(answers) > 1:
                failure.add_note(f"Raised on every rank while {doing}.")
            raise failure
        for rank, each in zip(self.everyone, answers):
            if "error" in each:
                raise self._error(f"rank {rank} failed while {doing}: {each['error']}") from failure
        return [each["value"] for each in answers]

    def _gather(self, answer: Any, doing: str) -> list[Any]:
        first, *others = self.everyone
        if self.rank != first:
            self._send_json(answer, first, doing)
            return self._receive_json(first, doing)
        answers = [answer, *(self._receive_json(rank, doing) for rank in others)]
        for rank in others:
            self._send_json(answers, rank, doing)
        return answers

    def _send_json(self, item: Any, peer: int, doing: str) -> None:
        text = bytearray(json.dumps(item).encode())
        for part in (bytearray(len(text).to_bytes(8)), text):
            self._exchange("send", part, peer, doing)

    def _receive_json(self, peer: int, doing: str) -> Any:
        self._exchange("recv", length := bytearray(8), peer, doing)
        if not 0 < int.from_bytes(length) < _LONGEST_JSON:
            self._fail(f"rank {peer} sent an invalid message while {doing}")
        self._exchange("recv", text := bytearray(int.from_bytes(length)), peer, doing)
        return json.loads(text)

    def _exchange(self, verb: str, data: bytearray, peer: int, doing: str) -> None:
        grace = _GRACE if peer == self.everyone[0] else timedelta()
        with self._waiting([peer], f"while {doing}"):
            tensor, group = torch.frombuffer(data, dtype=torch.uint8), self._group(self.everyone)
            work = getattr(group, verb)([tensor], self.everyone.index(peer), _CONTROL)
            work.wait(self._timeout + grace)

    def start(
        self,
        ranks: Sequence[int],
        device: torch.device,
        post: Post,
        peers: Sequence[int],
        what: str,
    ) -> Callable[[], None]:
        """Have `post` start work in the group of `ranks`. Returns a function that waits for it."""
        with self._waiting(peers, what):
            works = post(self._group(ranks, device))

        def wait() -> None:
            with self._waiting(peers, what):
                for work in works:
                    self._wait_for(work, device)
            works.clear()  # They hold their tensors.

        return wait

    def begin(
        self, verb: str, tensors: Sequence[Tensor], peer: int, what: str
    ) -> Callable[[], None]:
        """Start a "send" or "recv" of `tensors`. Returns a function that waits for it to end."""
        place, filled = self.everyone.index(peer), [_raw(t) for t in tensors if t.numel()]

        def post(tensor: Tensor, group: Any) -> list[Any]:
            return [getattr(group, verb)([tensor], place, _DATA)]

        waits = [
            self.start(self.everyone, t.device, partial(post, t), [peer], what) for t in filled
        ]
        return partial(_end, waits, filled)

    def begin_sum(
        self, tensors: Sequence[Tensor], ranks: Sequence[int], what: str
    ) -> Callable[[], None]:
        """Start to all-reduce dense tensors in place, by their sum over `ranks`."""
        flat = [_raw(tensor).view(tensor.dtype.to_real()) for tensor in tensors if tensor.numel()]
        peers = [rank for rank in ranks if rank != self.rank]

        def post(tensor: Tensor, group: Any) -> list[Any]:
            return [group.allreduce([tensor])]

        waits = [self.start(ranks, t.device, partial(post, t), peers, what) for t in flat if peers]
        return partial(_end, waits, flat)

    def spread(self, tensors: Sequence[Tensor], ranks: Sequence[int], what: str) -> None:
        """Broadcast `tensors` from the first of `ranks` to the others."""
        if self.rank == ranks[0]:
            for peer in ranks[1:]:
                self.begin("send", tensors, peer, what)()
        elif self.rank in ranks:
            self.begin("recv", tensors, ranks[0], what)()

    def add_up(self, tensors: Sequence[Tensor], ranks: Sequence[int], what: str) -> None:
        self.begin_sum(tensors, ranks, what)()

    def _wait_for(self, work: Any, device: torch.device) -> None:
        """Wait for a transfer, polling the store for faults, since NCCL misses a peer's hang-up."""
        start = asked = time.monotonic()
        is_completed = getattr(work, "is_completed", None) if device != _CPU else None
        while is_completed and not is_completed():
            if (now := time.monotonic()) - start > self._timeout.total_seconds():
                raise RuntimeError("the transfer timed out")
            if now - asked > _SECONDS_BETWEEN_ASKING:
                asked = now
                if self._store.check([_FAULT]):
                    raise RuntimeError("a peer has hung up")
            time.sleep(min((now - start) / 100, _LONGEST_NAP))
        work.wait(self._timeout)

    @contextmanager
    def running(self, describe: Callable[[], str]) -> Iterator[None]:
        """Hang up if the block fails, so that ranks waiting for this one fail too."""
        try:
            yield
        except BaseException as error:
            if self._store is None:  # Already hung up.
                raise
            cause = f"{type(error).__name__}: {error}"
            message = self._hang_up(f"rank {self.rank} failed in {describe()}: {cause}")
            if isinstance(error, Exception):
                raise self._error(message) from error
            raise

    def _group(self, ranks: Sequence[int], device: torch.device = _CPU) -> Any:
        if self._store is None:
            world = dist.PrefixStore(f"lowtide{self.grid}", dist.group.WORLD.get_group_store())  # type: ignore[union-attr]
            self._store = dist.PrefixStore(str(world.add(f"links of {self.rank}", 1)), world)
        key = (tuple(ranks), device.type)
        if key not in self._groups:
            place = dist.PrefixStore(str(key), self._store), ranks.index(self.rank), len(ranks)
            backend: Any = getattr(
                dist, "ProcessGroupGloo" if device == _CPU else "ProcessGroupNCCL"
            )
            timeout = self._timeout if device == _CPU else self._timeout + _WATCHDOG_GRACE
            self._groups[key] = backend(*place, timeout)
        return self._groups[key]

    @contextmanager
    def _waiting(self, peers: Sequence[int], what: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if (tuple(self.everyone), _CPU.type) not in self._groups:
                peers = [rank for rank in self.everyone if rank != self.rank]
            who = " or ".join(f"rank {peer}" for peer in peers)
            is_late = re.search("timed out|timeout", str(error), re.IGNORECASE)
            fault = (
                f"did not answer in {self._timeout.total_seconds():g} s" if is_late else "is gone"
            )
            self._fail(f"{who} {fault}: rank {self.rank} was waiting for it {what}", error)
        except BaseException as error:
            self._hang_up(f"rank {self.rank} was stopped by {type(error).__name__} {what}")
            raise

    def _fail(self, message: str, cause: Exception | None = None) -> NoReturn:
        raise self._error(self._hang_up(message)) from cause

    def _hang_up(self, message: str) -> str:
        """Close all connections until the next use. Returns the first failed rank's message."""
        if self._store is not None:
            with suppress(RuntimeError):  # The store may have gone with its rank.
                message = self._store.compare_set(_FAULT, "", message).decode()
        for (ranks, kind), group in self._groups.items():
            if kind != _CPU.type:
                group.abort()
                continue
            # Gloo has no call to close its sockets, but does so when a wait runs out.
            for place in (i for i, rank in enumerate(ranks) if rank != self.rank):
                with suppress(RuntimeError):
                    silence = torch.frombuffer(bytearray(1), dtype=torch.uint8)
                    group.recv([silence], place, _UNANSWERED).wait(timedelta(milliseconds=1))
        self._groups, self._store = {}, None
        return message
