"""Drives a compiled step's generated code, and serves its requests to the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from lowtide import _torch
from lowtide.compiler.executable import Executable
from lowtide.errors import LowtideError
from lowtide.ir import TensorType, kernels
from lowtide.ir.requests import (
    Approach,
    Backward,
    Callback,
    Deliver,
    Publish,
    Reduce,
    Reduced,
    Request,
    Send,
)
from lowtide.lower import Run
from lowtide.parameters.run import Outgoing, ParameterRun

Hook = Callable[..., Sequence[Tensor | None]]


class Execution:
    """One run of a compiled step. It pauses after the forward and at each gradient."""

    def __init__(
        self,
        executable: Executable,
        inputs: Sequence[Tensor],
        callbacks: Sequence[Hook],
        run: ParameterRun,
        outgoing: Outgoing,
    ) -> None:
        self.executable, self.outgoing = executable, outgoing
        self.run = run
        """Serves the requests that move gradients. A later backward brings its own."""
        # Aliases keep their data and strides, whatever a hook assigns to a weight's `.data`.
        with _torch.no_torch_function():
            self._code = Run(executable.code, [tensor.detach() for tensor in inputs], run.stores)
        self._callbacks = callbacks
        self._answer: Sequence[Tensor | None] | None = None
        self._gradients: dict[int, Tensor] = {}
        self._outstanding = set(executable.deliveries)
        self._is_done = False

    def forward(self) -> tuple[Tensor, ...]:
        """Run the forward. Returns the outputs, the write-backs and the transient values."""
        request, handed = self._code.resume()
        while not isinstance(request, Publish):
            request, handed = self._code.resume(self._serve(request, handed))
        return handed

    def start_backward(self, tangents: Sequence[Tensor]) -> None:
        self._answer = [_packed(tangent.detach()) for tangent in tangents]

    def gradients(self, receivers: Sequence[int], finish: bool) -> list[Tensor | None]:
        """Run until the receivers' gradients exist, or to the end if `finish`, and return them."""
        while not self._is_done and (finish or not self._outstanding.isdisjoint(receivers)):
            self._advance()
        return [self._gradients.pop(receiver, None) for receiver in receivers]

    def tensors(self) -> list[Tensor]:
        """What it holds while it is paused."""
        return self._code.tensors()

    def close(self) -> None:
        self._code.close()
        self._is_done = True

    def _advance(self) -> None:
        answer, self._answer = self._answer, None
        request, operands = self._code.resume(answer)
        match request:
            case None:
                self.close()
            case Send() | Reduce() | Reduced() | Approach():
                self._answer = self._serve(request, operands)
            case Deliver(receiver):
                # Autograd copies a gradient unless nothing else refers to that tensor.
                self._gradients[receiver] = operands[0].detach()
                self._outstanding.discard(receiver)
            case Backward(number):
                self._answer = self._callbacks[number](*_copies(operands))
            case Callback(number):
                self._answer = self._call(self._callbacks[number], operands)

    def _serve(self, request: Request, operands: Sequence[Tensor]) -> list[None] | None:
        return self.run.serve(request, operands, self._code.mover, self.outgoing)

    @staticmethod
    def _call(callback: Hook, operands: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Call a hook on copies, since it may keep or modify them, and check what it returns."""
        answer: list[Any] = list(callback(*_copies(operands)))
        for i, (old, new) in enumerate(zip(operands, answer)):
            new = _packed_type(old).zeros() if old is not None and new is None else new
            if old is not None and _packed_type(old) != _packed_type(new):
                was, now = _packed_type(old), _packed_type(new)
                raise LowtideError(f"a hook changed a gradient of type {was} into {now}")
            answer[i] = None if old is None else _packed(new.detach())
        return answer


def _copies(operands: Sequence[Tensor | None]) -> Any:
    return kernels.map_tensors(lambda t: kernels.copy_as(t.detach(), _packed_type(t)), operands)


def _packed_type(tensor: Tensor) -> TensorType:
    return TensorType.contiguous(tensor.shape, tensor.dtype, tensor.device)


def _packed(tensor: Tensor) -> Tensor:
    return kernels.laid_out(tensor.to_dense().resolve_neg(), _packed_type(tensor))
