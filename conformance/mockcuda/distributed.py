"""NCCL's interface, carried by gloo on host copies.

As with NCCL, tags are ignored, and a rank that aborts its group wakes no peer.
"""

import threading
from concurrent.futures import Future
from contextlib import suppress

import torch
import torch.distributed as dist


class _Work:
    """Gloo's sends and receives make progress only while someone waits for them."""

    def __init__(self, work, finish):
        self._finish, self._future = finish, Future()
        threading.Thread(target=self._follow, args=(work,), daemon=True).start()

    def _follow(self, work):
        with suppress(RuntimeError):  # The peer is gone, which NCCL does not notice.
            self._future.set_result(work.wait())

    def is_completed(self):
        return self._future.done()

    def wait(self, timeout=None):
        try:
            self._future.result(timeout and timeout.total_seconds())
        except TimeoutError:
            raise RuntimeError("the operation timed out") from None
        self._finish()


class ProcessGroupNCCL:
    """The sends, receives and sums of a pipeline."""

    def __init__(self, store, rank, size, timeout):
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def _start(self, verb, tensors, *args):
        (tensor,) = tensors
        assert tensor.is_cuda and tensor.is_contiguous()
        work = getattr(self._gloo, verb)([copy := tensor.cpu()], *args)
        return _Work(work, lambda: verb == "send" or tensor.copy_(copy))

    def send(self, tensors, peer, tag):
        return self._start("send", tensors, peer, 0)

    def recv(self, tensors, peer, tag):
        return self._start("recv", tensors, peer, 0)

    def allreduce(self, tensors):
        return self._start("allreduce", tensors)

    def abort(self):
        _aborted.append(self._gloo)  # Closing its sockets would tell the peers.


_aborted = []


class _Collectives(dist.ProcessGroup):
    """The collectives of DistributedDataParallel, for `dist.new_group(backend="mock_nccl")`."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def _via_host(self, verb, written, *args):
        copies = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, (written, *args))
        getattr(self._gloo, verb)(*copies).wait()
        for tensor, copy in zip(*map(torch.utils._pytree.tree_leaves, (written, copies[0]))):
            tensor.detach().copy_(copy)
        future = torch.futures.Future()
        future.set_result(written)
        return torch._C._distributed_c10d._create_work_from_future(future)

    def allreduce(self, tensors, options):
        return self._via_host("allreduce", tensors, options)

    def broadcast(self, tensors, options):
        return self._via_host("broadcast", tensors, options)

    def allgather(self, outputs, tensors, options):
        return self._via_host("allgather", outputs, tensors)

    def getBackendName(self):
        return "mock_nccl"


def install():
    dist.ProcessGroupNCCL = ProcessGroupNCCL
    dist.Backend.register_backend("mock_nccl", _Collectives, devices=["cuda"])
