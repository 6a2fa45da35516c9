"""`verify`: compares one step of the user's model with eager PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowtide import _torch
from lowtide._torch import fsdp
from lowtide.errors import VerificationError
from lowtide.ir import TensorType
from lowtide.ir.placement import default_generator
from lowtide.parameters.table import Parameters
from lowtide.record import Bindings, Trace
from lowtide.record.state.rollback import Rollback
from lowtide.record.tensors.placeholder import Placeholder
from lowtide.runtime.loss import scalar_in

_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2, torch.float32: 1e-3, torch.float64: 1e-8}
_NOISE = 1e-2
"""A gradient that is zero but for rounding is compared with this share of the largest one."""

Outcome = dict[str, Tensor | None]


class Verification(NamedTuple):
    """The result of `verify`."""

    errors: dict[str, float]
    """For the loss, each gradient and each changed tensor: the difference over eager's norm."""
    tolerance: float

    def __str__(self) -> str:
        worst = max(self.errors, key=self.errors.__getitem__)
        over = sum(error > self.tolerance for error in self.errors.values())
        return (
            f"{len(self.errors) - over} of {len(self.errors)} results are within "
            f"{self.tolerance:g} of eager's. The {worst} differs most, by {self.errors[worst]:.1e}."
        )


class Comparison:
    """Runs a step in eager and in lowtide, and undoes both. A recording tells what to restore."""

    def __init__(
        self, trace: Trace, bindings: Bindings, arguments: object, table: Parameters
    ) -> None:
        sharded = {id(weight.stand_in): weight.managed.parameter for weight in table.sharded}
        self._trace, self._bindings, self._arguments = trace, bindings, arguments
        names: dict[int, str] = {}
        for module in bindings.modules:
            for path, tensor in (*module.named_parameters(), *module.named_buffers()):
                names.setdefault(id(tensor), path)

        def name(tensor: Tensor, number: int) -> str:
            return names.get(id(tensor)) or f"input {number} ({TensorType.of(tensor)})"

        leaves = [tensor for tensor in sharded.values() if tensor.requires_grad]
        others = (t for t in bindings.receivers.values() if id(t) not in sharded)
        leaves += [tensor for tensor in others if not isinstance(tensor, Placeholder)]
        self._trained = {name(t, i): t for i, t in enumerate(leaves) if t.is_leaf}
        changed = [bindings.inputs[value] for value in trace.program.writes]
        self._changed = {name(tensor, i): tensor for i, tensor in enumerate(changed)}

    def run(
        self, eager: Callable[[], Any], step: Callable[[], Any], tolerance: float | None
    ) -> Verification:
        expected, actual = self._outcome(eager), self._outcome(step)
        norms = {key: _norm(t) for key, t in expected.items() if t is not None}
        noise = _NOISE * max((n for key, n in norms.items() if "gradient" in key), default=0)
        errors = {
            key: _error(expected[key], actual[key], noise * key.startswith("gradient"))
            for key in expected
        }
        dtypes = {value.type.dtype for value in self._trace.program.values()}
        usual = max((_TOLERANCES.get(dtype, 0) for dtype in dtypes), default=0)
        result = Verification(errors, usual if tolerance is None else tolerance)
        if max(errors.values()) > result.tolerance:
            raise VerificationError(str(result))
        return result

    def _outcome(self, run: Callable[[], Any]) -> Outcome:
        with self._restored():
            outcome: Outcome = {"loss": scalar_in(run()).detach()}
            outcome |= {f"gradient of {name}": t.grad for name, t in self._trained.items()}
            return outcome | {f"new {k}": t.detach().clone() for k, t in self._changed.items()}

    @contextmanager
    def _restored(self) -> Iterator[None]:
        rollback = Rollback()
        rollback.watch_modules(self._bindings.modules)
        rollback.watch([self._arguments])
        generators = {default_generator(torch.device("cpu"))}
        states = {g: g.get_state() for g in {*generators, *self._bindings.generator_ends}}
        gradients = {name: tensor.grad for name, tensor in self._trained.items()}
        contents = {name: tensor.detach().clone() for name, tensor in self._changed.items()}
        _set_gradients(self._trained, {})
        try:
            yield
        finally:
            rollback.run()
            _set_gradients(self._trained, gradients)
            for generator, state in states.items():
                generator.set_state(state)
            with torch.no_grad(), _torch.plain_dispatch():
                for name, tensor in self._changed.items():
                    tensor.copy_(contents[name])


def _set_gradients(tensors: Mapping[str, Tensor], gradients: Mapping[str, Any]) -> None:
    for name, tensor in tensors.items():
        tensor.grad = gradients.get(name)


def _wide(tensor: Any) -> Tensor:
    tensor = tensor.full_tensor() if fsdp.is_dtensor(tensor) else tensor
    return tensor.to_dense().to(torch.promote_types(tensor.dtype, torch.float32))


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(_wide(tensor).nan_to_num(0, 0, 0)))


def _error(expected: Tensor | None, actual: Tensor | None, noise: float) -> float:
    if expected is None or actual is None:
        return 0.0 if expected is actual else float("inf")
    expected, actual = _wide(expected), _wide(actual)
    if not torch.equal(expected.isfinite(), actual.isfinite()):
        return float("inf")
    return _norm(expected - actual) / max(_norm(expected), noise, 1e-30)
